"""A race between candidates, run one after another on a single lane so that no pass is spent on a loser.

A candidate is a class to aim for and a way to start. Each gets a short heat, the better ones get longer heats, and
the winner gets every pass that is left.
"""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.attacks.minimal.view import View
from cw_jax.core.engine import Method
from cw_jax.core.layout import power_of_two
from cw_jax.core.problem import Probe, Problem, select
from cw_jax.execution.attack import Task
from cw_jax.goals import Goal

RIVALS = 9
MOST_CANDIDATES = 64  # Each holds a copy of the input.
SCATTER = 0.4  # Of a candidate's start, relative to the largest entry of the best change so far.
PATIENCE = 40  # Passes without any success, after which each step grows the change by HASTE.
HASTE = 0.04
BLUR, LAST_BLUR = 0.06, 0.005  # Of the clean margin, at the start and end of a heat.
NOISE_STRIDE = 97  # Rolling one draw of noise costs far less than drawing at every step.


class Mover(Protocol):
    """Takes a candidate through a heat. Its state is a walk."""

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> Any: ...

    def proposal(self, walk: Any, /) -> jax.Array: ...

    def step(self, problem: Problem, walk: Any, view: View, /) -> Any: ...


class Stage(NamedTuple):
    field: float  # The share of the candidates that may run.
    budget: float  # The share of the passes that they split.
    within: float  # A candidate runs only if its estimate is within this factor of the leader's.


class Aim(NamedTuple):
    """The change to try next, and the class to reach if `committed` to one."""

    delta: jax.Array
    rival: jax.Array
    committed: jax.Array
    blur: jax.Array  # Classes within about this many logits of the leader share its part in a target's gradient.

    def shortfall(self, logits: jax.Array, goal: Goal) -> jax.Array:
        toward_rival = goal.confidence + logits[goal.label] - logits[self.rival]
        return jnp.where(self.committed, toward_rival, goal.shortfall(logits))

    def attempt(self, problem: Problem) -> tuple[Probe, jax.Array]:
        score = self._blurred if problem.clean.goal.targeted else self.shortfall
        return problem.differentiate(problem.x + self.delta, score)

    def _blurred(self, logits: jax.Array, goal: Goal) -> jax.Array:
        """A target must beat every class, and steps against only the leader would zigzag between them."""
        others = jax.lax.stop_gradient(logits).at[goal.label].set(-jnp.inf)
        weights = jax.nn.softmax((others - others.max()) / jnp.maximum(self.blur, jnp.finfo(others.dtype).tiny))
        return jnp.sum(weights * logits) - logits[goal.label]


class Candidate(NamedTuple):
    rival: jax.Array
    delta: jax.Array
    estimate: jax.Array  # Of the distance that `delta` would have if scaled to just succeed.


class Heat(NamedTuple):
    number: jax.Array  # Of the candidate.
    candidate: Candidate  # At its best so far.
    length: jax.Array
    step: jax.Array
    noise: jax.Array
    walk: Any


class State(NamedTuple):
    field: Candidate
    order: jax.Array
    stage: jax.Array
    place: jax.Array
    spent: jax.Array
    best: jax.Array
    heat: Any  # A `Heat`, or None between two.


