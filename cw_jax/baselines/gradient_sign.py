"""What the fast and the iterative gradient sign methods share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.baselines.baseline import Baseline
from cw_jax.core.problem import Probe, Problem
from cw_jax.goals import Goal


class GradientSign(Baseline):
    norm = "linf"

    def downhill(self, problem: Problem, point: jax.Array) -> tuple[Probe, jax.Array]:
        def score(logits: jax.Array, goal: Goal) -> jax.Array:
            return self.loss(logits, goal) if self.probabilities else -goal.log_odds(logits)

        probe, gradient = problem.differentiate(point, score)
        return probe, -jnp.sign(gradient)


class Interval(NamedTuple):
    """The search for ε: the largest that failed so far, and the smallest that succeeded."""

    failed: jax.Array
    succeeded: jax.Array
    halvings: jax.Array

    @classmethod
    def open(cls, problem: Problem) -> "Interval":
        return cls(jnp.zeros((), problem.x.dtype), jnp.array(jnp.inf, problem.x.dtype), jnp.int32(0))

    def next_epsilon(self, unbracketed: jax.Array) -> jax.Array:
        return jnp.where(self.succeeded < jnp.inf, (self.failed + self.succeeded) / 2, unbracketed)

    def after(self, epsilon: jax.Array, met: jax.Array) -> "Interval":
        halvings = self.halvings + (self.succeeded < jnp.inf)
        return Interval(jnp.where(met, self.failed, epsilon), jnp.where(met, epsilon, self.succeeded), halvings)

    def settled(self, tolerance: float) -> jax.Array:
        return (self.failed >= (1 - tolerance) * self.succeeded) | (self.halvings >= 30)
