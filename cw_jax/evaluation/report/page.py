"""An evaluation as one self-contained HTML page."""

import base64
import io
from collections import defaultdict

import jinja2
import numpy as np
from matplotlib.figure import Figure

from cw_jax import norms, plots
from cw_jax.core.result import Status
from cw_jax.evaluation.budgets import as_text
from cw_jax.evaluation.findings import Accuracy, Findings
from cw_jax.evaluation.report import exports, figures
from cw_jax.files.image_batches import are_images

LONGEST_ROW = 64  # With no names, a longer row is more likely a signal than a table.
MOST_CHANGES = 12


def page(findings: Findings) -> str:
    x = findings.x
    is_table = x is not None and x.ndim == 2 and (bool(findings.feature_names) or x.shape[1] <= LONGEST_ROW)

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
            "changes": {row: findings.changes(norm, row) for row in rows} if is_table else None,
            "columns": _changed_columns(findings, norm) if is_table else None,
            "history": _png(plots.history(result)) if result.history is not None and norm in findings.curves else None,
            "threat_model": exports.threat_model(result),
        }

    templates = jinja2.Environment(loader=jinja2.PackageLoader("cw_jax.evaluation.report", "."), autoescape=True)
    return templates.get_template("page.html").render(
        findings=findings,
        most_changes=MOST_CHANGES,
        clean=Accuracy.of(findings.correct),
        curves=_png(figures.accuracy({"": findings}, None, None)),
        sections=list(map(section, findings.results)),
    )


def _changed_columns(findings: Findings, norm: str) -> list[tuple[str, float, float]]:
    """Those changed most often, each with the share of the examples that change it and its median change in them."""
    rows, sizes = np.flatnonzero(findings.results[norm].status == Status.FOUND), defaultdict(list)
    for row in rows.tolist():
        for name, before, after in findings.changes(norm, row):
            sizes[name].append(abs(after - before))
    columns = [(name, len(own) / len(rows), float(np.median(own))) for name, own in sizes.items()]
    return sorted(columns, key=lambda column: (-column[1], column[0]))[: 2 * MOST_CHANGES]


def _png(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
