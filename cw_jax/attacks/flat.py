"""Running a method on flat inputs: one long vector, or one for each channel.

XLA vectorises along the last axis, so arithmetic on images that end in one or three channels is many times slower.
"""

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.method import Method
from cw_jax.core.problem import Probe, Problem
from cw_jax.norms import L0


class FlatProblem(Problem):
    channel_axis: int | None = struct.field(pytree_node=False, default=None)  # Of the input, where it is not flattened.

    @classmethod
    def of(cls, problem: Problem) -> "FlatProblem":
        clean, norm = problem.clean, problem.norm
        axis = norm.channel_axis if isinstance(norm, L0) else None
        axis = None if axis is None or clean.x.shape[axis] == 1 else axis
        norm = norm.with_channel_axis(None if axis is None else 0)
        flat = cls(problem.setting, norm, clean, problem.tick, channel_axis=axis)
        x, low, high, gradient = map(flat.flatten, (clean.x, clean.low, clean.high, clean.gradient))
        start = problem.start and problem.start._replace(point=flat.flatten(problem.start.point))
        return flat.replace(clean=clean._replace(x=x, low=low, high=high, gradient=gradient), start=start)

    def logits(self, point: jax.Array) -> jax.Array:
        return super().logits(self.restore(point))

    def flatten(self, values: jax.Array) -> jax.Array:
        axis = self.channel_axis
        return values.ravel() if axis is None else jnp.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)

    def restore(self, values: jax.Array) -> jax.Array:
        shape, axis = self.setting.threat.example.shape, self.channel_axis
        if axis is None:
            return values.reshape(shape)
        return jnp.moveaxis(values.reshape(len(values), *shape[:axis], *shape[axis + 1 :]), 0, axis)


class Flat(Method):
    lowers_radius = True

    inner: Method

    def substitutions(self) -> tuple[str, ...]:
        return self.inner.substitutions()

    def init(self, problem: Problem) -> chex.ArrayTree:
        return self.inner.init(FlatProblem.of(problem))

    def step(self, problem: Problem, state: chex.ArrayTree) -> tuple[chex.ArrayTree, Probe, jax.Array]:
        flat = FlatProblem.of(problem)
        state, probe, due = self.inner.step(flat, state)
        return state, probe._replace(point=flat.restore(probe.point)), due

    def next_round(self, problem: Problem, state: chex.ArrayTree, best: Probe) -> tuple[chex.ArrayTree, jax.Array]:
        flat = FlatProblem.of(problem)
        return self.inner.next_round(flat, state, best._replace(point=flat.flatten(best.point)))
