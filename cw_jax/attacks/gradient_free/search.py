"""A random search over blocks of features, which learns the margin's gradient from its own queries.

It minimises distance² + c·f, as the paper does, and c follows the boundary. Most queries move one block, which suits
trees and measures one part of the gradient. The others step along that gradient, which suits nets.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.attacks.gradient_free import settings, sizing
from cw_jax.attacks.gradient_free.grid import Grid
from cw_jax.attacks.gradient_free.moves import Chance, Moves
from cw_jax.core.arithmetic import finite_part, select
from cw_jax.core.method import Task
from cw_jax.core.problem import Probe, unchanged
from cw_jax.norms import Linf

if TYPE_CHECKING:
    from cw_jax.attacks.minimal.flat import FlatProblem

FIRST_RADIUS = 1e-3  # Of the whole box.
PENALTY_RANGE = 1e-2, 1e3


class Change(NamedTuple):
    delta: jax.Array
    shortfall: jax.Array
    distance: jax.Array


class State(NamedTuple):
    query: jax.Array  # The point to try next.
    current: Change
    best: Change  # The closest success. Its distance is infinite until there is one.
    gradient: jax.Array  # An estimate, of the margin's.
    age: jax.Array  # Queries since each feature was last measured.
    penalty: jax.Array  # The paper's c, for distances and margins of about 1.
    stalled: jax.Array  # Queries since a closer success or a restart. It is negative while a restart scatters.
    count: jax.Array
    passes: jax.Array

    @property
    def found(self) -> jax.Array:
        return self.best.distance < jnp.inf


class Search(struct.PyTreeNode):
    """For one input. It never runs the model: the caller tries the point from `ask`, and passes the probe to `tell`."""

    only_labels: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, task: Task) -> "Search":
        return cls(task.model.feedback == "labels")

    def start(self, problem: "FlatProblem", best: Probe, passes: jax.Array | int) -> State:
        """From the closest success so far, or else the unchanged input, with `passes` queries to spend."""
        change, zeros, none = Change(best.point - problem.x, best.shortfall, best.distance), 0 * problem.x, jnp.int32(0)
        current, penalty = change._replace(distance=finite_part(best.distance)), jnp.ones((), zeros.dtype)
        return State(best.point, current, change, zeros, zeros, penalty, none, none, jnp.asarray(passes, jnp.int32))

    def ask(self, problem: "FlatProblem", state: State) -> jax.Array:
        return state.query

    def tell(self, problem: "FlatProblem", state: State, probe: Probe) -> State:
        delta, current = probe.point - problem.x, state.current
        tried = Change(delta, jnp.where(probe.finite, probe.shortfall, jnp.inf), problem.norm.distance(delta))
        # Kaczmarz's method: the least correction to the gradient that explains the margin measured.
        move = delta - current.delta
        surprise = finite_part(current.shortfall - tried.shortfall - jnp.sum(state.gradient * move))
        gradient = state.gradient + settings.LEARNING_RATE * finite_part(surprise / jnp.sum(move**2)) * move

        closer = probe.distance < state.best.distance
        accepted = closer | probe.met & (state.stalled < 0) | self._improves(problem, state, tried)
        state = state._replace(best=select(closer, tried, state.best), current=select(accepted, tried, current))
        rate = jnp.where(state.current.shortfall < 0, -1, state.found) * settings.PENALTY_RATE
        penalty = jnp.clip(state.penalty * jnp.exp(rate.astype(delta.dtype)), *PENALTY_RANGE)

        stalled = jnp.where(closer | ~state.found, 0, state.stalled + 1)
        patience = settings.PATIENCE / (4 if problem.norm.counts_pixels else 1)  # L0 has no sizes to refine.
        restart = stalled > patience * jnp.sum(state.best.delta != 0)
        current, stalled = select(
            restart, (state.best, -jnp.asarray(settings.KICK, jnp.int32)), (state.current, stalled)
        )
        state = state._replace(current=current, gradient=gradient, penalty=penalty, stalled=stalled)
        return self._with_query(problem, state._replace(count=state.count + 1))

    def _improves(self, problem: "FlatProblem", state: State, tried: Change) -> jax.Array:
        gap, best = unchanged(problem.setting, problem.clean).shortfall, state.best

        def objective(change: Change) -> jax.Array:
            # Margin to spare is worth less than margin that is missing.
            lack = change.shortfall * jnp.where(change.shortfall > 0, settings.KINK, 1)
            return (gap - best.shortfall) * (change.distance / best.distance) ** 2 / 2 + state.penalty * lack

        limit = jnp.maximum(settings.BAND * best.distance + problem.norm.counts_pixels, state.current.distance)
        # On a plateau, the distance alone would lead back to the input.
        promising = ~state.found | (tried.shortfall < gap) & (tried.distance <= limit)
        return promising & (objective(tried) <= objective(state.current))

    def _with_query(self, problem: "FlatProblem", state: State) -> State:
        norm, grid, chance, delta = problem.norm, Grid.of(problem), Chance.of(problem, state.count), state.current.delta
        free, count, linf = problem.high > problem.low, state.count.astype(delta.dtype), isinstance(norm, Linf)
        grown = jnp.minimum(count / jnp.minimum(settings.GROWTH_QUERIES, state.passes.astype(delta.dtype) / 4), 1)
        radius = norm.distance(problem.high - problem.low) * FIRST_RADIUS ** (1 - grown)
        radius = jnp.maximum(jnp.where(state.found, state.current.distance, radius), norm.counts_pixels)
        moves = Moves(problem, delta, radius, state.gradient, chance)

        # A label cannot show that a push was worth its cost, unless it has none.
        pull_share = 1 if self.only_labels and not linf else settings.PULL_SHARE
        guesses = ~state.found & (self.only_labels | (chance.move > 1 - settings.GUESS))
        steps = (chance.move < settings.STEP_SHARE) & (state.stalled >= 0)
        pulls = (chance.move < settings.STEP_SHARE + pull_share) & (state.stalled >= 0) & state.found
        exploits, whole = chance.move > 1 - settings.PULL_SHARE, guesses | steps

        age = state.age + 1
        appeal = jnp.select(
            [pulls, exploits], [chance.noise * (delta != 0), chance.noise * moves.promise()], age + chance.noise
        )
        centre = jnp.argmax(jnp.where(free, appeal + 1e-30 * chance.noise, -1))
        area = free.sum(dtype=delta.dtype) / (settings.BLOCKS_PER_QUERY * count + 1)
        area = jnp.where(pulls | exploits, jnp.where(pulls, delta.size, area) ** chance.area**3, area)
        block = free & grid.block(centre, grid.side(area, chance.side), chance.place, pulls | norm.counts_pixels)
        local = jnp.where(pulls, moves.pull(block), moves.push(block, centre, exploits))

        size = jnp.where(state.found, moves.step_radius(state.current.shortfall < 0), radius)
        size = jnp.where(guesses & (grown == 1), norm.distance(guess := moves.guess(grid)), size)
        resized = sizing.resized(problem, jnp.where(guesses, guess, moves.step()), size, chance.noise)
        rounding = jnp.where(~whole & (pulls | linf), 0, chance.rounding)
        query = sizing.as_point(problem, jnp.where(whole, resized, local), rounding)
        return state._replace(query=query, age=jnp.where(block & ~(whole | pulls | exploits), 0, age))
