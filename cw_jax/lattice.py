"""Rounding an adversarial example to the allowed levels, and repairing it where rounding spoils it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.problem import Probe, Problem

MOST_PASSES = 64
PATIENCE = 6  # Passes inside one support or radius before it is widened regardless.


class Repair(NamedTuple):
    moves: jax.Array  # Whole levels away from the input.
    leeway: jax.Array  # How many levels each feature may move without adding to an L0 or L∞ distance.
    probe: Probe
    passes: jax.Array


def round_and_repair(problem: Problem, start: Probe) -> tuple[Probe, jax.Array]:
    """A success on the lattice near `start` if one is found, and the passes spent. Failures pass through.

    Each pass makes the one-level moves that buy margin most cheaply, as many as the linearised model needs.
    """
    threat, norm, x = problem.setting.threat, problem.setting.norm, problem.x
    span, origin = threat.high - threat.low, jnp.round(threat.level(x))
    spacing = span / threat.intervals
    free = problem.clean.high > problem.clean.low
    lowest, highest = jnp.where(free, -origin, 0), jnp.where(free, threat.intervals - origin, 0)

    def leeway_of(moves: jax.Array) -> jax.Array:
        if norm == "linf":
            return jnp.floor(norms.ratio(jnp.max(jnp.abs(moves) * spacing), spacing) + 1e-3)
        used = norms.per_pixel(jnp.abs(moves), problem.channel_axis) > 0
        return jnp.where(used | (norm != "l0"), threat.intervals, jnp.zeros_like(x))

    def step(state: Repair) -> Repair:
        moves, leeway = state.moves, state.leeway
        point = jnp.where(moves == 0, x, threat.low + span * (origin + moves) / threat.intervals)
        probe, gradient = problem.differentiate(point, lambda logits, goal: goal.margin(logits))
        # On a plateau, head for the side of the unrounded success.
        flat = ~gradient.any()
        gradient = jnp.where(flat, start.point - x, gradient)
        direction, gain = jnp.sign(gradient), jnp.abs(gradient) * spacing
        # Overshooting more each pass ends cycles between two linear pieces.
        needed = jnp.where(flat, jnp.inf, probe.shortfall * (1 + state.passes.astype(x.dtype) ** 2 / 16))

        room = jnp.where(direction > 0, highest - moves, moves - lowest)
        inside = jnp.minimum(room, leeway - direction * moves)
        stuck = (jnp.sum(gain * inside) < probe.shortfall) | (state.passes % PATIENCE == PATIENCE - 1)
        if norm == "l0":
            promise = norms.per_pixel(gain * (room - inside), problem.channel_axis)
            best = (jnp.arange(promise.size) == jnp.argmax(promise)).reshape(promise.shape)
            leeway = jnp.where(stuck & best, threat.intervals, leeway)
        elif norm == "linf":
            radius = jnp.min((leeway + 1) * spacing, where=(room > inside) & (gain > 0), initial=jnp.max(span))
            leeway = jnp.where(stuck, jnp.floor(norms.ratio(radius, spacing) + 1e-3), leeway)

        allowed = (jnp.minimum(room, leeway - direction * moves) >= 1) & (gain > 0)
        cost = {
            "l2": (2 * direction * moves + 1) * spacing**2,
            "l1": (jnp.abs(moves + direction) - jnp.abs(moves)) * spacing,
        }.get(norm, 1)
        chosen = _cheapest(jnp.where(allowed, cost / gain, jnp.inf), gain, needed) & allowed
        return Repair(moves + direction * chosen, leeway, probe, state.passes + 1)

    def unfinished(state: Repair) -> jax.Array:
        return start.met & (start.distance > 0) & ((state.passes == 0) | ~state.probe.met) & (state.passes < MOST_PASSES)

    rounded = jnp.clip(jnp.round(threat.level(start.point)) - origin, lowest, highest)
    end = jax.lax.while_loop(unfinished, step, Repair(rounded, leeway_of(rounded), start, jnp.int32(0)))
    return end.probe, end.passes


def _cheapest(price: jax.Array, gain: jax.Array, needed: jax.Array) -> jax.Array:
    """The lowest-priced entries whose gains add up to `needed`."""
    order = jnp.argsort(price.ravel())
    gains = gain.ravel()[order]
    return jnp.zeros(price.size, bool).at[order].set(jnp.cumsum(gains) - gains <= needed).reshape(price.shape)
