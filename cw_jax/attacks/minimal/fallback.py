"""Turning to the search that needs no gradient, for an input whose measured margins contradict its gradients.

The descent is still allowed to finish, in fewer passes, so a false alarm costs little.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.gradient_free import state as search
from cw_jax.attacks.gradient_free.search import Search
from cw_jax.attacks.minimal.descent import Descent
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.settings import EVIDENCE, GRACE, MOST_MEASURED, MOST_PROMISED, QUERIES_PER_FEATURE
from cw_jax.core.arithmetic import select
from cw_jax.core.method import Method, where_needed
from cw_jax.core.problem import Probe, unchanged


class Evidence(NamedTuple):
    """Sums over the points tried, of the margin that each gained on the input."""

    points: jax.Array
    promised: jax.Array  # By its gradient.
    possible: jax.Array  # By a gradient of that length in any direction.
    measured: jax.Array
    blind: jax.Array  # Some feature has had no gradient at the input, nor at any of these points.

    def updated(self, problem: FlatProblem, seen: Observation) -> "Evidence":
        # Early in a trial the gradient is smoothed, and is not meant to be exact.
        weight = (1 - seen.remaining) / seen.gap
        unseen = (seen.gradient == 0) & (problem.clean.gradient == 0) & (problem.high > problem.low)
        return Evidence(
            self.points + 1,
            self.promised + weight * jnp.vdot(seen.gradient, seen.delta),
            self.possible + weight * norms.l2.distance(seen.gradient) * norms.l2.distance(seen.delta),
            self.measured + weight * (seen.gap - seen.shortfall),
            self.blind & unseen.any(),
        )

    @property
    def contradicts(self) -> jax.Array:
        return ~((self.promised < MOST_PROMISED * self.measured) & (self.measured < MOST_MEASURED * self.possible))


class State(NamedTuple):
    descent: chex.ArrayTree
    evidence: Evidence
    descent_passes: jax.Array
    searching: jax.Array
    search: search.State


class WithFallback(Method):
    descent: Descent
    search: Search

    def substitutions(self) -> tuple[str, ...]:
        return self.descent.substitutions()

    def init(self, problem: FlatProblem) -> State:  # type: ignore[override]
        zero, passes = jnp.zeros((), problem.x.dtype), jnp.asarray(self.descent.passes, jnp.int32)
        waiting = self.search.start(problem, unchanged(problem.setting, problem.clean), passes)
        evidence = Evidence(jnp.int32(0), zero, zero, zero, jnp.bool_(True))
        return State(self.descent.init(problem), evidence, passes, jnp.bool_(False), waiting)

    def step(self, problem: FlatProblem, state: State) -> tuple[State, Probe, jax.Array]:  # type: ignore[override]
        descent = self.descent.replace(passes=state.descent_passes)
        point, rules = descent.ask(problem, state.descent)
        point = jnp.where(state.searching, self.search.ask(problem, state.search), point)
        tried, pull_back = problem.replace(rules=rules).linearize(point)
        descended, probe, seen = descent.tell(problem, state.descent, tried, pull_back)
        # A descent may keep a success to itself, which the search needs to see.
        probe = select(state.searching, tried, probe)
        searched = where_needed(state.searching, lambda told: self.search.tell(problem, told, probe), state.search)

        # Of two twins, the loser's gradient says nothing about the one that will be followed.
        evidence = select(descent.runs_twin(state.descent), state.evidence, state.evidence.updated(problem, seen))
        state = state._replace(descent=descended, evidence=evidence, search=searched)
        due = jnp.where(state.searching, self.search.is_over(problem, searched), descent.is_due(descended))
        return state._replace(descent_passes=self._descent_passes(problem, state)), probe, due

    def next_round(self, problem: FlatProblem, state: State, best: Probe) -> tuple[State, jax.Array]:  # type: ignore[override]
        descended, over = self.descent.replace(passes=state.descent_passes).next_round(problem, state.descent, best)
        left = self.descent.passes - descended.spent
        turns = over & ~state.searching & (left > 0) & (state.descent_passes < self.descent.passes)
        started = self.search.start(problem, best, left)
        return state._replace(descent=descended, searching=turns, search=started), over & ~turns

    def _descent_passes(self, problem: FlatProblem, state: State) -> jax.Array:
        evidence, spent, passes = state.evidence, state.descent.spent, self.descent.passes
        blind = evidence.blind & (passes >= QUERIES_PER_FEATURE * jnp.sum(problem.high > problem.low))
        # With no gradient at all, there is no descent to finish.
        grace = jnp.where(evidence.possible > 0, GRACE * passes, 0).astype(jnp.int32)
        wrong = (evidence.contradicts | blind) & (evidence.points >= EVIDENCE)
        return jnp.where(wrong, jnp.minimum(state.descent_passes, spent + grace + 1), state.descent_passes)
