"""The results of a run, filled in as rows finish."""

import tempfile

import jax
import numpy as np

from cw_jax.core.arithmetic import take
from cw_jax.core.result import Result
from cw_jax.execution.call import Call, with_originals
from cw_jax.execution.checkpoint import Checkpoint

NEGLIGIBLE = 1e-5  # Of a change: less than this is lost in the float32 distance anyway.


class ResultBuffer:
    def __init__(self, call: Call, checkpoint: Checkpoint | None, mapped: bool) -> None:
        """With `mapped`, the examples go to a nameless file, since the inputs too may be larger than memory."""
        self.call, self.checkpoint, x = call, checkpoint, call.inputs.x
        self.finished = np.zeros(len(x), bool)
        if mapped and x.size:
            with tempfile.TemporaryFile(dir=checkpoint.folder if checkpoint else None) as file:
                examples: np.ndarray = np.memmap(file, x.dtype, "w+", shape=x.shape)
        else:
            examples = np.zeros(x.shape, x.dtype)
        self.result = call.blank(len(x)).replace(x=examples, record=call.record())

    def add(self, rows: np.ndarray, result: Result) -> None:
        """Rows from the engine."""
        result = with_originals(x := self.call.inputs.x[rows], result)
        if self.call.setting.threat.narrowed:
            result = self._remeasured(x, result)
        self.fill(rows, result)
        if self.checkpoint:
            self.checkpoint.write(rows, result)

    def fill(self, rows: np.ndarray, result: Result) -> None:
        for whole, part in zip(jax.tree.leaves(self.result), jax.tree.leaves(result), strict=True):
            whole[rows] = part
        self.finished[rows] = True

    def finished_part(self) -> Result:
        done = np.flatnonzero(self.finished)
        # A leading stretch is a view, which copies nothing out of a memory map.
        rows = slice(len(done)) if self.finished[: len(done)].all() else done
        return take(self.result, rows).replace(record=self.call.record(rows))

    def _remeasured(self, x: np.ndarray, result: Result) -> Result:
        """The engine measured from the float32 copy of a float64 input, which far from 0 is not the same."""
        distance = result.distance.copy()
        for row in np.flatnonzero(result.success):
            delta = result.x[row] - x[row]
            if np.abs(x[row] - x[row].astype(np.float32))[delta != 0].sum() > NEGLIGIBLE * np.abs(delta).sum():
                distance[row] = self.call.norm.distance(self.call.setting.threat.weighted(delta.astype(np.float32)))
        return result.replace(distance=distance)
