"""Successive halving over candidates, run one after another on a single lane so that no pass is spent on a loser.

A candidate is a class to aim for and a way to start. Each gets a short trial, the better ones get longer trials, and
the winner gets every pass that is left.
"""

import math
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax._jaxpr.gradient_rules import Rules
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.core.arithmetic import power_of_two, select, take
from cw_jax.core.method import Method, Task
from cw_jax.core.problem import Probe, Problem
from cw_jax.goals import Goal

RIVALS = 9
MOST_CANDIDATES = 64  # Each holds a copy of the input.
SCATTER = 0.4  # Of a candidate's start, relative to the largest entry of the best change so far.
PATIENCE = 40  # Passes without any success, after which each step grows the change by FORCED_GROWTH.
FORCED_GROWTH = 0.04
TEMPERATURE, LAST_TEMPERATURE = 0.06, 0.005  # Of the clean margin, at the start and end of a trial.
SMOOTHING_DECAY = 0.3  # The power of the share of a trial that remains.
NOISE_STRIDE = 97  # Rolling one draw of noise costs far less than drawing at every step.


class StepRule(Protocol):
    """Takes a candidate through a trial. Its state is an iterate."""

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> chex.ArrayTree: ...

    def proposal(self, iterate: chex.ArrayTree, /) -> jax.Array: ...

    def step(self, problem: Problem, iterate: chex.ArrayTree, seen: Observation, /) -> chex.ArrayTree: ...


class Stage(NamedTuple):
    survivors: float  # The share of the candidates that may run.
    budget: float  # The share of the passes that they split.
    within: float  # A candidate runs only if its estimate is within this factor of the leader's.


class Aim(NamedTuple):
    """The change to try next, and the class to reach if `committed` to one."""

    delta: jax.Array
    rival: jax.Array
    committed: jax.Array
    temperature: jax.Array  # Classes within about this many logits of the leader share its part in a target's gradient.

    def shortfall(self, logits: jax.Array, goal: Goal) -> jax.Array:
        return jnp.where(self.committed, goal.shortfall_toward(logits, self.rival), goal.shortfall(logits))

    def attempt(self, problem: Problem) -> tuple[Probe, jax.Array]:
        def score(logits: jax.Array, goal: Goal) -> jax.Array:
            return goal.smooth_shortfall(logits, self.temperature) if goal.targeted else self.shortfall(logits, goal)

        return problem.differentiate(problem.x + self.delta, score)


class Candidate(NamedTuple):
    rival: jax.Array
    delta: jax.Array
    estimate: jax.Array  # Of the distance that `delta` would have if scaled to just succeed.
    substituting: jax.Array  # It follows the substitute gradients, and not the true one.


class Trial(NamedTuple):
    number: jax.Array  # Of the candidate.
    candidate: Candidate  # At its best so far.
    length: jax.Array
    step: jax.Array
    noise: jax.Array
    iterate: chex.ArrayTree


class State(NamedTuple):
    candidates: Candidate
    order: jax.Array
    stage: jax.Array
    place: jax.Array
    spent: jax.Array
    best: jax.Array
    trial: chex.ArrayTree  # A `Trial`, or None between two.


