"""The examples that an evaluation goes on from."""

import os
from typing import Any

import numpy as np

from cw_jax.core.arguments import on_host
from cw_jax.core.result import Result
from cw_jax.evaluation.findings import Findings
from cw_jax.evaluation.load import load
from cw_jax.files import paths
from cw_jax.files.blocks import blocks
from cw_jax.files.npz import mapped


def starts_for(start: Any, norms: list[str], x: np.ndarray) -> dict[str, np.ndarray | None]:
    """By norm. One that an earlier evaluation lacks gets the examples of that evaluation's first."""
    if isinstance(start, str | os.PathLike):
        path = paths.expand(start)
        start = mapped(path) if path.suffix.lower() == ".npy" else load(path)
    if not isinstance(start, Findings):
        start = start.x if isinstance(start, Result) else start
        return dict.fromkeys(norms, None if start is None else np.asanyarray(on_host(start)))
    if start.x is not None and not _same(start.x, x):
        raise ValueError("start is an evaluation of other inputs. Give the same data, count and preprocessing.")
    return {norm: start.results.get(norm, next(iter(start.results.values()))).x for norm in norms}


def _same(saved: np.ndarray, x: np.ndarray) -> bool:
    return saved.shape == x.shape and all(np.array_equal(saved[at : at + len(rows)], rows) for at, rows in blocks(x))
