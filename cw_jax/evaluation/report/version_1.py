"""Reading a folder of format version 1, which kept some of its figures only in inputs.csv."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np

from cw_jax.core.result import Result
from cw_jax.evaluation.diagnostics import WARNING, Check
from cw_jax.evaluation.findings import Findings
from cw_jax.evaluation.table import inert
from cw_jax.files.tables import TRUTH

UNKNOWN = "not recorded"


def read(summary: dict[str, Any], results: dict[str, Result], table: Path) -> Findings:
    # A spreadsheet may have sorted the rows, and saved them with other separators.
    text = table.read_bytes().decode("utf-8-sig")
    lines = csv.DictReader(io.StringIO(text, newline=""), delimiter=max(",;\t", key=text[:40].count))
    rows = sorted((row for row in lines if row["row"]), key=lambda row: int(row["row"]))
    by_norm = {norm: [row for row in rows if row["norm"] == norm] for norm in results}
    if any(len(own) != summary["inputs"] for own in by_norm.values()):
        raise ValueError(f"{table.name} needs a row for each input and norm")
    first = next(iter(by_norm.values()))
    classes = {int(row["label"]): _text(row["class"]) for row in rows}
    classes |= {int(row["prediction"]): _text(row["predicted_class"]) for row in rows}
    names, correct = [_text(row["name"]) for row in first], _numbers(first, "correct")
    return Findings(
        x=None,
        correct=correct.astype(bool) if first[0]["correct"].lower() in TRUTH else correct,
        results=results,
        distances={norm: _numbers(by_norm[norm], "distance").astype(results[norm].distance.dtype) for norm in results},
        budgets={},
        curves=list(results),
        checks=[Check(outcome=WARNING, **sign) for sign in summary["warnings"]],
        eight_bit=False,
        model_name=UNKNOWN,
        data_name=UNKNOWN,
        class_names=[classes.get(index, str(index)) for index in range(max(classes) + 1)],
        names=names if any(names) else None,
    )


def _numbers(rows: list[dict[str, str]], column: str) -> np.ndarray:
    return np.array([float(TRUTH.get(row[column].lower(), row[column].replace(",", "."))) for row in rows])


def _text(cell: str) -> str:
    return cell[1:] if cell and inert(cell[1:]) == cell else cell
