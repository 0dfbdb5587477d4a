"""The results of a run, filled in as rows finish."""

import tempfile
from collections.abc import Callable

import jax
import numpy as np

from cw_jax.core.result import Result
from cw_jax.execution.attack import Call
from cw_jax.execution.checkpoint import Checkpoint


class Ledger:
    def __init__(self, call: Call, checkpoint: Checkpoint | None, mapped: bool) -> None:
        """With `mapped`, the examples go to a nameless file, since the inputs too may be larger than memory."""
        self.call, self.checkpoint, x = call, checkpoint, call.inputs.x
        self.finished = np.zeros(len(x), bool)
        result = jax.tree.map(lambda leaf: np.zeros(len(x), leaf.dtype), call.no_rows())
        if mapped and x.size:
            with tempfile.TemporaryFile(dir=checkpoint.folder if checkpoint else None) as file:
                examples: np.ndarray = np.memmap(file, x.dtype, "w+", shape=x.shape)
        else:
            examples = np.zeros(x.shape, x.dtype)
        self.result = result.replace(x=examples).with_record(call.record())

    def enter(self, rows: np.ndarray, result: Result) -> None:
        x = self.call.inputs.x
        if result.x.dtype != x.dtype:
            # Undo JAX's narrowing of 64-bit input, so that untouched values come back exactly.
            untouched = result.x == x[rows].astype(result.x.dtype)
            result = result.replace(x=np.where(untouched, x[rows], result.x.astype(x.dtype)))
        if self.checkpoint:
            self.checkpoint.write(rows, result)
        self._fill(rows, result)

    def resume(self, logits: np.ndarray, gradients: np.ndarray, least: Callable[[np.ndarray], np.ndarray]) -> None:
        """Take in the checkpoint's rows, given the model's behaviour on the first inputs. All hosts must have them."""
        if self.checkpoint:
            for rows, result in self.checkpoint.read(logits, gradients):
                self._fill(rows, result)
            self.finished = least(self.finished)

    def finished_part(self) -> Result:
        done = np.flatnonzero(self.finished)
        # A leading stretch is a view, which copies nothing out of a memory map.
        rows = slice(len(done)) if self.finished[: len(done)].all() else done
        return jax.tree.map(lambda leaf: leaf[rows], self.result).with_record(self.call.record(rows))

    def _fill(self, rows: np.ndarray, result: Result) -> None:
        for whole, part in zip(jax.tree.leaves(self.result), jax.tree.leaves(result), strict=True):
            whole[rows] = part
        self.finished[rows] = True
