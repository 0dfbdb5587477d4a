"""The fast and the iterative gradient sign methods (Goodfellow et al., 2015; Kurakin et al., 2016)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.baselines.baseline import Baseline, log_odds
from cw_jax.core.arguments import require_count, require_range
from cw_jax.core.problem import Probe, Problem, select
from cw_jax.execution.attack import Attack
from cw_jax.goals import Goal


class GradientSign(Baseline):
    @property
    def norm(self) -> str:
        return "linf"

    def downhill(self, problem: Problem, point: jax.Array) -> tuple[Probe, jax.Array]:
        def score(logits: jax.Array, goal: Goal) -> jax.Array:
            return self.loss(logits, goal) if self.probabilities else -log_odds(logits, goal)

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


def _widest(problem: Problem) -> jax.Array:
    return jnp.max(problem.clean.high - problem.clean.low)


class Fast(GradientSign):
    grid: int
    tolerance: float

    def init(self, problem: Problem) -> tuple[jax.Array, Interval]:
        return self.downhill(problem, problem.x)[1], Interval.open(problem)

    def init_passes(self) -> int:
        return 1

    def step(self, problem: Problem, state: tuple[jax.Array, Interval]) -> tuple[tuple, Probe, jax.Array]:
        direction, interval = state
        epsilon = interval.next_epsilon(interval.failed + _widest(problem) / self.grid)
        probe, _ = problem.linearize(problem.x + epsilon * direction)
        interval = interval.after(epsilon, probe.met)
        exhausted = interval.failed >= jnp.max(problem.room(direction) * jnp.abs(direction))
        return (direction, interval), probe, interval.settled(self.tolerance) | exhausted


class Walk(NamedTuple):
    point: jax.Array
    step: jax.Array
    epsilon: jax.Array
    interval: Interval


class Iterative(GradientSign):
    step_size: float
    tolerance: float

    def init(self, problem: Problem) -> Walk:
        return Walk(problem.x, jnp.int32(0), _widest(problem), Interval.open(problem))

    def step(self, problem: Problem, state: Walk) -> tuple[Walk, Probe, jax.Array]:
        probe, direction = self.downhill(problem, state.point)
        alpha = jnp.minimum(self.step_size * _widest(problem), state.epsilon)
        delta = jnp.clip(probe.point + alpha * direction - problem.x, -state.epsilon, state.epsilon)
        # Kurakin et al.'s rule: enough steps to reach the edge of the ball, and a few more.
        over = probe.met | (state.step >= 1.25 * norms.ratio(state.epsilon, alpha) + 4) | ~direction.any()
        interval = state.interval.after(jnp.minimum(probe.distance, state.epsilon), probe.met)
        again = Walk(problem.x, jnp.int32(0), interval.next_epsilon(state.epsilon), interval)
        onward = state._replace(point=problem.x + delta, step=state.step + 1)
        done = over & (interval.settled(self.tolerance) | jnp.isinf(interval.succeeded))
        return select(over, again, onward), probe, done


def fgs(*, grid: int = 64, tolerance: float = 0.01, probabilities: bool = False) -> Attack:
    """One step of ε·sign(gradient), for the smallest ε that works.

    Success is not monotone in ε, so ε scans the box in `grid` steps; the first success is then bisected down to a
    relative `tolerance`.
    """
    return Fast(probabilities, require_count("grid", grid), require_range("tolerance", tolerance, 0, 1))


def igs(*, step_size: float = 1 / 256, tolerance: float = 0.01, probabilities: bool = False) -> Attack:
    """Sign steps of `step_size` box widths within a radius ε, which is bisected to a relative `tolerance`."""
    return Iterative(
        probabilities, require_range("step_size", step_size, 0), require_range("tolerance", tolerance, 0, 1)
    )
