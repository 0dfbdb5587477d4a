"""Local search over sets of pixels, for L0: add until the model is fooled, drop one, and swap to be fooled again.

A pixel sent to a bound is far outside the gradient's reach, so the gradient only proposes. What a pixel is really
worth is learnt from the margins measured with and without it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.core.arithmetic import ratio, select
from cw_jax.core.problem import Problem


class Tried(NamedTuple):
    delta: jax.Array
    shortfall: jax.Array
    gradient: jax.Array


class Search(NamedTuple):
    delta: jax.Array
    held: Tried  # The set that moves start from.
    mean: jax.Array  # Of recent gradients.
    worth: jax.Array  # The margin that each pixel was measured to bring.
    tabu: jax.Array  # Pixels lately dropped, or added in vain.


class Swaps(struct.PyTreeNode):
    tolerance: float = 0.1  # For holding a worse set, relative to the clean gap.
    momentum: float = 0.45
    measured: float = 0.2  # The weight of a pixel's measured worth against its gradient.
    tabu_weight: float = 2.4
    tabu_decay: float = 0.97
    growth: float = 0.7  # The share of the pixels still needed to add in one step.
    share: float = 0.45  # The most of the set to swap in one step, at the start of a trial.
    noise: float = 0.15
    polish: float = 0.8  # The step of the pixels that stay, in box widths.

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> Search:
        zeros, pixels = jnp.zeros_like(delta), jnp.zeros_like(_per_pixel(problem, delta))
        return Search(delta, Tried(delta, jnp.array(jnp.inf, delta.dtype), zeros), zeros, pixels, pixels)

    def proposal(self, search: Search) -> jax.Array:
        return search.delta

    def step(self, problem: Problem, search: Search, seen: Observation) -> Search:
        search = self._learn(problem, search, seen)
        held, used = search.held, _used(problem, search.held.delta)
        lost = ~search.mean.any()
        gradient = jnp.where(lost, seen.noise + seen.noise.ravel()[1 % seen.noise.size], search.mean)
        extreme = jnp.sign(gradient) * problem.room(gradient)
        gain = jnp.where(used, 0, _per_pixel(problem, gradient * extreme))
        worth = (1 - self.measured) * _per_pixel(problem, search.mean * held.delta) + self.measured * search.worth

        most_moves = min(used.size, max(16, used.size // 128))
        jitter = (
            ~seen.first_trial * self.noise * jnp.sqrt(seen.relative_length) * seen.noise[tuple(map(slice, used.shape))]
        )
        appeal, additions = jax.lax.top_k((gain * jnp.exp(jitter - self.tabu_weight * search.tabu)).ravel(), most_moves)
        weakness, removals = jax.lax.top_k(jnp.where(used, -worth, -jnp.inf).ravel(), most_moves)
        added, dropped = self._counts(seen, held, used.sum(), ~lost * gain.ravel()[additions], -weakness)

        def first(pixels: jax.Array, count: jax.Array) -> jax.Array:
            return jnp.zeros(used.size, bool).at[pixels].set(jnp.arange(most_moves) < count).reshape(used.shape)

        width = problem.high - problem.low
        nudge = self.polish * width * ratio(held.gradient * width, norms.linf.distance(held.gradient * width))
        delta = jnp.where(used & ~first(removals, dropped), held.delta + nudge, 0)
        return search._replace(
            delta=jnp.where(first(additions, jnp.minimum(added, (appeal > 0).sum())), extreme, delta)
        )

    def _counts(
        self, seen: Observation, held: Tried, count: jax.Array, gains: jax.Array, losses: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """How many of the best additions to add, and how many of the weakest pixels to drop."""
        limit, fooled = jnp.maximum(seen.best - 1, 1), held.shortfall < 0
        needed = 1 + jnp.sum(jnp.cumsum(gains) < held.shortfall)
        owed = jnp.ceil(seen.forced_growth * count)
        grown = jnp.minimum(jnp.maximum(jnp.ceil(self.growth * needed), 2 * owed), limit - count)
        surplus = jnp.sum(jnp.cumsum(jnp.maximum(losses, 0.1 * seen.gap / count)) < -held.shortfall)
        shed = jnp.clip(jnp.where(fooled, surplus, (count - limit + 1) // 2), 1, count - 1)
        swapped = jnp.maximum(
            jnp.round(count * self.share * (0.1 + seen.remaining) * jnp.abs(seen.noise.ravel()[0])), 1
        )
        cases = [~fooled & (count < limit), (fooled | (count > limit)) & (count > 1)]
        harmful = jnp.minimum(jnp.sum(losses < 0), grown - owed)
        return jnp.select(cases, [grown, 0], swapped), jnp.select(cases, [harmful, shed], swapped)

    def _learn(self, problem: Problem, search: Search, seen: Observation) -> Search:
        """Credit the pixels that came or went with the change in margin, and decide whether to hold the new set."""
        held, used, was_used = search.held, _used(problem, seen.delta), _used(problem, search.held.delta)
        came, went = used & ~was_used, was_used & ~used
        credit = _per_pixel(problem, (seen.gradient + held.gradient) / 2 * (seen.delta - held.delta))
        credit += (held.shortfall - seen.shortfall - credit.sum()) / jnp.maximum((came | went).sum(), 1)
        worth = jnp.where(came, credit, jnp.where(went, -credit, search.worth))
        worth = jnp.where(seen.step == 0, _per_pixel(problem, seen.gradient * seen.delta), worth)

        luck = -jnp.log(jnp.abs(seen.noise.ravel()[-1]) + 1e-9)
        slack = self.tolerance * luck * seen.gap / jnp.sqrt(jnp.maximum(used.sum(), 1).astype(luck.dtype))
        accept = (used.sum() != was_used.sum()) | (seen.shortfall < held.shortfall + slack)
        return Search(
            search.delta,
            select(accept, Tried(seen.delta, seen.shortfall, seen.gradient), held),
            seen.average(search.mean, seen.gradient, self.momentum),
            worth,
            self.tabu_decay * search.tabu + jnp.where(accept, went, came),
        )


def _per_pixel(problem: Problem, values: jax.Array) -> jax.Array:
    assert isinstance(problem.norm, norms.L0)
    return problem.norm.per_pixel(values)


def _used(problem: Problem, delta: jax.Array) -> jax.Array:
    return _per_pixel(problem, jnp.abs(delta)) > 0
