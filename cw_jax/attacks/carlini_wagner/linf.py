"""Carlini and Wagner's L∞ attack (section VI-C): minimise Σ(|δ| − τ)⁺ + c·f(x + δ) while τ shrinks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cw_jax import constraints, norms, objectives
from cw_jax.attacks.carlini_wagner.attack import PaperAttack
from cw_jax.attacks.carlini_wagner.plan import Incumbent, Plan
from cw_jax.core.arguments import require_range
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack
from cw_jax.search import Search, bisection


class Radius(NamedTuple):
    tau: jax.Array
    shrink: jax.Array


class ShrinkingRadius(Plan):
    shrink: float

    stops_at_win = True
    rate = 0.1

    def init(self, problem: Problem) -> Radius:
        return Radius(jnp.array(jnp.inf, problem.x.dtype), jnp.asarray(self.shrink, problem.x.dtype))

    def guess(self, problem: Problem, shortfall: jax.Array, gradient: jax.Array) -> jax.Array:
        # The penalty's slope is 1, so it holds a feature at τ only while c·|gradient| is below that.
        return 0.5 / jnp.max(jnp.abs(gradient))

    def penalty(self, problem: Problem, stage: Radius, delta: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.relu(jnp.abs(delta) - stage.tau))

    def warm(self, stage: Radius, delta: jax.Array) -> jax.Array:
        return jnp.clip(delta, -stage.tau, stage.tau)

    def wins(self, stage: Radius, probe: Probe) -> jax.Array:
        # A descent hovers on both sides of τ, so getting halfway down to it counts.
        return probe.distance < stage.tau / jnp.sqrt(stage.shrink)

    def next(self, problem: Problem, stage: Radius, incumbent: Incumbent, won: jax.Array) -> tuple[Radius, jax.Array]:
        shrink = jnp.where(won | jnp.isinf(incumbent.distance), stage.shrink, jnp.sqrt(stage.shrink))
        return Radius(shrink * incumbent.distance, shrink), jnp.bool_(False)


def linf(
    *,
    objective: objectives.Objective = objectives.f6,
    constraint: constraints.Constraint = constraints.projected,
    optimizer: optax.GradientTransformation | None = None,
    search: Search = bisection(5, factor=2.0),
    steps: int = 150,
    restarts: int = 1,
    shrink: float = 0.9,
    early_stop: str | None = "converged",
) -> Attack:
    """The paper's L∞ attack.

    A round ends as soon as it wins, and the next starts from there with a smaller τ. A lost round raises c and halves
    the step in τ.

    Args:
        objective: As for `l2`.
        constraint: As for `l2`.
        optimizer: As for `l2`.
        search: How c rises after a lost round. The attack ends once `search.rounds` rounds are lost.
        steps: The most steps in one round.
        restarts: As for `l2`.
        shrink: After a win, τ is this share of the distance.
        early_stop: As for `l2`.

    Returns:
        The attack.

    Example:
        >>> round(float(cw.attacks.linf()(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 1)
        0.2
    """
    plan = ShrinkingRadius(require_range("shrink", shrink, 0, 1))
    return PaperAttack(
        norms.linf, plan, search, steps, objective, constraint, optimizer, restarts, early_stop=early_stop
    ).checked()
