"""A whole search several times over, each time with other noise."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from cw_jax.core.arithmetic import select
from cw_jax.core.method import Method
from cw_jax.core.problem import Probe, Problem


class State(NamedTuple):
    restart: jax.Array
    search: chex.ArrayTree


class Restarts(Method):
    search: Method
    count: int

    def substitutions(self) -> tuple[str, ...]:
        return self.search.substitutions()

    def init(self, problem: Problem) -> State:
        return State(jnp.int32(0), self.search.init(problem))

    def step(self, problem: Problem, state: State) -> tuple[State, Probe, jax.Array]:
        search, probe, due = self.search.step(_reseeded(problem, state.restart), state.search)
        return State(state.restart, search), probe, due

    def next_round(self, problem: Problem, state: State, best: Probe) -> tuple[State, jax.Array]:
        search, over = self.search.next_round(_reseeded(problem, state.restart), state.search, best)
        restart = state.restart + over
        search = select(over, self.search.init(_reseeded(problem, restart)), search)
        return State(restart, search), restart >= self.count


def _reseeded(problem: Problem, restart: jax.Array) -> Problem:
    """The first search keeps the key, so that restarts only add to it."""
    key = select(restart == 0, problem.setting.key, problem.noise_key(0, restart))
    return problem.replace(setting=problem.setting.replace(key=key))
