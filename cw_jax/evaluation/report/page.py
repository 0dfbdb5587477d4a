"""An evaluation as one self-contained HTML page."""

import base64
import io

import jinja2
from matplotlib.figure import Figure

from cw_jax import norms
from cw_jax.evaluation.budgets import as_text
from cw_jax.evaluation.findings import Accuracy, Findings
from cw_jax.evaluation.report import exports, figures
from cw_jax.files.image_batches import are_images


def page(findings: Findings) -> str:
    def section(norm: str) -> dict[str, object]:
        result, rows = findings.results[norm], findings.closest_rows(norm)
        drawable = rows.size > 0 and findings.x is not None and are_images(findings.x)
        return {
            "norm": norm,
            "title": norms.typeset(norm),
            "result": result,
            "accuracies": {as_text(at): findings.robust_accuracy(norm, at) for at in findings.shown_budgets(norm)},
            "classes": findings.by_class(norm),
            "closest": rows,
            "picture": _png(figures.closest(findings, norm)) if drawable else None,
            "threat_model": exports.threat_model(result),
        }

    templates = jinja2.Environment(loader=jinja2.PackageLoader("cw_jax.evaluation.report", "."), autoescape=True)
    return templates.get_template("page.html").render(
        findings=findings,
        clean=Accuracy.of(findings.correct),
        curves=_png(figures.accuracy({"": findings}, None, None)),
        sections=list(map(section, findings.results)),
    )


def _png(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
