"""Rounding an adversarial example to the allowed levels, and repairing it where rounding spoils it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.core.problem import Probe, Problem, select

MOST_PASSES = 64
TRIMMING_PASSES = 4  # After the first success, to give back margin that is not needed.
PATIENCE = 6  # Passes inside one support or radius before it is widened regardless.
FINE_LEVELS = 32


class Lattice(NamedTuple):
    """The values low + span·k/intervals, where the input sits at k = origin."""

    low: jax.Array
    span: jax.Array
    intervals: jax.Array
    origin: jax.Array

    @classmethod
    def around(cls, problem: Problem, point: jax.Array) -> "Lattice":
        """The threat's own, or else one that is fine compared with the change to `point`."""
        threat, x = problem.setting.threat, problem.x
        if threat.intervals is not None:
            return cls(threat.low, threat.high - threat.low, threat.intervals, jnp.round(threat.level(x)))
        spacing = jnp.maximum(norms.distance("linf", point - x) / FINE_LEVELS, 1e-30)
        below, above = (jnp.ceil(problem.room(sign) / spacing).clip(0, 4096) for sign in (-jnp.ones_like(x), 1 + 0 * x))
        intervals = jnp.maximum(below + above, 1)
        return cls(x - below * spacing, intervals * spacing, intervals, below)


class Repair(NamedTuple):
    moves: jax.Array  # Whole levels away from the input.
    leeway: jax.Array  # How many levels each feature may move without adding to an L0 or L∞ distance.
    best: Probe
    passes: jax.Array
    limit: jax.Array


def round_and_repair(problem: Problem, start: Probe) -> tuple[Probe, jax.Array]:
    """A success on the lattice near `start` if one is found, and the passes spent. Failures pass through.

    Each pass makes the one-level moves that buy margin most cheaply, as many as the linearised model needs.
    """
    norm, x, lattice = problem.setting.norm, problem.x, Lattice.around(problem, start.point)
    spacing, free = lattice.span / lattice.intervals, problem.clean.high > problem.clean.low
    lowest, highest = jnp.where(free, -lattice.origin, 0), jnp.where(free, lattice.intervals - lattice.origin, 0)

    def levels_within(radius: jax.Array) -> jax.Array:
        return jnp.floor(norms.ratio(radius, spacing) + 1e-3)

    def cost(moves: jax.Array, direction: jax.Array) -> jax.Array:
        power = {"l2": 2, "l1": 1}.get(norm)
        return (abs(moves + direction) ** power - abs(moves) ** power) * spacing**power if power else jnp.ones_like(x)

    def widened(state: Repair, gain: jax.Array, beyond: jax.Array) -> jax.Array:
        if norm == "linf":
            outer = (state.leeway + 1) * spacing
            return levels_within(jnp.min(outer, where=gain * beyond > 0, initial=jnp.max(lattice.span)))
        promise = norms.per_pixel(gain * beyond, problem.channel_axis)
        best = (jnp.arange(promise.size) == jnp.argmax(promise)).reshape(promise.shape)
        return jnp.where(best, lattice.intervals, state.leeway)

    def step(state: Repair) -> Repair:
        moves = state.moves
        point = jnp.where(moves == 0, x, lattice.low + lattice.span * (lattice.origin + moves) / lattice.intervals)
        now = problem._replace(tick=problem.tick + state.passes)
        probe, gradient = now.differentiate(point, lambda logits, goal: goal.margin(logits))
        # On a plateau, head for the side of the unrounded success.
        flat = ~gradient.any()
        gradient = jnp.where(flat, start.point - x, gradient)
        uphill, gain = jnp.sign(gradient), jnp.abs(gradient) * spacing

        room = jnp.where(uphill > 0, highest - moves, moves - lowest)
        inside = jnp.minimum(room, state.leeway - uphill * moves)
        stuck = (jnp.sum(gain * inside) < probe.shortfall) | (state.passes % PATIENCE == PATIENCE - 1)
        leeway = jnp.where(stuck, widened(state, gain, room - inside), state.leeway)
        can_gain = (jnp.minimum(room, leeway - uphill * moves) >= 1) & (gain > 0)
        can_trim = (uphill * moves > 0) & (gain < -probe.shortfall) & ~flat & (norm in ("l2", "l1"))
        direction, allowed = select(probe.met, (-uphill, can_trim), (uphill, can_gain))

        before = _gain_before(jnp.where(allowed, cost(moves, direction) / gain, jnp.inf), gain)
        # Overshooting more each pass ends cycles between two linear pieces.
        needed = jnp.where(flat, jnp.inf, probe.shortfall * (1 + state.passes.astype(x.dtype) ** 2 / 16))
        chosen = allowed & jnp.where(probe.met, before + gain < -probe.shortfall, before <= needed)
        passes = state.passes + 1
        limit = jnp.where(probe.met, jnp.minimum(state.limit, passes + TRIMMING_PASSES * chosen.any()), state.limit)
        best = select(probe.distance < state.best.distance, probe, state.best)
        return Repair(moves + direction * chosen, leeway, best, passes, limit)

    moves = jnp.clip(jnp.round(norms.ratio(start.point - x, spacing)), lowest, highest)
    if norm == "linf":
        leeway = levels_within(jnp.max(jnp.abs(moves) * spacing))
    else:
        used = norms.per_pixel(jnp.abs(moves), problem.channel_axis) > 0
        leeway = jnp.where(used | (norm != "l0"), lattice.intervals, jnp.zeros_like(x))
    wanted = start.met & (start.distance > 0)
    unproven = start._replace(distance=jnp.where(wanted, jnp.inf, start.distance))
    first = Repair(moves, leeway, unproven, jnp.int32(0), wanted * jnp.int32(MOST_PASSES))
    end = jax.lax.while_loop(lambda state: state.passes < state.limit, step, first)
    return end.best, end.passes


def _gain_before(price: jax.Array, gain: jax.Array) -> jax.Array:
    """For each entry, the total gain of all cheaper ones."""
    order = jnp.argsort(price.ravel())
    gains = gain.ravel()[order]
    return jnp.zeros_like(gains).at[order].set(jnp.cumsum(gains) - gains).reshape(price.shape)
