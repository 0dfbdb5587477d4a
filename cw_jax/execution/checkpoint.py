"""A folder of finished rows. Each file is a saved result that also says which rows it holds, and of which run.

A row's result does not depend on its batch-mates, so attacking the missing rows completes the same run.
"""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cw_jax._jaxpr.tracing import Traced
from cw_jax.core.record import describe, describe_plainly
from cw_jax.core.result import Result
from cw_jax.execution.attack import Call
from cw_jax.execution.blocks import blocks
from cw_jax.files import results

LOGIT_TOLERANCE, GRADIENT_TOLERANCE = 1e-2, 0.2  # Relative; wide enough for the rounding of another chunk size.


class Shared(str):
    """A folder for many runs on one model, in which each finds its own checkpoint by its data and settings."""

    @classmethod
    def of(cls, folder: str | os.PathLike[str] | None) -> "Shared | None":
        return None if folder is None else cls(os.fspath(folder))


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str], call: Call) -> None:
        self.folder, self.call, setting = Path(folder).expanduser(), call, call.setting
        self.digests = {
            "model": _digest(repr(setting.model.draws), *_contents(setting.model)),
            "data": _digest(call.inputs.x, call.inputs.label),
            "settings": _digest(
                describe(call.attack),
                *_contents(call.method),
                *jax.tree.leaves([call.attack, setting.threat]),
                repr((setting.threat.targeted, setting.threat.channel_axis)),
                call.inputs.confidence,
                call.inputs.mask,
                jax.random.key_data(setting.key),
            ),
        }
        if isinstance(folder, Shared):
            self.folder /= f"run-{_digest(self.digests['data'], self.digests['settings'])[:16]}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.behaviour: dict[str, np.ndarray] = {}

    def read(self, logits: np.ndarray, gradients: np.ndarray) -> Iterator[tuple[np.ndarray, Result]]:
        """The saved rows. `logits` and `gradients` identify a model whose weights JAX cannot see, such as PyTorch's."""
        self.behaviour = {"logits": logits, "gradients": gradients}
        for path in sorted(self.folder.glob("rows-*.npz")):
            try:
                result, saved = results.read(path, "rows", *self.digests, *self.behaviour)
            except ValueError:
                continue  # Cut short by a crash or a copy. Its rows are attacked again.
            others = [name for name, digest in self.digests.items() if saved[name] != digest]
            if not others and not (
                _close(saved["logits"], logits, LOGIT_TOLERANCE)
                and _close(saved["gradients"], gradients, GRADIENT_TOLERANCE)
            ):
                others = ["model"]
            if others:
                raise ValueError(
                    f"The checkpoint in {self.folder} is of another run: it differs in its {' and '.join(others)}. "
                    "A new version of JAX can cause this too. Choose another folder, or delete this one to start again."
                )
            yield saved["rows"], result

    def write(self, rows: np.ndarray, result: Result) -> None:
        path, result = self.folder / f"rows-{rows[0]:09}.npz", result.with_record(self.call.record(rows))
        results.write(path, result, rows=rows, **self.digests, **self.behaviour)


def _contents(tree: Any) -> Iterator[Any]:
    """The numbers and operations of each traced function, in a form that is the same in every process."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced)):
        if isinstance(node, Traced):
            yield from node.numbers
            yield describe_plainly(node.program.fingerprint).encode()


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if jax.dtypes.issubdtype(getattr(part, "dtype", int), jax.dtypes.prng_key):
            part = jax.random.key_data(part)
        array = np.atleast_1d(np.asarray("" if part is None else part))
        digest.update(repr((array.shape, array.dtype)).encode())
        for _, block in blocks(array):
            digest.update(block.tobytes())
    return digest.hexdigest()


def _close(saved: np.ndarray, now: np.ndarray, tolerance: float) -> bool:
    count = min(len(saved), len(now))
    saved, now = (np.where(np.isfinite(values), values, 0)[:count].astype(float) for values in (saved, now))
    return saved.shape == now.shape and bool(np.linalg.norm(saved - now) <= tolerance * np.linalg.norm(saved))