class Race(Method):
    mover: Mover
    stages: tuple[Stage, ...]
    doubt: float  # The power to which a candidate is penalised for the margin that it still lacks.
    passes: int
    size: int  # The number of candidates.
    tame: int  # How many of them trust the gradient: one for each likely class.
    room: int = struct.field(pytree_node=False)  # `size` rounded up, so that nearby budgets share a program.

    @classmethod
    def of(cls, mover: Mover, stages: tuple[Stage, ...], doubt: float, passes: int, task: Task) -> "Race":
        tame = 1 if task.targeted else max(1, min(task.classes - 1, RIVALS, passes // 10))
        size = min(max(tame, math.floor(max(tame, 2) * (passes / 100) ** 0.45)), MOST_CANDIDATES)
        return cls(mover, stages, doubt, passes, size, tame, power_of_two(size))

    def init(self, problem: Problem) -> State:
        return self.begin(problem, self.line_up(problem), problem.x)

    def line_up(self, problem: Problem) -> State:
        """The state before the first heat."""
        clean, numbers, others = problem.clean, jnp.arange(self.room, dtype=jnp.int32), len(problem.clean.logits) - 1
        # Bold candidates try the likeliest classes again, and then go further down the list.
        ranks = jnp.where(numbers < self.tame, numbers, (numbers - self.tame) % others)
        rivals = jax.lax.top_k(clean.logits.at[clean.goal.label].set(-jnp.inf), min(self.room, others))[1][ranks]
        never, zero = jnp.array(jnp.inf, clean.x.dtype), jnp.int32(0)
        field = Candidate(rivals, jnp.zeros((self.room, *clean.x.shape), clean.x.dtype), jnp.full(self.room, never))
        return State(field, numbers, zero, zero, zero, never, None)

    def step(self, problem: Problem, state: State) -> tuple[State, Probe, jax.Array]:
        probe, gradient = self._aim(problem, state).attempt(problem)
        state = self._absorb(problem, state, probe, gradient)
        return state, probe, state.heat.step >= state.heat.length

    def _aim(self, problem: Problem, state: State) -> Aim:
        # The first candidate, and any that has got through the early stages, may take whichever class comes.
        committed = (state.heat.number > 0) & (state.stage < 2) & (not problem.clean.goal.targeted)
        remaining = (1 - state.heat.step / jnp.maximum(state.heat.length, 1)).clip(0).astype(problem.x.dtype)
        blur = (BLUR * remaining + LAST_BLUR) * jnp.nan_to_num(problem.clean.scale, posinf=0)
        return Aim(self.mover.proposal(state.heat.walk), state.heat.candidate.rival, committed, blur)

    def _absorb(self, problem: Problem, state: State, probe: Probe, shortfall_gradient: jax.Array) -> State:
        heat, aim, opening = state.heat, self._aim(problem, state), state.stage == 0
        shortfall, gap = (
            aim.shortfall(logits, problem.goal(logits)) for logits in (probe.logits, problem.clean.logits)
        )
        gap = jnp.where((gap > 0) & (gap < jnp.inf), gap, 1)
        shortfall = jnp.where(jnp.isfinite(shortfall), shortfall, gap)
        best, delta = jnp.minimum(state.best, probe.distance), probe.point - problem.x
        noise = jnp.roll(heat.noise.ravel(), heat.step * NOISE_STRIDE).reshape(delta.shape)
        bold = heat.number >= self.tame
        # Toward a far class the gradient keeps promising too much, and steps that trust it would never arrive.
        overdue = jnp.isinf(state.best) & (state.spent >= PATIENCE)
        haste = jnp.where(overdue & ~probe.met, HASTE, 0).astype(gap.dtype)
        view = View(
            delta, shortfall, -shortfall_gradient, gap, best, noise, heat.step, heat.length, opening, bold, haste
        )

        # The secant from the clean input needs no gradient, so misleading gradients cannot fool the ranking.
        distance, stretch = problem.distance(probe.point), gap / jnp.maximum(gap - shortfall, 1e-3 * gap)
        estimate = (distance + (problem.setting.norm == "l0") / 2) * stretch ** jnp.where(stretch > 1, self.doubt, 0.6)
        better = ((estimate < heat.candidate.estimate) | overdue) & (distance > 0) & (~opening | (heat.step > 0))
        heat = heat._replace(
            candidate=select(better, Candidate(aim.rival, delta, estimate), heat.candidate),
            step=heat.step + 1,
            walk=self.mover.step(problem, heat.walk, view),
        )
        return state._replace(heat=heat, spent=state.spent + 1, best=best)

    def regroup(self, problem: Problem, state: State, best: Probe) -> tuple[State, jax.Array]:
        state, over = self.rank(problem, state, best)
        return self.begin(problem, state, best.point), over

    def rank(self, problem: Problem, state: State, best: Probe) -> tuple[State, jax.Array]:
        """End a heat and choose who runs next. Also says whether the race is over."""
        field = jax.tree.map(lambda all, one: all.at[state.heat.number].set(one), state.field, state.heat.candidate)
        runners, _, within = self._rules(state.stage)
        follower = field.estimate[state.order[jnp.minimum(state.place + 1, len(state.order) - 1)]]
        promote = (state.place + 1 >= runners) | (follower > within * field.estimate.min())
        state = state._replace(
            field=field,
            order=jnp.where(promote, jnp.argsort(field.estimate).astype(jnp.int32), state.order),
            stage=jnp.minimum(state.stage + promote, len(self.stages)),
            place=jnp.where(promote, 0, state.place + 1),
            best=best.distance,
            heat=None,
        )
        unbeatable = (best.distance <= 1) & (problem.setting.norm == "l0")
        return state, (state.spent >= self.passes) | unbeatable

    def begin(self, problem: Problem, state: State, best_point: jax.Array) -> State:
        index, x = state.order[state.place], problem.x
        candidate = jax.tree.map(lambda leaf: leaf[index], state.field)
        noise = jax.random.uniform(problem.noise_key(state.spent), x.shape, x.dtype, -1, 1)
        scatter = (state.stage == 0) * SCATTER * jnp.max(jnp.abs(best_point - x)) * noise
        # The first heat sets the scale for all the others, so it gets a few more steps.
        length = jnp.minimum(self._rules(state.stage)[1] + 4 * (state.spent == 0), self.passes - state.spent)
        walk = self.mover.init(problem, candidate.delta, scatter)
        return state._replace(heat=Heat(index, candidate, length.astype(jnp.int32), jnp.int32(0), noise, walk))

    def _rules(self, stage: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The stage's most runners, the length of their heats, and how near the leader they must be."""
        share, budget, within = jnp.array([*self.stages, Stage(0, 1, 1)])[stage]
        runners = jnp.maximum(jnp.round(share * self.size), 1)
        return runners, jnp.maximum(jnp.round(budget * self.passes / runners), 2), within
