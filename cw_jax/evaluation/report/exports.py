"""An evaluation as CSV and JSON."""

import json
import math
from typing import Any

import numpy as np

from cw_jax.core.record import BLACK_BOX
from cw_jax.core.result import Result, Status
from cw_jax.evaluation.budgets import distinct
from cw_jax.evaluation.findings import Accuracy, Findings
from cw_jax.evaluation.table import Table

FORMAT_VERSION = 2


def input_table(findings: Findings) -> Table:
    """One row for each input and norm."""
    return Table(
        {
            "row": row,
            "name": "" if findings.names is None else str(findings.names[row]),
            "norm": norm,
            "label": label if findings.has_classes else "",
            "class": findings.in_words(label),
            "correct": findings.correct[row],
            "status": Status(result.status[row]).name,
            "distance": findings.distances[norm][row],
            "prediction": prediction if findings.has_classes else "",
            "predicted_class": findings.in_words(prediction),
            "passes": result.passes[row],
        }
        for norm, result in findings.results.items()
        for row, (label, prediction) in enumerate(zip(result.label, result.prediction, strict=True))
    )


def json_text(findings: Findings) -> str:
    def summary(norm: str, result: Result) -> dict[str, Any]:
        median = findings.median_distance(norm)
        return {
            "threat_model": threat_model(result),
            "median_distance": median if math.isfinite(median) else None,
            "statuses": {status.name: int(np.sum(result.status == status)) for status in Status},
            "curve": norm in findings.curves,
            "budgets": findings.budgets.get(norm, []),
            "robust_accuracy": [
                {"budget": budget, **findings.robust_accuracy(norm, budget)._asdict()}
                for budget in distinct([0.0, *findings.shown_budgets(norm)])
            ],
            "passes": int(result.passes.sum()),
            "by_class": findings.by_class(norm).rows,
        }

    content = {
        "format_version": FORMAT_VERSION,
        "model": findings.model_name,
        "data": findings.data_name,
        "inputs": len(findings.correct),
        "eight_bit": findings.eight_bit,
        "clean_accuracy": Accuracy.of(findings.correct)._asdict(),
        "norms": {norm: summary(norm, result) for norm, result in findings.results.items()},
        "warnings": [sign._asdict() for sign in findings.warnings],
        "checks": [check._asdict() for check in findings.checks],
        "class_names": None if findings.class_names is None else list(map(str, findings.class_names)),
        "names": None if findings.names is None else list(map(str, findings.names)),
        "feature_names": findings.feature_names,
    }
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)


def threat_model(result: Result) -> dict[str, str]:
    """In words; the saved result has the arrays themselves."""
    record = result.record
    assert record is not None
    return {
        "goal": f"{record.goal or 'any wrong class'}, by a margin of {_span(record.confidence)}",
        "bounds": f"low {_span(record.low)}, high {_span(record.high)}",
        "levels": "continuous" if record.levels is None else _levels(np.asarray(record.levels)),
        **({} if record.one_hot is None else {"one-hot groups": str(np.max(record.one_hot) + 1)}),
        **({} if record.weights is None else {"weights": _span(record.weights)}),
        "may change": "every value" if record.mask is None else f"{np.mean(record.mask):.1%} of the values",
        **(
            {
                "counted": "values"
                if record.channel_axis is None
                else f"pixels, with channels on axis {record.channel_axis}"
            }
            if result.norm == "l0"
            else {}
        ),
        "device": f"{record.device}, in {record.precision}",
        **({"model": record.framework} if record.framework else {}),
        "gradient": _gradient(record.substitutions),
        "attack": record.attack,
        "key": str(np.asarray(record.key).tolist()),
        "versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }


def _levels(levels: np.ndarray) -> str:
    return _span(levels[levels > 0]) + f", and {np.sum(levels == 0)} continuous" * (not levels.all())


def _gradient(substitutions: str) -> str:
    if substitutions.startswith(BLACK_BOX):
        return f"none: the model is {substitutions}"
    return f"true, and with substitutes for {substitutions}" if substitutions else "true"


def _span(values: np.ndarray) -> str:
    least, most = np.min(values), np.max(values)
    return f"{least:g}" if least == most else f"{least:g} to {most:g}"
