"""Which class gets the next trial, and when an input is out of reach.

Each class has earned some passes, by how little margin it still lacks and how fast that has been falling. The class
with the most of its passes unspent goes next, for longer each time. The search ends when all have spent theirs.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax._jaxpr.gradient_rules import Rules
from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.minimal.descent import Descent
from cw_jax.attacks.minimal.halving import GOLDEN_ANGLE
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.settings import MOST_CANDIDATES, RIVALS
from cw_jax.attacks.minimal.trial import Candidate
from cw_jax.attacks.within import settings as tuned
from cw_jax.attacks.within.ascent import Ascents
from cw_jax.core.arithmetic import ratio, take
from cw_jax.core.method import Task
from cw_jax.core.problem import Probe, Problem, unchanged


class State(NamedTuple):
    candidates: Candidate
    effort: jax.Array  # The passes that each has had.
    earlier: jax.Array  # Its estimate before its last trial, or early in its first.
    current: jax.Array  # The one that is running.
    leader: jax.Array  # The strongest rival at the last point.
    lead: jax.Array  # Of recent successes over failures.
    trial_count: jax.Array
    spent: jax.Array
    trial: chex.ArrayTree  # A `Trial`, or None between two.


class Allocation(Descent):
    trials: Ascents
    rivals: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, trials: Ascents, passes: int, task: Task) -> "Allocation":
        rivals = RIVALS * max(1, round((passes / tuned.DEFAULT_PASSES) ** 0.5))
        return cls(trials, passes, min(rivals, task.goal.rival_count(task.output_shape), MOST_CANDIDATES))

    def init(self, problem: Problem) -> State:
        clean, dtype, count = problem.clean, problem.x.dtype, max(self.rivals, tuned.LEAST_CANDIDATES) + self.twins - 1
        numbers = jnp.maximum(jnp.arange(count) + 1 - self.twins, 0)
        rivals = clean.goal.rivals(clean.logits, self.rivals)[numbers % self.rivals]
        unknown, zero = jnp.full(count, jnp.inf, dtype), jnp.int32(0)
        candidates = Candidate(
            rival=rivals,
            repeat=numbers >= self.rivals,
            smoothing=jnp.ones(count, dtype),
            heat=jnp.ones(count, dtype),
            substituting=jnp.ones(count, bool),
            delta=jnp.zeros((count, *clean.x.shape), dtype),
            estimate=unknown,
        ).from_start(problem, self.twins)
        state = State(candidates, jnp.zeros(count, jnp.int32), unknown, zero, rivals[0], zero, zero, zero, None)
        return self._begin_trial(problem, state, zero)

    def ask(self, problem: FlatProblem, state: State) -> tuple[jax.Array, Rules | None]:  # type: ignore[override]
        ball = self.trials.widened(problem, state.trial.remaining, state.trial.candidate.heat)
        return ball.point(problem, state.trial.iterate.delta), self.trials.rules(problem, state.trial)

    def tell(  # type: ignore[override]
        self, problem: FlatProblem, state: State, probe: Probe, pull_back: Callable[[jax.Array], jax.Array]
    ) -> tuple[State, Probe, Observation]:
        unbounded = jnp.full_like(probe.distance, jnp.inf)
        trial, probe, seen = self.trials.tell(problem, state.trial, probe, pull_back, unbounded, jnp.bool_(False))
        unknown = jnp.isinf(state.earlier) & (jnp.arange(len(state.earlier)) == state.current)
        inside = self.trials.ball.holds(problem, probe.point)
        state = state._replace(
            earlier=jnp.where(unknown, trial.candidate.estimate, state.earlier),
            leader=problem.clean.goal.rivals(probe.logits, 1)[0],
            lead=jnp.maximum(state.lead + jnp.where(probe.met, 1, -1) * inside, 0),
            spent=state.spent + 1,
            trial=self.cut_short(trial, state.spent + 1),
        )
        # One success of a random model may be luck, and would end the search.
        proven = state.lead >= (tuned.RANDOM_LEAD if problem.setting.model.draws.random else 1)
        return state, probe._replace(distance=jnp.where(proven, probe.distance, jnp.inf)), seen

    def runs_twin(self, state: State) -> jax.Array:
        return (self.twins > 1) & (state.trial_count <= self.twins)

    def next_round(self, problem: Problem, state: State, best: Probe) -> tuple[State, jax.Array]:
        index, candidate = state.current, state.trial.candidate
        # Among many classes, one that was not on the list may have overtaken this trial's own.
        unlisted = jnp.all(state.candidates.rival != state.leader)
        candidate = candidate._replace(rival=jnp.where(unlisted, state.leader, candidate.rival))
        candidates = jax.tree.map(lambda all, one: all.at[index].set(one), state.candidates, candidate)
        state = state._replace(candidates=candidates, effort=state.effort.at[index].add(state.trial.step))
        used = self._share_used(problem, state)
        polishes = (state.trial.step >= tuned.POLISHED) & (candidate.heat == 1)
        out_of_reach = (used.min() >= 1) & (state.spent >= tuned.LEAST_PASSES) & ~polishes
        state = state._replace(current=jnp.where(polishes, index, jnp.argmin(used)).astype(jnp.int32))
        polish = (polishes * tuned.POLISH_LENGTH * state.trial.step).astype(jnp.int32)
        return self._begin_trial(problem, state, polish), out_of_reach | (state.spent >= self.passes)

    def _share_used(self, problem: Problem, state: State) -> jax.Array:
        """Of the passes that each candidate has earned. One that is untried has used none."""
        # These are shares of each one's clean margin.
        radius = self.trials.ball.radius(problem) + problem.norm.counts_pixels / 2
        gained, earlier = (ratio(radius, estimate) for estimate in (state.candidates.estimate, state.earlier))
        progress = gained - earlier + tuned.LEAST_PROGRESS * jnp.maximum(gained, tuned.LEAST_GAIN)
        edge = tuned.EDGE * jnp.sqrt(self.passes / tuned.DEFAULT_PASSES)
        return state.effort / self.passes * (1 + jnp.maximum(1 - gained, 0) / (edge * progress))

    def _begin_trial(self, problem: Problem, state: State, polish: jax.Array) -> State:
        """`polish` is the length of a trial that only refines the last one, or else 0."""
        index, estimates, effort = state.current, state.candidates.estimate, state.effort[state.current]
        angle = (effort > 0) * GOLDEN_ANGLE * state.trial_count.astype(estimates.dtype)
        factor = self.trials.settings.smoothing_spread ** jnp.sin(angle)
        # Smoothing would lead every random start to the same place, so every other one has none.
        exact = (polish > 0) | state.candidates.repeat[index] & (index % 2 == 1)
        candidate = take(state.candidates, index)._replace(
            smoothing=jnp.where(exact, 0, factor),
            heat=jnp.where(polish > 0, tuned.POLISH_HEAT * factor, 1),
            substituting=self.substitutes_for(index, estimates),
        )
        length = jnp.minimum(tuned.GROWTH * effort, self.passes // tuned.LEAST_LONG_TRIALS)
        length = jnp.minimum(jnp.where(polish > 0, polish, length).clip(tuned.FIRST_LENGTH), self.passes - state.spent)
        start = unchanged(problem.setting, problem.clean)
        return state._replace(
            earlier=jnp.where(polish > 0, state.earlier, state.earlier.at[index].set(candidate.estimate)),
            trial_count=state.trial_count + 1,
            trial=self.trials.begin(problem, candidate, jnp.bool_(True), effort == 0, length.astype(jnp.int32), start),
        )
