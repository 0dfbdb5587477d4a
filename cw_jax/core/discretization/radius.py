"""L∞ on a lattice, where a distance is a whole number of levels: a search over those radii.

Each radius gets the example found so far, stretched to fill it; then the full sign step from the input; and then
projected gradient steps from the better of the two.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.core.arithmetic import ratio, select
from cw_jax.core.discretization.lattice import MOST_PASSES, SLACK, Lattice, unproven
from cw_jax.core.problem import Probe, Problem

SIGN_STEP = 1  # Its place among the tries at one radius.
TRIES, RANDOM_TRIES = 10, 4  # A random model's tries cost hundreds of draws each.
WORTH_TRYING = 0.99  # A radius closer than this to the best gets no gradient steps.
MOMENTUM = 0.6


class Trial(NamedTuple):
    """The work at one radius."""

    radius: jax.Array
    step: jax.Array
    steps: jax.Array
    position: jax.Array  # In levels, but not rounded, so that small steps add up.
    momentum: jax.Array
    shortfall: jax.Array  # Of the first try.


class Search(NamedTuple):
    trial: Trial
    failed: jax.Array  # The largest radius that did.
    reached: jax.Array
    trials: jax.Array
    best: Probe
    passes: jax.Array
    running: jax.Array


def search_radius(problem: Problem, start: Probe, lowers_radius: jax.Array) -> tuple[Probe, jax.Array]:
    """Below the radius of `start` it tries only the sign step, unless `lowers_radius`."""
    x, lattice = problem.x, Lattice.around(problem, start.point)
    spacing, (lowest, highest) = lattice.spacing, lattice.limits()
    room, tries = jnp.maximum(-lowest, highest), RANDOM_TRIES if problem.setting.model.draws.random else TRIES

    def at_most(radius: jax.Array) -> jax.Array:
        return jnp.max(jnp.minimum(lattice.levels_within(radius), room) * spacing)

    def below(radius: jax.Array) -> jax.Array:
        return jnp.max(jnp.clip(jnp.ceil(ratio(radius, spacing) - SLACK) - 1, 0, room) * spacing)

    def above(radius: jax.Array) -> jax.Array:
        levels = lattice.levels_within(radius) + 1
        return jnp.min(levels * spacing, where=levels <= room, initial=jnp.inf)

    def inside(moves: jax.Array, radius: jax.Array) -> jax.Array:
        levels = lattice.levels_within(radius)
        return jnp.clip(moves, jnp.maximum(lowest, -levels), jnp.minimum(highest, levels))

    def begin(radius: jax.Array, best: Probe) -> Trial:
        delta = best.point - x
        position = inside(ratio(delta, spacing) * jnp.maximum(ratio(radius, norms.linf.distance(delta)), 1), radius)
        # The first radius holds a success off the lattice, so it is worth more tries.
        first_radius = (below(radius) < start.distance) & (radius >= start.distance)
        lower = best.met & (radius < start.distance)
        brief = lower & ~lowers_radius | best.met & (radius > WORTH_TRYING * best.distance)
        first, steps = (
            jnp.where(lower & ~lowers_radius, SIGN_STEP, 0),
            jnp.where(brief, SIGN_STEP + 1, tries * (1 + first_radius)),
        )
        shortfall = jnp.full_like(radius, jnp.inf)
        return Trial(radius, first.astype(jnp.int32), steps.astype(jnp.int32), position, jnp.zeros_like(x), shortfall)

    def try_point(trial: Trial, passes: jax.Array) -> tuple[Trial, Probe, jax.Array]:
        sign_step = trial.step == SIGN_STEP
        position = jnp.where(sign_step, inside(jnp.sign(problem.clean.gradient) * room, trial.radius), trial.position)
        probe, gradient = lattice.attempt(moves := jnp.round(position), passes)
        gain = gradient * spacing
        gain = ratio(gain, jnp.mean(jnp.abs(gain)))
        momentum = gain + MOMENTUM * jnp.where(sign_step, 0, trial.momentum)
        size = (0.6 + jnp.minimum(lattice.levels_within(trial.radius), 8) / 8) / (1 + trial.step / 3)
        position = inside(position + size.astype(x.dtype) * jnp.clip(momentum, -1, 1), trial.radius)
        moved = trial._replace(position=position, momentum=momentum, shortfall=probe.shortfall)
        trial = select(sign_step & (probe.shortfall > trial.shortfall), trial, moved)
        return trial._replace(step=trial.step + 1), probe, norms.linf.distance(moves * spacing)

    def next_radius(failed: jax.Array, reached: jax.Array, trials: jax.Array) -> jax.Array:
        """Ever larger strides until both ends are known, and then bisection."""
        stride = jnp.exp2(trials.astype(x.dtype))
        downward = at_most(jnp.maximum(reached - stride * (reached - below(reached)), 0))
        upward, between = at_most(failed * (1 + stride / 64)), at_most((failed + reached) / 2)
        return jnp.maximum(jnp.select([jnp.isinf(reached), failed == 0], [upward, downward], between), above(failed))

    def step(state: Search) -> Search:
        trial, probe, radius = try_point(state.trial, state.passes)
        over, best = probe.met | (trial.step >= trial.steps), select(probe.met, probe, state.best)
        failed = jnp.where(over & ~probe.met, trial.radius, state.failed)
        reached = jnp.where(probe.met, radius, state.reached)
        following = next_radius(failed, reached, state.trials)
        running = (~over | (following < reached)) & (state.passes + 1 < MOST_PASSES)
        trial = select(over, begin(following, best), trial)
        return Search(trial, failed, reached, state.trials + over, best, state.passes + 1, running)

    (best, wanted), zero, none = unproven(start), jnp.int32(0), jnp.zeros((), x.dtype)
    radius = jnp.minimum(above(below(start.distance)), jnp.max(room * spacing))
    first = Search(begin(radius, best), none, none + jnp.inf, zero, best, zero, wanted)
    end = jax.lax.while_loop(lambda state: state.running, step, first)
    return end.best, end.passes
