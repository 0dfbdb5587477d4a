"""Carlini and Wagner's L0 attack (section VI-B): run the L2 attack, freeze the pixels that matter least, repeat."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from cw_jax import constraints, norms, objectives
from cw_jax.attacks.carlini_wagner.attack import PaperAttack
from cw_jax.attacks.carlini_wagner.plan import Anchor, Encore, Plan
from cw_jax.core.arguments import require_choice, require_range
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack
from cw_jax.search import Search, bisection

SHARE_AFTER_LOSS = 0.8
BOLD_STRIDE = 5.0


class Pixels(NamedTuple):
    free: jax.Array
    share: jax.Array  # Of the last success's pixels, to freeze next.
    to_beat: jax.Array
    retry: jax.Array  # An odd number of rounds have been lost since the last win.
    bold: jax.Array  # This is the second chain.


class FreezingPixels(Plan):
    share: float
    ranking: str = struct.field(pytree_node=False)

    norm = "l0"
    stops_at_win = True
    needs_gradient = True
    rate = 0.1

    def init(self, problem: Problem) -> Pixels:
        free = jnp.ones_like(norms.per_pixel(problem.x, problem.channel_axis), bool)
        no, dtype = jnp.bool_(False), problem.x.dtype
        return Pixels(free, jnp.asarray(self.share, dtype), jnp.array(jnp.inf, dtype), no, no)

    def stride(self, stage: Pixels) -> jax.Array:
        return jnp.where(stage.bold, BOLD_STRIDE, 1.0)

    def encore(self, problem: Problem, stage: Pixels) -> Encore | None:
        # On a net trained against small changes, the L2 minimum is spread thin, far from the few pixels that suffice.
        if self.ranking != "both":
            return None
        return Encore(~stage.bold & (stage.to_beat < jnp.inf), self.init(problem)._replace(bold=jnp.bool_(True)))

    def guess(self, shortfall: jax.Array, gradient: jax.Array) -> jax.Array:
        # Only a c that barely suffices leaves δ near an L2 minimum, where its size shows which pixels matter.
        return 2 * super().guess(shortfall, gradient)

    def restrict(self, stage: Pixels, delta: jax.Array) -> jax.Array:
        return jnp.where(stage.free, delta, 0)

    def wins(self, stage: Pixels, probe: Probe) -> jax.Array:
        return probe.distance < stage.to_beat

    def next(self, problem: Problem, stage: Pixels, anchor: Anchor, won: jax.Array) -> tuple[Pixels, jax.Array]:
        solved, delta = anchor.distance < jnp.inf, anchor.point - problem.x
        share = jnp.where(won | ~solved, stage.share, stage.share * SHARE_AFTER_LOSS)
        kept = anchor.distance - jnp.maximum(jnp.floor(share * anchor.distance), 1)
        changed = norms.per_pixel(jnp.abs(delta), problem.channel_axis) > 0
        retry = solved & ~won & ~stage.retry | stage.bold
        importance = jnp.where(changed, self._importance(anchor, delta, problem.channel_axis, retry), -jnp.inf)
        order = jnp.argsort(-importance.ravel())
        free = jnp.zeros(order.size, bool).at[order].set(jnp.arange(order.size) < kept).reshape(changed.shape)
        return Pixels(free | ~solved, share, anchor.distance, retry, stage.bold), anchor.distance <= 1

    def _importance(self, anchor: Anchor, delta: jax.Array, channel_axis: int | None, retry: jax.Array) -> jax.Array:
        margin_bought = norms.per_pixel(anchor.gradient * delta, channel_axis)
        # Their code differentiates the whole loss, and at a success only the distance term has a gradient.
        loss_gradient = jnp.abs(2 * delta * anchor.slope)
        size = jnp.abs(norms.per_pixel(delta, channel_axis)) * norms.per_pixel(loss_gradient, channel_axis)
        if self.ranking != "both":
            return margin_bought if self.ranking == "paper" else size
        return jnp.where(retry, margin_bought, norms.per_pixel(delta**2, channel_axis))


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
    """The paper's L0 attack. The parts are those of `l2`.

    A round ends as soon as it wins, and the next starts from there with `share` of its pixels frozen (at least one),
    so the rounds grow with the logarithm of the input's size. A lost round raises c, lowers `share` and goes back to
    the last success; the attack ends once `search.rounds` rounds are lost.

    `ranking` orders the pixels: "authors" as their code does, by δ's size; "paper" by the margin that each buys, g·δ;
    "both" by size, switching to the other and back after each lost round. "both" then starts over from the input,
    for as many rounds again, with g·δ alone and the default optimizer's steps five times as large.
    """
    plan = FreezingPixels(
        require_range("share", share, 0, 1), require_choice("ranking", ranking, ("both", "paper", "authors"))
    )
    return PaperAttack(plan, search, steps, objective, constraint, optimizer, restarts, early_stop=early_stop).checked()
