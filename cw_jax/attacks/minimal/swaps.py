"""Local search over sets of pixels, for L0: add until the model is fooled, drop one, and swap to be fooled again.

A pixel sent to a bound is far outside the gradient's reach, so the gradient only proposes. What a pixel is really
worth is learnt from the margins measured with and without it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.settings import MOST_MOVES, Settings
from cw_jax.core.arithmetic import ratio
from cw_jax.core.problem import Problem


class Iterate(NamedTuple):
    delta: jax.Array
    last_delta: jax.Array
    last_shortfall: jax.Array
    last_gradient: jax.Array
    mean: jax.Array  # Of recent gradients.
    worth: jax.Array  # The margin that each pixel was measured to bring.
    tabu: jax.Array  # Pixels lately dropped.


def init(problem: Problem, delta: jax.Array) -> Iterate:
    zeros, pixels = jnp.zeros_like(delta), jnp.zeros_like(_per_pixel(problem, delta))
    return Iterate(delta, delta, jnp.zeros((), delta.dtype), zeros, zeros, pixels, pixels)


def step(problem: Problem, settings: Settings, iterate: Iterate, seen: Observation) -> Iterate:
    iterate, used = _learn(problem, settings, iterate, seen), _used(problem, seen.delta)
    lost = ~iterate.mean.any()
    gradient = jnp.where(lost, seen.noise + seen.noise.ravel()[-1], iterate.mean)
    extreme = jnp.sign(gradient) * problem.room(gradient)
    gain = jnp.where(used, 0, _per_pixel(problem, gradient * extreme))
    worth = _per_pixel(problem, iterate.mean * seen.delta)
    worth += settings.measured * (iterate.worth - worth)

    most_moves = min(used.size, max(MOST_MOVES, used.size // MOST_MOVES**2))
    jitter = settings.jitter * seen.noise[tuple(map(slice, used.shape))] * seen.delta.any()
    appeal, additions = jax.lax.top_k((gain * jnp.exp(jitter - iterate.tabu)).ravel(), most_moves)
    weakness, removals = jax.lax.top_k(jnp.where(used, -worth, -jnp.inf).ravel(), most_moves)
    added, dropped = _counts(settings, seen, used.sum(), ~lost * gain.ravel()[additions], -weakness)

    def first(pixels: jax.Array, count: jax.Array) -> jax.Array:
        return jnp.zeros(used.size, bool).at[pixels].set(jnp.arange(most_moves) < count).reshape(used.shape)

    width = problem.high - problem.low
    nudge = width * ratio(seen.gradient * width, norms.linf.distance(seen.gradient * width))
    delta = jnp.where(used & ~first(removals, dropped), seen.delta + nudge, 0)
    return iterate._replace(delta=jnp.where(first(additions, jnp.minimum(added, (appeal > 0).sum())), extreme, delta))


def _counts(
    settings: Settings, seen: Observation, count: jax.Array, gains: jax.Array, losses: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How many of the best additions to add, and how many of the weakest pixels to drop."""
    limit, fooled = jnp.maximum(seen.best - 1, 1), seen.shortfall < 0
    needed, owed = 1 + jnp.sum(jnp.cumsum(gains) < seen.shortfall), jnp.ceil(seen.forced_growth * count)
    grown = jnp.minimum(jnp.maximum(needed, 2 * owed), limit - count)
    surplus = jnp.sum(jnp.cumsum(jnp.abs(losses)) < -seen.shortfall)
    shed = jnp.clip(jnp.where(fooled, surplus, (count - limit + 1) // 2), 1, count - 1)
    swapped = jnp.maximum(jnp.round(count * settings.swapped * seen.remaining * jnp.abs(seen.noise.ravel()[0])), 1)
    cases = [~fooled & (count < limit), (fooled | (count > limit)) & (count > 1)]
    harmful = jnp.minimum(jnp.sum(losses < 0), grown - owed)
    return jnp.select(cases, [grown, 0], swapped), jnp.select(cases, [harmful, shed], swapped)


def _learn(problem: Problem, settings: Settings, iterate: Iterate, seen: Observation) -> Iterate:
    """Credit the pixels that came or went with the change in margin."""
    used, was_used = _used(problem, seen.delta), _used(problem, iterate.last_delta)
    came, went = used & ~was_used, was_used & ~used
    credit = _per_pixel(problem, (seen.gradient + iterate.last_gradient) / 2 * (seen.delta - iterate.last_delta))
    credit += (iterate.last_shortfall - seen.shortfall - credit.sum()) / jnp.maximum((came | went).sum(), 1)
    worth = jnp.where(came, credit, jnp.where(went, -credit, iterate.worth))
    return iterate._replace(
        last_delta=seen.delta,
        last_shortfall=seen.shortfall,
        last_gradient=seen.gradient,
        mean=seen.average(iterate.mean, seen.gradient, settings.momentum),
        worth=jnp.where(seen.step == 0, _per_pixel(problem, seen.gradient * seen.delta), worth),
        tabu=settings.tabu_decay * iterate.tabu + went,
    )


def _per_pixel(problem: Problem, values: jax.Array) -> jax.Array:
    assert isinstance(problem.norm, norms.L0)
    return problem.norm.per_pixel(values)


def _used(problem: Problem, delta: jax.Array) -> jax.Array:
    return _per_pixel(problem, jnp.abs(delta)) > 0
