"""Running a method on flat inputs: one long vector, or one for each channel.

XLA vectorises along the last axis, so arithmetic on images that end in one or three channels is many times slower.
"""

from typing import Any

import jax
import jax.numpy as jnp

from cw_jax.core.engine import Method
from cw_jax.core.problem import Probe, Problem


class FlatProblem(Problem):
    @classmethod
    def of(cls, problem: Problem) -> "FlatProblem":
        clean = problem.clean
        x, low, high, gradient = (_flatten(problem, part) for part in (clean.x, clean.low, clean.high, clean.gradient))
        return cls(problem.setting, clean._replace(x=x, low=low, high=high, gradient=gradient), problem.tick)

    @property
    def channel_axis(self) -> int | None:
        return None if self.x.ndim == 1 else 0

    def logits(self, point: jax.Array) -> jax.Array:
        return super().logits(self.restore(point))

    def restore(self, values: jax.Array) -> jax.Array:
        shape, axis = self.setting.threat.example.shape, self.setting.threat.channel_axis
        if values.ndim == 1:
            return values.reshape(shape)
        assert axis is not None
        return jnp.moveaxis(values.reshape(len(values), *shape[:axis], *shape[axis + 1 :]), 0, axis)


class Flat(Method):
    inner: Method

    def init(self, problem: Problem) -> Any:
        return self.inner.init(FlatProblem.of(problem))

    def step(self, problem: Problem, state: Any) -> tuple[Any, Probe, jax.Array]:
        flat = FlatProblem.of(problem)
        state, probe, due = self.inner.step(flat, state)
        return state, probe._replace(point=flat.restore(probe.point)), due

    def regroup(self, problem: Problem, state: Any, best: Probe) -> tuple[Any, jax.Array]:
        return self.inner.regroup(FlatProblem.of(problem), state, best._replace(point=_flatten(problem, best.point)))


def _flatten(problem: Problem, values: jax.Array) -> jax.Array:
    axis = problem.channel_axis
    if axis is None or values.shape[axis] == 1 or problem.setting.norm != "l0":
        return values.ravel()
    return jnp.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
