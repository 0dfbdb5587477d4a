"""Two searches in turn on one lane. The second is told the distance to beat."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from cw_jax.attacks.minimal.halving import State, StepRule, SuccessiveHalving
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.core.arithmetic import select
from cw_jax.core.method import Method, where_needed
from cw_jax.core.problem import Probe, Problem


class Phase(NamedTuple):
    search: State
    second_phase: jax.Array


class Either(NamedTuple):
    """A step rule that holds an iterate for each of two, and steps one."""

    first: StepRule
    second: StepRule
    second_phase: jax.Array

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> tuple[chex.ArrayTree, chex.ArrayTree]:
        return self.first.init(problem, delta, scatter), self.second.init(problem, delta, scatter)

    def proposal(self, iterates: tuple[chex.ArrayTree, chex.ArrayTree]) -> jax.Array:
        return jnp.where(self.second_phase, self.second.proposal(iterates[1]), self.first.proposal(iterates[0]))

    def step(
        self, problem: Problem, iterates: tuple[chex.ArrayTree, chex.ArrayTree], seen: Observation
    ) -> tuple[chex.ArrayTree, chex.ArrayTree]:
        return (
            where_needed(~self.second_phase, lambda iterate: self.first.step(problem, iterate, seen), iterates[0]),
            where_needed(self.second_phase, lambda iterate: self.second.step(problem, iterate, seen), iterates[1]),
        )


class Sequence(Method):
    """Both phases run through one copy of the code, which keeps the program small."""

    first: SuccessiveHalving
    second: SuccessiveHalving

    def substitutions(self) -> tuple[str, ...]:
        return self.first.substitutions()

    def init(self, problem: Problem) -> Phase:
        return Phase(self._search(no := jnp.bool_(False)).init(problem), no)

    def step(self, problem: Problem, state: Phase) -> tuple[Phase, Probe, jax.Array]:
        search, probe, due = self._search(state.second_phase).step(problem, state.search)
        return Phase(search, state.second_phase), probe, due

    def next_round(self, problem: Problem, state: Phase, best: Probe) -> tuple[Phase, jax.Array]:
        ranked, over = self._search(state.second_phase).rank(problem, state.search, best)
        search = self._search(second_phase := state.second_phase | over)
        ranked = select(over, search.enter_candidates(problem)._replace(best=best.distance), ranked)
        begun = search.begin(problem, ranked, select(over, problem.x, best.point))
        return Phase(begun, second_phase), state.second_phase & over

    def _search(self, second_phase: jax.Array) -> SuccessiveHalving:
        room = max(self.first.room, self.second.room)
        rules = select(second_phase, *(search.replace(rule=None, room=room) for search in (self.second, self.first)))
        return rules.replace(rule=Either(self.first.rule, self.second.rule, second_phase))
