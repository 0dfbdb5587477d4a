"""Choosing the next query: which move to make, and where."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.gradient_free import settings, sizing
from cw_jax.attacks.gradient_free.grid import Grid
from cw_jax.attacks.gradient_free.moves import FINEST, Chance, Moves
from cw_jax.attacks.gradient_free.state import Query, State
from cw_jax.core.arithmetic import ratio
from cw_jax.norms import Linf, Norm


class Choice(NamedTuple):
    """The first of these that holds is the move. If none does, it is a push of the block that has waited longest."""

    guesses: jax.Array
    resizes: jax.Array
    steps: jax.Array
    pulls: jax.Array
    exploits: jax.Array

    @classmethod
    def of(cls, norm: Norm, state: State, chance: Chance, only_labels: bool) -> "Choice":
        linf, settled = isinstance(norm, Linf), state.stalled >= 0
        # In L∞ a push costs no distance, so it is nearly always the best move. Elsewhere, a label cannot show
        # that a push was worth its cost.
        move = chance.move * (3 if linf else 1)
        pull_end = 1 if only_labels and not linf else settings.STEP_SHARE + settings.PULL_SHARE
        steps = settled & (move < settings.STEP_SHARE)
        resizes = steps & (chance.side < 0.2) | linf & (state.current.shortfall < 0) & (chance.place < 0.5)
        return cls(
            guesses=~state.found & (only_labels | (chance.move > 1 - settings.PULL_SHARE)),
            resizes=state.found & resizes,
            steps=steps,
            pulls=state.found & settled & (move < pull_end),
            exploits=settled & (move < pull_end + settings.EXPLOIT_SHARE),
        )


def with_next_query(problem: FlatProblem, state: State, only_labels: bool) -> State:
    norm, grid, chance, delta = problem.norm, Grid.of(problem), Chance.of(problem, state.spent), state.current.delta
    choice, linf = Choice.of(norm, state, chance, only_labels), isinstance(norm, Linf)

    growth = jnp.minimum(settings.GROWTH_QUERIES, state.passes.astype(delta.dtype) / 4)
    to_grow = jnp.maximum(1 - state.spent.astype(delta.dtype) / growth, 0)
    radius = jnp.where(state.found, state.current.distance, norm.distance(problem.high - problem.low) * FINEST**to_grow)
    moves = Moves(problem, delta, radius := jnp.maximum(radius, norm.counts_pixels), state.gradient, chance)

    block, centre = _block(moves, grid, choice, state)
    local = jnp.where(choice.pulls, moves.pull(block), moves.push(block, centre, choice.exploits))

    guess, aim = moves.guess(grid), _aim(norm, state, chance)
    guess_size = jnp.maximum(norm.distance(guess) * FINEST ** jnp.maximum(2 * chance.size - 1, 0), norm.counts_pixels)
    # In L∞, a step keeps the radius, so that the margin alone judges it.
    size = jnp.where(state.found & (choice.resizes | (not linf)), aim, radius)
    size = jnp.where(choice.guesses & (to_grow == 0), guess_size, size)
    proposal = jnp.where(choice.guesses, guess, jnp.where(choice.resizes, delta, moves.step()))

    whole = choice.guesses | choice.resizes | choice.steps
    change = jnp.where(whole, sizing.resized(problem, proposal, size, chance.noise), local)
    rounding = jnp.where(~whole & choice.pulls | linf & state.found, 0, chance.rounding)
    # The sign of a small gradient is the least certain, so such features wait less.
    age = state.age + 1 / (1 + ratio(jnp.abs(state.gradient), jnp.mean(jnp.abs(state.gradient))))
    age = jnp.where(block & ~(whole | choice.pulls | choice.exploits), 0, age)
    return state._replace(query=Query(sizing.as_point(problem, change, rounding), choice.resizes), age=age)


def _block(moves: Moves, grid: Grid, choice: Choice, state: State) -> tuple[jax.Array, jax.Array]:
    """A mask of the features to pull or push, and the index of its centre."""
    problem, chance, delta = moves.problem, moves.chance, moves.delta
    appeal = jnp.where(choice.pulls, delta != 0, moves.promise()) + jnp.finfo(delta.dtype).tiny * 2**24
    appeal = jnp.where(choice.pulls | choice.exploits, appeal * chance.noise, (state.age + 1) * (1 + chance.noise))
    centre = jnp.argmax(jnp.where(free := problem.high > problem.low, appeal, -1))
    area = free.sum(dtype=delta.dtype) / (settings.BLOCKS_PER_QUERY * state.spent.astype(delta.dtype) + 1)
    # These are mostly of single features, but a large pull can undo much of a poor start at once.
    area = jnp.where(choice.pulls | choice.exploits, jnp.where(choice.pulls, delta.size, area) ** chance.area**3, area)
    all_channels = choice.pulls | problem.norm.counts_pixels | (chance.variant < 0.5)
    return free & grid.block(centre, grid.side(area, chance.side), chance.place, all_channels), centre


def _aim(norm: Norm, state: State, chance: Chance) -> jax.Array:
    """A distance below the best. In L0, where that is a large share, it is the best itself half of the time."""
    spread = 1 if isinstance(norm, Linf) else 4 * settings.LEAST_MOVE**chance.size
    aim = state.best.distance * jnp.exp(-spread * state.stride)
    return jnp.maximum(aim + (chance.sign < 0.5), 1) if norm.counts_pixels else aim
