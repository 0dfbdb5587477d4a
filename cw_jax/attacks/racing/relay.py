"""Two races in turn on one lane. The second hears the distance to beat."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.attacks.racing.race import Race, State
from cw_jax.engine import Method, where_needed
from cw_jax.problem import Probe, Problem, select


class Legs(NamedTuple):
    first: State
    second: State
    handed_over: jax.Array


class Relay(Method):
    first: Race
    second: Race

    def init(self, problem: Problem) -> Legs:
        return Legs(self.first.init(problem), self.second.init(problem), jnp.bool_(False))

    def step(self, problem: Problem, state: Legs) -> tuple[Legs, Probe, jax.Array]:
        aim = select(state.handed_over, self.second.aim(problem, state.second), self.first.aim(problem, state.first))
        probe, gradient = aim.attempt(problem)
        first = where_needed(
            ~state.handed_over, lambda leg: self.first.absorb(problem, leg, probe, gradient), state.first
        )
        second = where_needed(
            state.handed_over, lambda leg: self.second.absorb(problem, leg, probe, gradient), state.second
        )
        due = select(state.handed_over, *(leg.heat.step >= leg.heat.length for leg in (second, first)))
        return Legs(first, second, state.handed_over), probe, due

    def regroup(self, problem: Problem, state: Legs, best: Probe) -> tuple[Legs, jax.Array]:
        first, first_over = self.first.regroup(problem, state.first, best)
        second, second_over = self.second.regroup(problem, state.second, best)
        second = select(state.handed_over, second, state.second._replace(best=best.distance))
        return Legs(first, second, state.handed_over | first_over), state.handed_over & second_over
