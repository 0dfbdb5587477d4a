"""Carlini and Wagner's L0 attack (section VI-B): run the L2 attack, freeze the pixels that matter least, repeat."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from cw_jax import constraints, norms, objectives
from cw_jax.attacks.carlini_wagner.attack import PaperAttack
from cw_jax.attacks.carlini_wagner.plan import Incumbent, Plan, Restart
from cw_jax.core.arguments import require_choice, require_range
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack
from cw_jax.search import Search, bisection

SHARE_AFTER_LOSS = 0.8
SECOND_STRIDE = 5.0


class Pixels(NamedTuple):
    free: jax.Array
    share: jax.Array  # Of the last success's pixels, to freeze next.
    to_beat: jax.Array
    retry: jax.Array  # Rank by g·δ: after an odd number of lost rounds, and throughout the second chain.
    second_chain: jax.Array


class FreezingPixels(Plan):
    share: float
    ranking: str = struct.field(pytree_node=False)

    stops_at_win = True
    needs_gradient = True
    rate = 0.1

    def init(self, problem: Problem) -> Pixels:
        free = jnp.ones_like(_l0(problem).per_pixel(problem.x), bool)
        no, dtype = jnp.bool_(False), problem.x.dtype
        return Pixels(free, jnp.asarray(self.share, dtype), jnp.array(jnp.inf, dtype), no, no)

    def stride(self, stage: Pixels) -> jax.Array:
        return jnp.where(stage.second_chain, SECOND_STRIDE, 1.0)

    def restart_chain(self, problem: Problem, stage: Pixels) -> Restart | None:
        # On a net trained against small changes, the L2 minimum is spread thin, far from the few pixels that suffice.
        if self.ranking != "both":
            return None
        return Restart(
            ~stage.second_chain & (stage.to_beat < jnp.inf), self.init(problem)._replace(second_chain=jnp.bool_(True))
        )

    def guess(self, problem: Problem, shortfall: jax.Array, gradient: jax.Array) -> jax.Array:
        # Only a c that barely suffices leaves δ near an L2 minimum, where its size shows which pixels matter.
        return 2 * super().guess(problem, shortfall, gradient)

    def restrict(self, stage: Pixels, delta: jax.Array) -> jax.Array:
        return jnp.where(stage.free, delta, 0)

    def wins(self, stage: Pixels, probe: Probe) -> jax.Array:
        return probe.distance < stage.to_beat

    def next(self, problem: Problem, stage: Pixels, incumbent: Incumbent, won: jax.Array) -> tuple[Pixels, jax.Array]:
        solved, delta = incumbent.distance < jnp.inf, incumbent.point - problem.x
        share = jnp.where(won | ~solved, stage.share, stage.share * SHARE_AFTER_LOSS)
        kept = incumbent.distance - jnp.maximum(jnp.floor(share * incumbent.distance), 1)
        changed = _l0(problem).changed(delta)
        retry = solved & ~won & ~stage.retry | stage.second_chain
        importance = jnp.where(changed, self._importance(incumbent, delta, _l0(problem), retry), -jnp.inf)
        free = _first(-importance.ravel(), kept.astype(jnp.int32)).reshape(changed.shape)
        return Pixels(free | ~solved, share, incumbent.distance, retry, stage.second_chain), incumbent.distance <= 1

    def _importance(self, incumbent: Incumbent, delta: jax.Array, norm: norms.L0, retry: jax.Array) -> jax.Array:
        margin_bought = norm.per_pixel(incumbent.gradient * delta)
        # Their code differentiates the whole loss, and at a success only the distance term has a gradient.
        loss_gradient = jnp.abs(2 * delta * incumbent.slope)
        size = jnp.abs(norm.per_pixel(delta)) * norm.per_pixel(loss_gradient)
        if self.ranking != "both":
            return margin_bought if self.ranking == "paper" else size
        return jnp.where(retry, margin_bought, norm.per_pixel(delta**2))


def _first(values: jax.Array, count: jax.Array) -> jax.Array:
    """Which `count` values a stable sort puts first. Undoing the sort would take a scatter, which is slow on a TPU."""
    last = jnp.argsort(values)[jnp.clip(count - 1, 0, len(values) - 1)]
    return (count > 0) & ((values < values[last]) | (values == values[last]) & (jnp.arange(len(values)) <= last))


def _l0(problem: Problem) -> norms.L0:
    assert isinstance(problem.norm, norms.L0)
    return problem.norm


def l0(
    *,
    objective: objectives.Objective = objectives.f6,
    constraint: constraints.Constraint = constraints.projected,
    optimizer: optax.GradientTransformation | None = None,
    search: Search = bisection(10, factor=2.0),
    steps: int = 60,
    restarts: int = 1,
    share: float = 0.15,
    ranking: str = "both",
    early_stop: str | None = "converged",
) -> Attack:
    """The paper's L0 attack.

    A round ends as soon as it wins, and the next starts from there with some of its pixels frozen, so the rounds grow
    with the logarithm of the input's size. A lost round raises c, freezes fewer and goes back to the last success.

    Args:
        objective: As for `l2`.
        constraint: As for `l2`.
        optimizer: As for `l2`.
        search: How c rises after a lost round. The attack ends once `search.rounds` rounds are lost.
        steps: The most steps in one round.
        restarts: As for `l2`.
        share: Of the pixels, to freeze after a win. At least one is frozen.
        ranking: How to order the pixels. "authors" is by δ's size, as their code does, and "paper" by the margin that
            each buys, g·δ. "both" is by size, switching to the other and back after each lost round; it then starts
            again from the input, with g·δ alone and the default optimizer's steps five times as large.
        early_stop: As for `l2`.

    Returns:
        The attack.

    Example:
        >>> float(cw.attacks.l0()(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0])
        1.0
    """
    plan = FreezingPixels(
        require_range("share", share, 0, 1), require_choice("ranking", ranking, ("both", "paper", "authors"))
    )
    return PaperAttack(
        norms.l0, plan, search, steps, objective, constraint, optimizer, restarts, early_stop=early_stop
    ).checked()
