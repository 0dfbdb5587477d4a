"""An evaluation's folder. docs/reference.md gives the format."""

import json
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cw_jax import norms
from cw_jax.core.result import Result
from cw_jax.evaluation.diagnostics import Check
from cw_jax.evaluation.findings import Findings
from cw_jax.evaluation.report import exports, version_1
from cw_jax.files import atomic, results

# No norm's name has a dot, so no result can take the name of the inputs.
PAGE, TABLE, SUMMARY, INPUTS = "report.html", "inputs.csv", "summary.json", "inputs.clean.npz"


def require_free(folder: Path, overwrite: bool, own_norms: Iterable[str] = ()) -> None:
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise NotADirectoryError(f"{folder} cannot be a folder: a file is in the way.")
    names = (PAGE, TABLE, SUMMARY, INPUTS, *(f"{norm}.npz" for norm in (*norms.NAMES, *own_norms)))
    if not overwrite and (taken := [name for name in names if (folder / name).exists()]):
        raise FileExistsError(
            f"{folder / taken[0]} exists. Choose another folder, or give --overwrite (overwrite=True)."
        )


def write(folder: Path, findings: Findings, overwrite: bool) -> None:
    from cw_jax.evaluation.report import page  # It needs matplotlib, which is slow to import.

    require_free(folder, overwrite, findings.results)
    html, summary = page.page(findings), exports.json_text(findings)
    columns: dict[str, Any] = {f"distance in {norm}": distance for norm, distance in findings.distances.items()}
    columns |= {} if findings.x is None else {"x": results.storable(findings.x)}
    # The summary comes last, so that a folder left half written does not open as a mix of two evaluations.
    (folder / SUMMARY).unlink(missing_ok=True)
    for norm, result in findings.results.items():
        results.save(folder / f"{norm}.npz", result)
    exports.input_table(findings).to_csv(folder / TABLE)
    atomic.write_arrays(folder / INPUTS, correct=findings.correct, **columns)
    atomic.write(folder / PAGE, html)
    atomic.write(folder / SUMMARY, summary)
    for norm in norms.NAMES.keys() - findings.results.keys():
        (folder / f"{norm}.npz").unlink(missing_ok=True)


def read(folder: Path) -> Findings:
    if not (folder / SUMMARY).exists():
        raise FileNotFoundError(f"{folder} is not the folder of an evaluation: it has no {SUMMARY}.")
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if (version := summary["format_version"]) > exports.FORMAT_VERSION:
            raise NotImplementedError(f"{folder} has format version {version}. Upgrade cw_jax to read it.")
        found = {norm: results.read(folder / f"{Path(norm).name}.npz")[0] for norm in summary["norms"]}
        findings = version_1.read(summary, found, folder / TABLE) if version == 1 else _read(summary, found, folder)
        if {len(findings.correct), *(len(result.x) for result in found.values())} != {summary["inputs"]}:
            raise ValueError("its files have different numbers of inputs")
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{folder} is not a whole cw_jax evaluation: {cause}.") from error
    return findings


def _read(summary: dict[str, Any], found: dict[str, Result], folder: Path) -> Findings:
    with np.load(folder / INPUTS) as file:
        arrays = dict(file)
    return Findings(
        x=arrays["x"].astype(next(iter(found.values())).x.dtype) if "x" in arrays else None,
        correct=arrays["correct"],
        results=found,
        distances={norm: arrays[f"distance in {norm}"] for norm in found},
        budgets={norm: part["budgets"] for norm, part in summary["norms"].items() if part["budgets"]},
        curves=[norm for norm, part in summary["norms"].items() if part["curve"]],
        checks=[Check(**check) for check in summary["checks"]],
        eight_bit=summary["eight_bit"],
        model_name=summary["model"],
        data_name=summary["data"],
        class_names=summary["class_names"],
        names=summary["names"],
        feature_names=summary.get("feature_names"),
    )
