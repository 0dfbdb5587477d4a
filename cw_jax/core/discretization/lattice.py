"""The values that a result may take, counted in whole levels from the input."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.core.arithmetic import ratio
from cw_jax.core.problem import Probe, Problem

MOST_PASSES = 64
FINE_LEVELS = 32
SLACK = 1e-3  # Of a level, for the rounding of a radius.


class Lattice(NamedTuple):
    """The values low + span·k/intervals, where the input sits at k = origin."""

    problem: Problem
    low: jax.Array
    span: jax.Array
    intervals: jax.Array
    origin: jax.Array

    @classmethod
    def around(cls, problem: Problem, point: jax.Array) -> "Lattice":
        """The threat's own, or else one that is fine compared with the change to `point`."""
        threat, x = problem.setting.threat, problem.x
        if threat.intervals is not None:
            return cls(problem, threat.low, threat.high - threat.low, threat.intervals, jnp.round(threat.level(x)))
        spacing = jnp.maximum(norms.linf.distance(point - x) / FINE_LEVELS, 1e-30)
        below, above = (jnp.ceil(room / spacing).clip(0, 4096) for room in (x - problem.low, problem.high - x))
        intervals = jnp.maximum(below + above, 1)
        return cls(problem, x - below * spacing, intervals * spacing, intervals, below)

    @property
    def spacing(self) -> jax.Array:
        return self.span / self.intervals

    def limits(self) -> tuple[jax.Array, jax.Array]:
        """The lowest and highest move of each feature."""
        problem, (low, high) = self.problem, self.problem.setting.threat.box
        # The attack's own box may be narrower than the bounds: see `Clean`.
        down, up = self.levels_within(problem.x - problem.low), self.levels_within(problem.high - problem.x)
        free = problem.high > problem.low
        down = jnp.where(free & (problem.low <= low), self.origin, down)
        return -down, jnp.where(free & (problem.high >= high), self.intervals - self.origin, up)

    def levels_within(self, radius: jax.Array) -> jax.Array:
        return jnp.floor(ratio(radius, self.spacing) + SLACK)

    def point(self, moves: jax.Array) -> jax.Array:
        """The one that is `moves` levels from the input."""
        problem, level = self.problem, self.origin + moves
        # The first form is exact for integers, and the second gives the very float that k / 255 does.
        offset = self.spacing * level if problem.setting.threat.integer else self.span * level / self.intervals
        return jnp.where(moves == 0, problem.x, self.low + offset)

    def attempt(self, moves: jax.Array, passes: jax.Array) -> tuple[Probe, jax.Array]:
        """Try a point, and take the gradient of the margin there."""
        problem = self.problem.replace(tick=self.problem.tick + passes)
        return problem.differentiate(self.point(moves), lambda logits, goal: goal.margin(logits))


def unproven(start: Probe) -> tuple[Probe, jax.Array]:
    """The best probe before any on the lattice, and whether there is anything to do."""
    wanted = start.met & (start.distance > 0)
    return start._replace(distance=jnp.where(wanted, jnp.inf, start.distance)), wanted
