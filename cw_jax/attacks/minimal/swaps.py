"""Local search over sets of pixels, for L0: add until the model is fooled, drop one, and swap to be fooled again.

A pixel sent to a bound is far outside the gradient's reach, so the gradient only proposes. What a pixel is really
worth is learnt from the margins measured with and without it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax.attacks.minimal.view import View
from cw_jax.core.problem import Problem, select


class Tried(NamedTuple):
    delta: jax.Array
    shortfall: jax.Array
    gradient: jax.Array


class Search(NamedTuple):
    delta: jax.Array
    held: Tried  # The set that moves start from.
    mean: jax.Array  # Of recent gradients.
    worth: jax.Array  # The margin that each pixel was measured to bring.
    shunned: jax.Array  # Pixels lately dropped, or added in vain.


class Swaps(struct.PyTreeNode):
    tolerance: float = 0.1  # For holding a worse set, relative to the clean gap.
    momentum: float = 0.45
    measured: float = 0.2  # The weight of a pixel's measured worth against its gradient.
    shun: float = 2.4
    shun_decay: float = 0.97
    growth: float = 0.7  # The share of the pixels still needed to add in one step.
    share: float = 0.45  # The most of the set to swap in one step, at the start of a heat.
    noise: float = 0.15
    polish: float = 0.8  # The step of the pixels that stay, in box widths.

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> Search:
        zeros, pixels = jnp.zeros_like(delta), jnp.zeros_like(norms.per_pixel(delta, problem.channel_axis))
        return Search(delta, Tried(delta, jnp.array(jnp.inf, delta.dtype), zeros), zeros, pixels, pixels)

    def proposal(self, search: Search) -> jax.Array:
        return search.delta

    def step(self, problem: Problem, search: Search, view: View) -> Search:
        search = self._learn(problem, search, view)
        held, axis, used = search.held, problem.channel_axis, _used(problem, search.held.delta)
        lost = ~search.mean.any()
        gradient = jnp.where(lost, view.noise + view.noise.ravel()[1 % view.noise.size], search.mean)
        extreme = jnp.sign(gradient) * problem.room(gradient)
        gain = jnp.where(used, 0, norms.per_pixel(gradient * extreme, axis))
        worth = (1 - self.measured) * norms.per_pixel(search.mean * held.delta, axis) + self.measured * search.worth

        most_moves = min(used.size, max(16, used.size // 128))
        jitter = ~view.opening * self.noise * jnp.sqrt(view.relative_length) * view.noise[tuple(map(slice, used.shape))]
        appeal, entrants = jax.lax.top_k((gain * jnp.exp(jitter - self.shun * search.shunned)).ravel(), most_moves)
        weakness, leavers = jax.lax.top_k(jnp.where(used, -worth, -jnp.inf).ravel(), most_moves)
        added, dropped = self._counts(view, held, used.sum(), ~lost * gain.ravel()[entrants], -weakness)

        def first(pixels: jax.Array, count: jax.Array) -> jax.Array:
            return jnp.zeros(used.size, bool).at[pixels].set(jnp.arange(most_moves) < count).reshape(used.shape)

        width = problem.clean.high - problem.clean.low
        nudge = self.polish * width * norms.ratio(held.gradient * width, norms.distance("linf", held.gradient * width))
        delta = jnp.where(used & ~first(leavers, dropped), held.delta + nudge, 0)
        return search._replace(delta=jnp.where(first(entrants, jnp.minimum(added, (appeal > 0).sum())), extreme, delta))

    def _counts(
        self, view: View, held: Tried, count: jax.Array, gains: jax.Array, losses: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """How many of the best entrants to add, and how many of the weakest pixels to drop."""
        limit, fooled = jnp.maximum(view.best - 1, 1), held.shortfall < 0
        needed = 1 + jnp.sum(jnp.cumsum(gains) < held.shortfall)
        owed = jnp.ceil(view.haste * count)
        grown = jnp.minimum(jnp.maximum(jnp.ceil(self.growth * needed), 2 * owed), limit - count)
        surplus = jnp.sum(jnp.cumsum(jnp.maximum(losses, 0.1 * view.gap / count)) < -held.shortfall)
        shed = jnp.clip(jnp.where(fooled, surplus, (count - limit + 1) // 2), 1, count - 1)
        swapped = jnp.maximum(
            jnp.round(count * self.share * (0.1 + view.remaining) * jnp.abs(view.noise.ravel()[0])), 1
        )
        cases = [~fooled & (count < limit), (fooled | (count > limit)) & (count > 1)]
        harmful = jnp.minimum(jnp.sum(losses < 0), grown - owed)
        return jnp.select(cases, [grown, 0], swapped), jnp.select(cases, [harmful, shed], swapped)

    def _learn(self, problem: Problem, search: Search, view: View) -> Search:
        """Credit the pixels that came or went with the change in margin, and decide whether to hold the new set."""
        held, used, was_used = search.held, _used(problem, view.delta), _used(problem, search.held.delta)
        came, went = used & ~was_used, was_used & ~used
        credit = norms.per_pixel((view.gradient + held.gradient) / 2 * (view.delta - held.delta), problem.channel_axis)
        credit += (held.shortfall - view.shortfall - credit.sum()) / jnp.maximum((came | went).sum(), 1)
        worth = jnp.where(came, credit, jnp.where(went, -credit, search.worth))
        worth = jnp.where(view.step == 0, norms.per_pixel(view.gradient * view.delta, problem.channel_axis), worth)

        luck = -jnp.log(jnp.abs(view.noise.ravel()[-1]) + 1e-9)
        slack = self.tolerance * luck * view.gap / jnp.sqrt(jnp.maximum(used.sum(), 1).astype(luck.dtype))
        accept = (used.sum() != was_used.sum()) | (view.shortfall < held.shortfall + slack)
        return Search(
            search.delta,
            select(accept, Tried(view.delta, view.shortfall, view.gradient), held),
            view.average(search.mean, view.gradient, self.momentum),
            worth,
            self.shun_decay * search.shunned + jnp.where(accept, went, came),
        )


def _used(problem: Problem, delta: jax.Array) -> jax.Array:
    return norms.per_pixel(jnp.abs(delta), problem.channel_axis) > 0
