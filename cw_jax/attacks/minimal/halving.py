"""Successive halving over candidates, run one after another on a single lane so that no pass is spent on a loser.

Each candidate gets a short trial, the better half get longer ones, and the winner gets every pass that is left.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.attacks.minimal.descent import Descent
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.settings import MOST_CANDIDATES, RIVALS, USUAL_PASSES
from cw_jax.attacks.minimal.trial import Candidate, Trials
from cw_jax.core.arithmetic import power_of_two, select, take
from cw_jax.core.method import Task
from cw_jax.core.problem import Probe, Problem

LEAST_ROOM = 8  # So that all small budgets share a program.
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))  # Its multiples spread evenly, however many there are.


class Stage(NamedTuple):
    number: jax.Array
    order: jax.Array  # The candidates, best first.
    survivors: jax.Array  # How many of them run.
    length: jax.Array  # Of their trials, on average.
    place: jax.Array  # Of the one that is running.


class State(NamedTuple):
    candidates: Candidate
    stage: Stage
    spent: jax.Array
    best: jax.Array
    trial: chex.ArrayTree  # A `Trial`, or None between two.


class SuccessiveHalving(Descent):
    size: int  # The number of candidates.
    room: int = struct.field(pytree_node=False)  # `size` rounded up, so that nearby budgets share a program.

    @classmethod
    def of(cls, trials: Trials, passes: int, task: Task) -> "SuccessiveHalving":
        rivals, settings = min(task.goal.rival_count(task.output_shape), RIVALS), trials.settings
        size = round(rivals**settings.breadth * (passes / USUAL_PASSES) ** settings.breadth_growth)
        size, twin = min(max(size, 1), MOST_CANDIDATES), bool(trials.steps)
        return cls(trials, passes, size + twin, power_of_two(max(size, LEAST_ROOM)) + twin)

    def init(self, problem: Problem) -> State:
        clean, dtype, order = problem.clean, problem.x.dtype, jnp.arange(self.room, dtype=jnp.int32)
        others, numbers = clean.goal.rival_count(clean.logits.shape), jnp.maximum(order + 1 - self.twins, 0)
        # After the likeliest classes, candidates try those again, and then go further down the list.
        repeats = jnp.maximum(numbers + 1 - min(others, RIVALS), 0)
        ranks = jnp.where(numbers < RIVALS, numbers, numbers - RIVALS) % others
        candidates = Candidate(
            rival=clean.goal.rivals(clean.logits, min(self.room, others))[ranks],
            repeat=repeats > 0,
            smoothing=self.trials.settings.smoothing_spread ** jnp.sin(GOLDEN_ANGLE * repeats.astype(dtype)),
            heat=jnp.ones(self.room, dtype),
            substituting=jnp.ones(self.room, bool),
            delta=jnp.zeros((self.room, *clean.x.shape), dtype),
            estimate=jnp.full(self.room, jnp.inf, dtype),
        ).from_start(problem, self.twins)
        zero, best = jnp.int32(0), problem.incumbent
        stage = Stage(zero, order, jnp.int32(self.size), self._trial_length(zero, zero), zero)
        return self._begin_trial(problem, State(candidates, stage, zero, best.distance, None), best)

    def tell(
        self, problem: Problem, state: State, probe: Probe, pull_back: Callable[[jax.Array], jax.Array]
    ) -> tuple[State, Probe, Observation]:
        overdue = jnp.isinf(state.best) & (state.spent >= self.trials.settings.patience)
        trial, probe, seen = self.trials.tell(problem, state.trial, probe, pull_back, state.best, overdue)
        trial = self.cut_short(trial, spent := state.spent + 1)
        return state._replace(trial=trial, spent=spent, best=seen.best), probe, seen

    def runs_twin(self, state: State) -> jax.Array:
        return (self.twins > 1) & (state.stage.number == 0) & (state.stage.place < self.twins)

    def next_round(self, problem: Problem, state: State, best: Probe) -> tuple[State, jax.Array]:
        stage, index = state.stage, state.stage.order[state.stage.place]
        candidates = jax.tree.map(lambda all, one: all.at[index].set(one), state.candidates, state.trial.candidate)
        following = stage._replace(place=stage.place + 1)
        stage = select(following.place < stage.survivors, following, self._halved(stage, candidates, state.spent))
        state = self._begin_trial(problem, State(candidates, stage, state.spent, best.distance, None), best)
        unbeatable = (best.distance <= 1) & problem.norm.counts_pixels
        return state, (state.spent >= self.passes) | unbeatable

    def _halved(self, stage: Stage, candidates: Candidate, spent: jax.Array) -> Stage:
        """Candidates far behind the leader drop out too, and longer trials are trusted more."""
        number, estimates = stage.number + 1, candidates.estimate
        near = jnp.sum(estimates <= (1 + self.trials.settings.tolerance / number**2) * estimates.min())
        survivors = jnp.minimum(jnp.floor(self._contestants(number) + 0.5), near).astype(jnp.int32)
        order = jnp.argsort(estimates).astype(jnp.int32)
        return Stage(number, order, survivors, self._trial_length(number, spent), jnp.int32(0))

    def _contestants(self, stage: jax.Array) -> jax.Array:
        return jnp.maximum(self.size * jnp.exp2(-stage.astype(jnp.float32)), 1)

    def _trial_length(self, stage: jax.Array, spent: jax.Array) -> jax.Array:
        """The stages still to come share the passes equally, but for the winner's. A trial needs two to move at all."""
        count = self._contestants(stage)
        return jnp.maximum((self.passes - spent) / (jnp.log2(count) + self.trials.settings.winner_share) / count, 2)

    def _begin_trial(self, problem: Problem, state: State, best: Probe) -> State:
        stage, estimates, left = state.stage, state.candidates.estimate, self.passes - state.spent
        index, first, contest = stage.order[stage.place], stage.number == 0, stage.survivors > 1
        candidate = take(state.candidates, index)
        candidate = select(first, candidate._replace(substituting=self.substitutes_for(index, estimates)), candidate)
        length = jnp.ceil(stage.length * (stage.place + 1)) - jnp.ceil(stage.length * stage.place)
        length = jnp.where(contest, jnp.minimum(length.astype(jnp.int32), left), left).astype(jnp.int32)
        # The first candidate, and any that has got through the early stages, may take whichever class comes.
        committed = contest & (index >= self.twins) & (stage.number < 2)
        return state._replace(trial=self.trials.begin(problem, candidate, committed, first, length, best))
