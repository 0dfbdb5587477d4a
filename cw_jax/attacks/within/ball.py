"""The points that a budget allows: inside the box, on the levels, and no further away once they are rounded."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.gradient_free import sizing
from cw_jax.core.arithmetic import ratio
from cw_jax.core.line_search import Excess, first_sufficient, largest_share
from cw_jax.core.problem import Problem
from cw_jax.core.threat import representable
from cw_jax.norms import BUDGET_SLACK, Linf, fits

HALVINGS = 9


class Ball(struct.PyTreeNode):
    budget: float | jax.Array

    def radius(self, problem: Problem) -> jax.Array:
        radius = jnp.asarray(self.budget, problem.x.dtype)
        return jnp.floor(radius) if problem.norm.counts_pixels else radius

    def holds(self, problem: FlatProblem, point: jax.Array) -> jax.Array:
        if problem.setting.threat.intervals is None:
            return problem.distance(point) <= self.radius(problem)
        spacing = sizing.spacing(problem)
        levels = jnp.round(ratio(point - problem.x, spacing))
        return fits(problem.norm.distance(levels * spacing), self.radius(problem))

    def projected(self, problem: FlatProblem, proposal: jax.Array, depth: jax.Array, noise: jax.Array) -> jax.Array:
        """The nearest change inside, in any norm but L0. It is at least exp(−depth) of the proposal."""
        norm, low, high = problem.norm, problem.low - problem.x, problem.high - problem.x
        if isinstance(norm, Linf):
            reach = self._reach(problem)
            return jnp.clip(proposal, jnp.maximum(low, -reach), jnp.minimum(high, reach))

        def excess(delta: jax.Array) -> Excess:
            return Excess(-jnp.ones_like(depth), -jnp.ones_like(depth), norm.distance(delta) - self.radius(problem))

        path = norm.shrinking_path(proposal, low, high, depth, noise)
        return first_sufficient(path, excess, norm, low.dtype, problem.setting.halvings_at_once)

    def point(self, problem: FlatProblem, delta: jax.Array) -> jax.Array:
        """The point to try for a change that is inside."""
        threat, norm, x = problem.setting.threat, problem.norm, problem.x
        if threat.intervals is not None:
            delta = problem.clip(x + delta) - x
            if isinstance(norm, Linf) or norm.counts_pixels:
                return sizing.as_point(problem, delta, 0.5)
            return self._furthest(problem, lambda rounding: sizing.as_point(problem, delta, rounding))
        if norm.counts_pixels:
            return x + delta
        # The sum is rounded, and so was a float64 input.
        error = jnp.finfo(x.dtype).eps * (jnp.abs(x) + jnp.abs(delta)) * (delta != 0)
        error *= 1 if threat.table is None else 3  # It is divided by its weight, which x was multiplied by.
        if isinstance(norm, Linf):
            reach = jnp.maximum(self.radius(problem) - error, 0)
            return jnp.clip(x + delta, *representable(x - reach, x + reach, threat.model_dtype))
        if threat.model_dtype != x.dtype:
            return self._furthest(problem, lambda share: threat.returned(x + share * delta).astype(x.dtype))
        most = self.radius(problem) * (1 - BUDGET_SLACK) - norm.distance(error)
        return x + delta * jnp.clip(ratio(most, norm.distance(delta)), 0, 1)

    def _reach(self, problem: FlatProblem) -> jax.Array:
        """Of each feature, in L∞."""
        radius, spacing = self.radius(problem), sizing.spacing(problem)
        if problem.setting.threat.intervals is None:
            return radius
        return jnp.floor(ratio(radius * (1 + BUDGET_SLACK / 2), spacing)) * spacing

    def _furthest(self, problem: FlatProblem, path: Callable[[jax.Array], jax.Array]) -> jax.Array:
        dtype, at_once = problem.x.dtype, problem.setting.halvings_at_once
        return path(largest_share(lambda share: self.holds(problem, path(share)), HALVINGS, dtype, at_once))
