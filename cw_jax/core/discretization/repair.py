"""Rounding an example to the nearest levels, and repairing it where rounding spoils it. For all norms but L∞."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.core.arithmetic import finite_part, ratio, select
from cw_jax.core.discretization.lattice import MOST_PASSES, Lattice, unproven
from cw_jax.core.problem import Probe, Problem
from cw_jax.norms import L0

TRIMMING_PASSES = 4  # After the first success, to give back margin that is not needed.
PATIENCE = 6  # Passes on one set of pixels before another pixel is added regardless.


class Repair(NamedTuple):
    moves: jax.Array  # Whole levels away from the input.
    support: jax.Array  # The features that may move without adding to an L0 distance.
    best: Probe
    passes: jax.Array
    limit: jax.Array


def round_and_repair(problem: Problem, start: Probe) -> tuple[Probe, jax.Array]:
    """Each pass makes the one-level moves that buy margin most cheaply, as many as the linearised model needs."""
    norm, x, lattice = problem.norm, problem.x, Lattice.around(problem, start.point)
    spacing, (lowest, highest) = lattice.spacing, lattice.limits()

    def cost(moves: jax.Array, direction: jax.Array) -> jax.Array:
        if norm.counts_pixels:
            return jnp.ones_like(x)
        return finite_part(jax.grad(norm.distance)((moves + direction / 2) * spacing)) * direction * spacing

    def widened(state: Repair, reach: jax.Array, shortfall: jax.Array) -> jax.Array:
        """The support, with the most promising pixel added if those in it cannot gain enough."""
        if not isinstance(norm, L0):
            return state.support
        stuck = (jnp.sum(reach, where=state.support) < shortfall) | (state.passes % PATIENCE == PATIENCE - 1)
        promise = norm.per_pixel(jnp.where(state.support, 0, reach))
        return state.support | stuck & (jnp.arange(promise.size) == jnp.argmax(promise)).reshape(promise.shape)

    def step(state: Repair) -> Repair:
        moves = state.moves
        probe, gradient = lattice.attempt(moves, state.passes)
        # On a plateau, head for the side of the unrounded success.
        flat = ~gradient.any()
        gradient = jnp.where(flat, start.point - x, gradient)
        uphill, gain = jnp.sign(gradient), jnp.abs(gradient) * spacing

        room = jnp.where(uphill > 0, highest - moves, moves - lowest)
        support = widened(state, gain * room, probe.shortfall)
        can_gain = support & (room >= 1) & (gain > 0)
        can_trim = (uphill * moves > 0) & (gain < -probe.shortfall) & ~flat & (not norm.counts_pixels)
        direction, allowed = select(probe.met, (-uphill, can_trim), (uphill, can_gain))

        before = _gain_before(jnp.where(allowed, cost(moves, direction) / gain, jnp.inf), gain)
        # Overshooting more each pass ends cycles between two linear pieces.
        needed = jnp.where(flat, jnp.inf, probe.shortfall * (1 + state.passes.astype(x.dtype) ** 2 / 16))
        chosen = allowed & jnp.where(probe.met, before + gain < -probe.shortfall, before <= needed)
        passes = state.passes + 1
        limit = jnp.where(probe.met, jnp.minimum(state.limit, passes + TRIMMING_PASSES * chosen.any()), state.limit)
        best = select(probe.distance < state.best.distance, probe, state.best)
        return Repair(moves + direction * chosen, support, best, passes, limit)

    moves = jnp.clip(jnp.round(ratio(start.point - x, spacing)), lowest, highest)
    support = jnp.broadcast_to(norm.changed(moves) if isinstance(norm, L0) else True, x.shape)
    best, wanted = unproven(start)
    first = Repair(moves, support, best, jnp.int32(0), wanted * jnp.int32(MOST_PASSES))
    end = jax.lax.while_loop(lambda state: state.passes < state.limit, step, first)
    return end.best, end.passes


def _gain_before(price: jax.Array, gain: jax.Array) -> jax.Array:
    """For each entry, the total gain of all cheaper ones."""
    order = jnp.argsort(price.ravel())
    gains = gain.ravel()[order]
    return jnp.zeros_like(gains).at[order].set(jnp.cumsum(gains) - gains).reshape(price.shape)
