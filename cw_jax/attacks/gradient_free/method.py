"""The search as a whole attack, on flat inputs, for a black box."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.attacks.gradient_free import settings, sizing
from cw_jax.attacks.gradient_free.search import Search, State
from cw_jax.attacks.gradient_free.walk import Walk
from cw_jax.core.arithmetic import select
from cw_jax.core.method import Method, Task
from cw_jax.core.problem import Probe, unchanged

if TYPE_CHECKING:
    from cw_jax.attacks.minimal.flat import FlatProblem

CLEARANCE = 2.0**-12  # Of the change. A label does not show how near the boundary is, so this outlasts rounding.
LAST_QUERIES = 2


def gradient_free(task: Task, passes: int) -> Method:
    """The method for this black box, to run inside `Flat`."""
    search = Search.of(task)
    return WithLabels(search, passes) if search.only_labels else WithScores(search, passes)


class WithScores(Method):
    search: Search
    passes: int

    def init(self, problem: "FlatProblem") -> State:  # type: ignore[override]
        return _start(self.search, problem, self.passes)

    def step(self, problem: "FlatProblem", state: State) -> tuple[State, Probe, jax.Array]:  # type: ignore[override]
        probe = problem.attempt(self.search.ask(problem, state))
        state = self.search.tell(problem, state, probe)
        return state, probe, _is_over(problem, state)


class Walking(NamedTuple):
    search: State
    walk: Walk
    ending: jax.Array  # How many of the last queries have been made.


class WithLabels(Method):
    """The search finds a first success, the walk takes most of the queries, and the search refines its result."""

    search: Search
    passes: int

    def init(self, problem: "FlatProblem") -> Walking:  # type: ignore[override]
        search = _start(self.search, problem, self.passes - LAST_QUERIES)
        return Walking(search, Walk.at(problem, search.best.delta), jnp.int32(0))

    def step(self, problem: "FlatProblem", state: Walking) -> tuple[Walking, Probe, jax.Array]:  # type: ignore[override]
        search, dtype = state.search, problem.x.dtype
        passes, features = search.passes.astype(dtype), jnp.sum(problem.high > problem.low, dtype=dtype)
        length = jnp.minimum(settings.WALK_SHARE * passes, settings.WALK_LENGTH * features)
        progress = (search.count.astype(dtype) - settings.WALK_FROM * passes) / length
        walks = search.found & (progress >= 0) & (progress < 1) & (not problem.norm.counts_pixels)
        trial = state.walk.ask(problem, search.count, jnp.clip(progress, 0, 1))

        # Only the last queries count: the best point with some clearance, and if that fails, without.
        ends, continuous = _is_over(problem, search), problem.setting.threat.intervals is None
        last = sizing.as_point(
            problem,
            search.best.delta * jnp.where(continuous & (state.ending == 0), 1 + CLEARANCE, 1).astype(dtype),
            0.5,
        )
        probe = problem.attempt(jnp.select([ends, walks], [last, trial.point], self.search.ask(problem, search)))
        told = self.search.tell(problem, search, probe)
        search = select(ends, search, told._replace(current=select(walks, told.best, told.current)))
        walk = select(walks, state.walk.tell(problem, trial, probe.met), Walk.at(problem, search.best.delta))
        state = Walking(search, walk, state.ending + ends)
        probe = probe._replace(distance=jnp.where(ends, probe.distance, jnp.inf))
        return state, probe, probe.met | (state.ending == LAST_QUERIES)


def _start(search: Search, problem: "FlatProblem", passes: int) -> State:
    return search.start(problem, unchanged(problem.setting, problem.clean), passes)


def _is_over(problem: "FlatProblem", state: State) -> jax.Array:
    return (state.count >= state.passes) | (state.best.distance <= problem.norm.counts_pixels)
