"""Two races in turn on one lane. The second hears the distance to beat."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.attacks.minimal.race import Mover, Race, State
from cw_jax.attacks.minimal.view import View
from cw_jax.core.engine import Method, where_needed
from cw_jax.core.problem import Probe, Problem, select


class Leg(NamedTuple):
    race: State
    handed_over: jax.Array


class Either(NamedTuple):
    """A mover that holds a walk for each of two, and steps one."""

    first: Mover
    second: Mover
    handed_over: jax.Array

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> tuple[Any, Any]:
        return self.first.init(problem, delta, scatter), self.second.init(problem, delta, scatter)

    def proposal(self, walks: tuple[Any, Any]) -> jax.Array:
        return jnp.where(self.handed_over, self.second.proposal(walks[1]), self.first.proposal(walks[0]))

    def step(self, problem: Problem, walks: tuple[Any, Any], view: View) -> tuple[Any, Any]:
        return (
            where_needed(~self.handed_over, lambda walk: self.first.step(problem, walk, view), walks[0]),
            where_needed(self.handed_over, lambda walk: self.second.step(problem, walk, view), walks[1]),
        )


class Relay(Method):
    """Both legs run through one copy of the race's code, which keeps the program small."""

    first: Race
    second: Race

    def init(self, problem: Problem) -> Leg:
        return Leg(self._race(no := jnp.bool_(False)).init(problem), no)

    def step(self, problem: Problem, state: Leg) -> tuple[Leg, Probe, jax.Array]:
        race, probe, due = self._race(state.handed_over).step(problem, state.race)
        return Leg(race, state.handed_over), probe, due

    def regroup(self, problem: Problem, state: Leg, best: Probe) -> tuple[Leg, jax.Array]:
        ranked, over = self._race(state.handed_over).rank(problem, state.race, best)
        race = self._race(handed_over := state.handed_over | over)
        ranked = select(over, race.line_up(problem)._replace(best=best.distance), ranked)
        begun = race.begin(problem, ranked, select(over, problem.x, best.point))
        return Leg(begun, handed_over), state.handed_over & over

    def _race(self, handed_over: jax.Array) -> Race:
        room = max(self.first.room, self.second.room)
        rules = select(handed_over, *(race.replace(mover=None, room=room) for race in (self.second, self.first)))
        return rules.replace(mover=Either(self.first.mover, self.second.mover, handed_over))
