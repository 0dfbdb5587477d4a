"""Valid rows of a table, from the linearised problem: round its solution at random, and solve for the reals again."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.core.arithmetic import ratio, select
from cw_jax.core.discretization.lattice import MOST_PASSES
from cw_jax.core.line_search import FULL_DEPTH, FULL_STEP, Excess, first_sufficient
from cw_jax.core.problem import Probe, Problem

DRAWS, DRAWN_VALUES = 64, 2**14  # Rows drawn for each pass; fewer if they are long.
PATIENCE = 12  # Passes that bring no closer success.
OVERSHOOT = 4e-4  # Past the boundary, as a share of the clean margin.
WORTH_TRYING = 0.998  # Of the best distance.


class Polish(NamedTuple):
    point: jax.Array
    best: Probe
    misses: jax.Array  # Since the last success.
    passes: jax.Array
    limit: jax.Array


def valid_change(
    problem: Problem,
    proposal: jax.Array,
    depth: jax.Array,
    excess: Callable[[jax.Array], Excess],
    surplus: Callable[[jax.Array], jax.Array],
    chance: jax.Array,
) -> jax.Array:
    """Shrink the proposal until `excess` is just enough, and round it. The reals then bring `surplus` to 0."""
    norm, changes, dtype = problem.norm, problem.changes, proposal.dtype
    proposal, has_levels, one = changes.along_switches(proposal), changes.table.intervals > 0, jnp.ones((), dtype)
    path = norm.shrinking_path(proposal, changes.low, changes.high, depth, chance)
    rounded = changes.rounded(first_sufficient(path, excess, norm, dtype), chance)
    reals = norm.shrinking_path(jnp.where(has_levels, 0, proposal), changes.low, changes.high, depth, chance)

    def completed(along: jax.Array) -> jax.Array:
        return jnp.where(has_levels, rounded, reals(along))

    delta = first_sufficient(completed, lambda delta: Excess(surplus(delta), one, -one), norm, dtype)
    return jnp.where(surplus(alone := jnp.where(has_levels, rounded, 0)) >= 0, alone, delta)


def polish(problem: Problem, start: Probe) -> tuple[Probe, jax.Array]:
    """Each pass tries the closest of many rows drawn from the model as linearised at the last. It can end a failure."""
    x, clean, random = problem.x, problem.clean, problem.setting.model.draws.random
    gap, count = jnp.abs(clean.goal.shortfall(clean.logits)), max(2, min(DRAWS, DRAWN_VALUES // x.size))

    def step(state: Polish) -> Polish:
        at = problem.replace(tick=problem.tick + state.passes)
        probe, gradient = at.differentiate(state.point, lambda logits, goal: goal.margin(logits))
        best, misses = select(closer := probe.distance < state.best.distance, probe, state.best), state.misses + 1
        misses = jnp.where(probe.met, 0, misses)
        # Overshooting more after each miss ends cycles between two linear pieces.
        needed = probe.shortfall + OVERSHOOT * gap * misses.clip(1).astype(x.dtype) ** 2
        gradient = jnp.where(gradient.any(), gradient, start.point - x)

        def surplus(delta: jax.Array) -> jax.Array:
            return jnp.vdot(gradient, x + delta - probe.point, precision="highest") - needed

        keys = jax.random.split(problem.noise_key(2**31 - 2, state.passes), count)
        deltas = jax.vmap(lambda key: _drawn(problem, gradient, surplus, best.point - x, key))(keys)
        distances, surpluses = jax.vmap(problem.norm.distance)(deltas), jax.vmap(surplus)(deltas)
        worth_trying = (distances < WORTH_TRYING * best.distance) & (distances > 0)
        promising = worth_trying & (surpluses >= -OVERSHOOT * gap / 2)
        # Where no closer row should succeed, one may all the same: a whole level is beyond the gradient's reach.
        hopes = jnp.where(worth_trying, surpluses + gap * jax.random.gumbel(keys[0], (count,), x.dtype) / 4, -jnp.inf)
        chosen = jnp.where(promising.any(), jnp.argmin(jnp.where(promising, distances, jnp.inf)), jnp.argmax(hopes))
        point = jnp.where(worth_trying.any(), x + deltas[chosen], best.point)
        limit = jnp.where(closer, jnp.minimum(state.passes + PATIENCE, MOST_PASSES), state.limit)
        return Polish(point, best, misses, state.passes + 1, limit)

    wanted = start.distance > 0
    # The closest of many noisy tries is partly luck.
    best = start._replace(distance=jnp.where(wanted & random, jnp.inf, start.distance))
    limit = wanted * jnp.where(best.met, PATIENCE, MOST_PASSES).astype(jnp.int32)
    first = Polish(start.point, best, jnp.int32(0), jnp.int32(0), limit)
    end = jax.lax.while_loop(lambda state: state.passes < state.limit, step, first)
    return end.best, end.passes


def _drawn(
    problem: Problem, gradient: jax.Array, surplus: Callable[[jax.Array], jax.Array], best: jax.Array, key: jax.Array
) -> jax.Array:
    """The features with levels get weights of their own, and some keep the values that they have in `best`."""
    dtype, table, one = gradient.dtype, problem.changes.table, jnp.ones((), gradient.dtype)
    noise, chance, keeping, other = jax.random.uniform(key, (4, *gradient.shape), dtype)
    spread, bias, kept = (other.ravel()[index % other.size] for index in range(3))
    if table.groups:
        keeping = jnp.where(table.group < 0, keeping, table.over_group(jnp.max, keeping, 0) ** 3)
    direction = gradient * jnp.exp(spread * (4 * noise + 3 * bias - 3.5) * (table.intervals > 0))
    proposal = FULL_STEP * problem.clean.span * ratio(direction, norms.linf.distance(direction))
    proposal = jnp.where((table.intervals > 0) & (keeping < 2 * kept - 1) & (best == 0), 0, proposal)
    return valid_change(problem, proposal, FULL_DEPTH * one, lambda d: Excess(surplus(d), one, -one), surplus, chance)
