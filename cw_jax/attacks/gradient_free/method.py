"""The search as a whole attack, on flat inputs, for a black box."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.gradient_free import settings, sizing
from cw_jax.attacks.gradient_free.search import Search
from cw_jax.attacks.gradient_free.state import State
from cw_jax.attacks.gradient_free.walk import Walk
from cw_jax.core.arithmetic import select
from cw_jax.core.method import Method
from cw_jax.core.problem import Probe

LAST_QUERIES = 2
LONGEST_WALK = 40  # Queries for each feature. On a small table, restarts of the search gain more.


def gradient_free(search: Search, passes: int) -> Method:
    """The method for this black box, to run inside `Flat`."""
    return WithLabels(search, passes) if search.only_labels else WithScores(search, passes)


class WithScores(Method):
    search: Search
    passes: int

    def init(self, problem: FlatProblem) -> State:  # type: ignore[override]
        return _start(self.search, problem, self.passes)

    def step(self, problem: FlatProblem, state: State) -> tuple[State, Probe, jax.Array]:  # type: ignore[override]
        probe = problem.attempt(self.search.ask(problem, state))
        state = self.search.tell(problem, state, probe)
        return state, probe, self.search.is_over(problem, state)


class Walking(NamedTuple):
    search: State
    walk: Walk
    ending: jax.Array  # How many of the last queries have been made.


class WithLabels(Method):
    """The search finds a first success, the walk takes most of the queries, and the search refines its result."""

    search: Search
    passes: int

    def init(self, problem: FlatProblem) -> Walking:  # type: ignore[override]
        search = _start(self.search, problem, self.passes - LAST_QUERIES)
        return Walking(search, Walk.at(problem, search.best.delta), jnp.int32(0))

    def step(self, problem: FlatProblem, state: Walking) -> tuple[Walking, Probe, jax.Array]:  # type: ignore[override]
        search, dtype = state.search, problem.x.dtype
        features = jnp.sum(problem.high > problem.low, dtype=dtype)
        length = jnp.minimum(settings.WALK_SHARE * search.passes.astype(dtype), LONGEST_WALK * features)
        progress = jnp.minimum(search.spent.astype(dtype) / length, 1)
        walks, ends = (
            search.found & (progress < 1) & (not problem.norm.counts_pixels),
            self.search.is_over(problem, search),
        )

        trial = state.walk.ask(problem, search.spent, progress)
        # Only the last queries count as successes: the best change with some clearance, and if that fails, without.
        cleared = jnp.where(state.ending == 0, (1 + settings.CLEARANCE) * search.best.delta, search.best.delta)
        last = sizing.as_point(problem, cleared, 0.5)
        probe = problem.attempt(jnp.select([ends, walks], [last, trial.point], self.search.ask(problem, search)))

        told = self.search.tell(problem, search, probe)
        search = select(ends, search, told._replace(current=select(walks, told.best, told.current)))
        walk = select(walks, state.walk.tell(problem, trial, probe.met), Walk.at(problem, search.best.delta))
        state = Walking(search, walk, state.ending + ends)
        probe = probe._replace(distance=jnp.where(ends, probe.distance, jnp.inf))
        return state, probe, probe.met | (state.ending == LAST_QUERIES)


def _start(search: Search, problem: FlatProblem, passes: int) -> State:
    return search.start(problem, problem.incumbent, passes)