class SuccessiveHalving(Method):
    rule: StepRule
    stages: tuple[Stage, ...]
    infeasibility_penalty: float  # The power to which a candidate is penalised for the margin that it still lacks.
    passes: int
    size: int  # The number of candidates.
    gradient_starts: int  # How many of them trust the gradient: one for each likely class.
    smoothing: jax.Array | float | None  # Of kinks, at the start of a trial.
    steps: tuple[str, ...] = struct.field(pytree_node=False)  # The model's operations that hide its gradient.
    room: int = struct.field(pytree_node=False)  # `size` rounded up, so that nearby budgets share a program.

    @classmethod
    def of(
        cls,
        rule: StepRule,
        stages: tuple[Stage, ...],
        infeasibility_penalty: float,
        smoothing: float | None,
        passes: int,
        task: Task,
    ) -> "SuccessiveHalving":
        gradient_starts = max(1, min(task.goal.rival_count(task.output_shape), RIVALS, passes // 10))
        size = min(max(gradient_starts, math.floor(max(gradient_starts, 2) * (passes / 100) ** 0.45)), MOST_CANDIDATES)
        # Where there are substitute gradients, the first candidate runs twice: with them, and with the true one.
        smoothing = smoothing if smoothing and task.model.has_kinks else None
        twin = bool(steps := task.model.steps) or smoothing is not None
        size, gradient_starts = size + twin, gradient_starts + twin
        return cls(
            rule, stages, infeasibility_penalty, passes, size, gradient_starts, smoothing, steps, power_of_two(size)
        )

    @property
    def twin(self) -> bool:
        return bool(self.substitutions())

    def substitutions(self) -> tuple[str, ...]:
        return self.steps + ("ReLU",) * (self.smoothing is not None)

    def init(self, problem: Problem) -> State:
        return self.begin(problem, self.enter_candidates(problem), problem.x)

    def enter_candidates(self, problem: Problem) -> State:
        """The state before the first trial."""
        clean, numbers = problem.clean, jnp.arange(self.room, dtype=jnp.int32)
        others = clean.goal.rival_count(clean.logits.shape)
        # Candidates with a sign start try the likeliest classes again, and then go further down the list.
        own = jnp.maximum(numbers - self.twin, 0)
        ranks = jnp.where(numbers < self.gradient_starts, own, (numbers - self.gradient_starts) % others)
        rivals = clean.goal.rivals(clean.logits, min(self.room, others))[ranks]
        never, zero = jnp.array(jnp.inf, clean.x.dtype), jnp.int32(0)
        deltas = jnp.zeros((self.room, *clean.x.shape), clean.x.dtype)
        candidates = Candidate(rivals, deltas, jnp.full(self.room, never), jnp.ones(self.room, bool))
        return State(candidates, numbers, zero, zero, zero, never, None)

    def step(self, problem: Problem, state: State) -> tuple[State, Probe, jax.Array]:
        probe, gradient = self._aim(problem, state).attempt(problem.replace(rules=self._gradient_rules(problem, state)))
        state = self._absorb(problem, state, probe, gradient)
        return state, probe, state.trial.step >= state.trial.length

    def _gradient_rules(self, problem: Problem, state: State) -> Rules | None:
        trial, dtype = state.trial, problem.x.dtype
        # A true gradient of zero cannot compete.
        substituting = trial.candidate.substituting
        steps = (substituting | ~problem.clean.gradient.any()).astype(dtype) if self.steps else None
        if self.smoothing is None:
            return None if steps is None else Rules(steps)
        remaining = (1 - trial.step / jnp.maximum(trial.length, 1)).clip(0).astype(dtype)
        return Rules(steps, substituting * self.smoothing * remaining**SMOOTHING_DECAY)

    def _aim(self, problem: Problem, state: State) -> Aim:
        # The first candidate, and any that has got through the early stages, may take whichever class comes.
        committed = (state.trial.number > self.twin) & (state.stage < 2)
        remaining = (1 - state.trial.step / jnp.maximum(state.trial.length, 1)).clip(0).astype(problem.x.dtype)
        temperature = (TEMPERATURE * remaining + LAST_TEMPERATURE) * jnp.nan_to_num(problem.clean.scale, posinf=0)
        return Aim(self.rule.proposal(state.trial.iterate), state.trial.candidate.rival, committed, temperature)

    def _absorb(self, problem: Problem, state: State, probe: Probe, shortfall_gradient: jax.Array) -> State:
        trial, aim, first_trial = state.trial, self._aim(problem, state), state.stage == 0
        shortfall, gap = (
            aim.shortfall(logits, problem.goal(logits)) for logits in (probe.logits, problem.clean.logits)
        )
        gap = jnp.where((gap > 0) & (gap < jnp.inf), gap, 1)
        shortfall = jnp.where(jnp.isfinite(shortfall), shortfall, gap)
        best, delta = jnp.minimum(state.best, probe.distance), probe.point - problem.x
        noise = jnp.roll(trial.noise.ravel(), trial.step * NOISE_STRIDE).reshape(delta.shape)
        sign_start = trial.number >= self.gradient_starts
        # Toward a far class the gradient keeps promising too much, and steps that trust it would never arrive.
        overdue = jnp.isinf(state.best) & (state.spent >= PATIENCE)
        forced_growth = jnp.where(overdue & ~probe.met, FORCED_GROWTH, 0).astype(gap.dtype)
        seen = Observation(
            delta,
            shortfall,
            -shortfall_gradient,
            gap,
            best,
            noise,
            trial.step,
            trial.length,
            first_trial,
            sign_start,
            forced_growth,
        )

        # The secant from the clean input needs no gradient, so misleading gradients cannot fool the ranking.
        distance, stretch = problem.distance(probe.point), gap / jnp.maximum(gap - shortfall, 1e-3 * gap)
        estimate = (distance + problem.norm.counts_pixels / 2) * stretch ** jnp.where(
            stretch > 1, self.infeasibility_penalty, 0.6
        )
        better = ((estimate < trial.candidate.estimate) | overdue) & (distance > 0) & (~first_trial | (trial.step > 0))
        trial = trial._replace(
            candidate=select(better, trial.candidate._replace(delta=delta, estimate=estimate), trial.candidate),
            step=trial.step + 1,
            iterate=self.rule.step(problem, trial.iterate, seen),
        )
        return state._replace(trial=trial, spent=state.spent + 1, best=best)

    def next_round(self, problem: Problem, state: State, best: Probe) -> tuple[State, jax.Array]:
        state, over = self.rank(problem, state, best)
        return self.begin(problem, state, best.point), over

    def rank(self, problem: Problem, state: State, best: Probe) -> tuple[State, jax.Array]:
        """End a trial and choose who runs next. Also says whether the search is over."""
        candidates = jax.tree.map(
            lambda all, one: all.at[state.trial.number].set(one), state.candidates, state.trial.candidate
        )
        survivors, _, within = self._stage_limits(state.stage)
        follower = candidates.estimate[state.order[jnp.minimum(state.place + 1, len(state.order) - 1)]]
        promote = (state.place + 1 >= survivors) | (follower > within * candidates.estimate.min())
        state = state._replace(
            candidates=candidates,
            order=jnp.where(promote, jnp.argsort(candidates.estimate).astype(jnp.int32), state.order),
            stage=jnp.minimum(state.stage + promote, len(self.stages)),
            place=jnp.where(promote, 0, state.place + 1),
            best=best.distance,
            trial=None,
        )
        unbeatable = (best.distance <= 1) & problem.norm.counts_pixels
        return state, (state.spent >= self.passes) | unbeatable

    def begin(self, problem: Problem, state: State, best_point: jax.Array) -> State:
        index, x = state.order[state.place], problem.x
        candidate = take(state.candidates, index)
        if self.twin:
            # Later candidates take the one that did better.
            substitute_won = state.candidates.estimate[0] <= state.candidates.estimate[1]
            chosen = (index == 0) | (index > 1) & substitute_won
            candidate = select(state.stage == 0, candidate._replace(substituting=chosen), candidate)
        noise = jax.random.uniform(problem.noise_key(state.spent), x.shape, x.dtype, -1, 1)
        scatter = (state.stage == 0) * SCATTER * jnp.max(jnp.abs(best_point - x)) * noise
        # The first trial sets the scale for all the others, so it gets a few more steps.
        first = (state.stage == 0) & (index <= self.twin)
        length = jnp.minimum(self._stage_limits(state.stage)[1] + 4 * first, self.passes - state.spent)
        iterate = self.rule.init(problem, candidate.delta, scatter)
        return state._replace(trial=Trial(index, candidate, length.astype(jnp.int32), jnp.int32(0), noise, iterate))

    def _stage_limits(self, stage: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The stage's most survivors, the length of their trials, and how near the leader they must be."""
        share, budget, within = jnp.array([*self.stages, Stage(0, 1, 1)])[stage]
        survivors = jnp.maximum(jnp.round(share * self.size), 1)
        return survivors, jnp.maximum(jnp.round(budget * self.passes / survivors), 2), within
