"""An evaluation as one self-contained HTML page."""

import base64
import io

import jinja2
import numpy as np
from matplotlib.figure import Figure

from cw_jax import norms, plots
from cw_jax.evaluation import figures, tables
from cw_jax.evaluation.findings import Accuracy, Findings
from cw_jax.result import Status


def page(findings: Findings) -> str:
    def section(norm: str) -> dict[str, object]:
        result = findings.results[norm]
        found = np.flatnonzero(result.status == Status.FOUND)
        drawable = found.size > 0 and plots.are_images(findings.x)
        return {
            "norm": norm,
            "title": norms.NAMES[norm],
            "result": result,
            "closest": found[np.argsort(result.distance[found])][:8],
            "picture": _png(figures.closest(findings, norm)) if drawable else None,
            "threat_model": tables.threat_model(result),
        }

    templates = jinja2.Environment(loader=jinja2.PackageLoader("cw_jax.evaluation", "."), autoescape=True)
    return templates.get_template("report.html").render(
        findings=findings,
        clean=Accuracy.of(findings.correct),
        curves=_png(figures.accuracy(findings)),
        sections=list(map(section, findings.results)),
    )


def _png(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
