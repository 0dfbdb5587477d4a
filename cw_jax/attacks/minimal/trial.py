"""A trial: one candidate's descent, over which the steps, the noise and the smoothing all fall to nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax._jaxpr.gradient_rules import Rules
from cw_jax._jaxpr.tracing import Traced
from cw_jax.attacks.minimal import multipliers, proximal, swaps
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.settings import SMOOTHED_LAYERS, STRICTNESS, Settings
from cw_jax.core.arithmetic import ratio, select
from cw_jax.core.method import Task
from cw_jax.core.problem import Probe, Problem, checked
from cw_jax.core.user_parts import traced_objective
from cw_jax.objectives import Objective

NOISE_STRIDE = 97  # Any prime. Rolling one draw of noise costs far less than drawing at every step.


class Candidate(NamedTuple):
    """A class to aim for and a kind of gradient, with the best change that they have given."""

    rival: jax.Array
    repeat: jax.Array  # An earlier candidate had the same class.
    smoothing: jax.Array  # Its own factor.
    heat: jax.Array  # Its own factor on the size of steps inside a budget.
    substituting: jax.Array  # It follows the substitute slopes of steps, and not the true ones.
    delta: jax.Array
    estimate: jax.Array  # Of the distance that `delta` would have if scaled to just succeed.

    def from_start(self, problem: Problem, count: int) -> "Candidate":
        """Among several candidates, the first `count` go on from the user's point, if there is one."""
        if (start := problem.start) is None:
            return self
        delta = start.point - problem.x
        rival = jnp.where(delta.any(), problem.clean.goal.rivals(start.logits, 1)[0], self.rival[0])
        return self._replace(rival=self.rival.at[:count].set(rival), delta=self.delta.at[:count].set(delta))


class Trial(NamedTuple):
    candidate: Candidate
    committed: jax.Array  # To the candidate's class. If not, it takes whichever comes.
    first: jax.Array  # This is the candidate's first trial.
    length: jax.Array
    step: jax.Array
    contrast: jax.Array  # The L2 size of the input's own variation.
    noise: jax.Array
    log_multipliers: jax.Array
    iterate: chex.ArrayTree

    @property
    def remaining(self) -> jax.Array:
        return (1 - self.step / (self.length - 1).clip(1)).clip(0).astype(self.noise.dtype)


class Trials(struct.PyTreeNode):
    """Runs trials. The caller makes each pass, and gives the outcome to `tell`."""

    settings: Settings
    objective: Traced | None
    steps: tuple[str, ...] = struct.field(pytree_node=False)  # The model's operations that hide its gradient.
    has_kinks: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, task: Task, settings: Settings, objective: Objective | None, **fields: Any) -> Self:
        traced = None if objective is None else traced_objective(objective, task)
        share = SMOOTHED_LAYERS / max(task.model.relu_layers, SMOOTHED_LAYERS)
        settings = settings.replace(smoothing=share * settings.smoothing)
        return cls(settings, traced, task.model.steps, task.model.has_kinks, **fields)

    def begin(
        self,
        problem: Problem,
        candidate: Candidate,
        committed: jax.Array,
        first: jax.Array,
        length: jax.Array,
        best: Probe,
    ) -> Trial:
        x, width, first = problem.x, problem.high - problem.low, first & ~candidate.delta.any()
        noise = jax.random.uniform(problem.noise_key(problem.tick), x.shape, x.dtype, -1, 1)
        iterate = self.first_iterate(problem, candidate, first, noise, best)
        contrast = norms.l2.distance(jnp.where(jnp.ptp(x) > 0, jnp.minimum(width, jnp.ptp(x)), width))
        log_multipliers = jnp.zeros_like(problem.clean.goal.shortfalls(problem.clean.logits))
        return Trial(candidate, committed, first, length, jnp.int32(0), contrast, noise, log_multipliers, iterate)

    def rules(self, problem: Problem, trial: Trial) -> Rules | None:
        """The slopes to use at the trial's next point."""
        clean, candidate, delta = problem.clean, trial.candidate, trial.iterate.delta
        # A true gradient of zero cannot compete.
        steps = (candidate.substituting | ~clean.gradient.any()).astype(delta.dtype) if self.steps else None
        if not self.has_kinks:
            return None if steps is None else Rules(steps)
        # A small change switches few units, so it needs little smoothing.
        size = norms.l2.distance(delta)
        size = jnp.where(size > 0, size, ratio(clean.scale, norms.l2.distance(clean.gradient), jnp.inf))
        smoothing = self.settings.smoothing * jnp.fmin(size / trial.contrast, 1) ** self.settings.smoothing_growth
        return Rules(steps, candidate.smoothing * smoothing * self._sharpening(trial))

    def tell(
        self,
        problem: Problem,
        trial: Trial,
        probe: Probe,
        pull_back: Callable[[jax.Array], jax.Array],
        best: jax.Array,
        overdue: jax.Array,
    ) -> tuple[Trial, Probe, Observation]:
        """`best` is the distance to beat, and `overdue` says that there should have been a success by now."""
        settings, goal, candidate = self.settings, problem.clean.goal, trial.candidate
        logits, clean_logits = (
            jnp.where(trial.committed, goal.toward(logits, candidate.rival), logits)
            for logits in (probe.logits, problem.clean.logits)
        )
        shortfall, gap = (problem.goal(logits).shortfall(logits) for logits in (logits, clean_logits))
        gap = jnp.where((gap > 0) & (gap < jnp.inf), gap, 1)
        temperature = gap * (settings.temperature * self._sharpening(trial) + settings.last_temperature)
        contest = goal, logits, trial.log_multipliers, temperature, settings
        if goal.has_many_conditions:
            weights, log_multipliers, mean = multipliers.among_many(*contest)
        else:
            weights, log_multipliers = multipliers.balanced(*contest)
        if self.objective is not None:
            weights = multipliers.from_objective(self.objective, problem.goal(logits), logits, weights)
        probe, gradient = checked(probe, pull_back(weights))

        seen = Observation(
            point=probe.point,
            delta=probe.point - problem.x,
            shortfall=jnp.where(jnp.isfinite(shortfall), shortfall, gap),
            gradient=gradient,
            gap=gap,
            best=jnp.minimum(best, probe.distance),
            noise=trial.noise,
            step=trial.step,
            remaining=trial.remaining,
            length=trial.length.astype(gap.dtype),
            fresh=trial.first & (trial.step == 0),
            repeat=candidate.repeat,
            heat=candidate.heat,
            # Toward a far class the gradient keeps promising too much, and steps that trust it would never arrive.
            forced_growth=jnp.where(overdue & ~probe.met, settings.forced_growth, 0).astype(gap.dtype),
        )
        estimate = self.estimate(problem, seen)
        better = ((estimate < candidate.estimate) | overdue) & seen.delta.any() & ~seen.fresh
        # The gradient is that of the mean, so only a trial's later steps aim to meet the worst condition too.
        aim = seen
        if goal.has_many_conditions:
            aim = seen._replace(shortfall=seen.shortfall + (mean - seen.shortfall) * seen.remaining**STRICTNESS)
        trial = trial._replace(
            candidate=select(better, candidate._replace(delta=seen.delta, estimate=estimate), candidate),
            step=trial.step + 1,
            noise=jnp.roll(trial.noise, NOISE_STRIDE),
            log_multipliers=log_multipliers,
            iterate=self.next_iterate(problem, trial.iterate, aim),
        )
        return trial, probe, seen

    def first_iterate(
        self, problem: Problem, candidate: Candidate, first: jax.Array, noise: jax.Array, best: Probe
    ) -> chex.ArrayTree:
        if problem.norm.counts_pixels:
            return swaps.init(problem, candidate.delta)
        scatter = first * self.settings.scatter * norms.linf.distance(best.point - problem.x) * noise
        return proximal.init(candidate.delta + scatter)

    def next_iterate(self, problem: Problem, iterate: chex.ArrayTree, seen: Observation) -> chex.ArrayTree:
        return (swaps if problem.norm.counts_pixels else proximal).step(problem, self.settings, iterate, seen)

    def _sharpening(self, trial: Trial) -> jax.Array:
        """Of both the kinks in the model and the contest between classes."""
        return trial.remaining**self.settings.sharpening

    def estimate(self, problem: Problem, seen: Observation) -> jax.Array:
        """By the secant from the clean input. That needs no gradient, so a misleading one cannot fool the ranking."""
        stretch = seen.gap / jnp.maximum(seen.gap - seen.shortfall, jnp.finfo(seen.gap.dtype).eps ** 0.5 * seen.gap)
        caution = self.settings.caution ** jnp.sign(seen.shortfall)
        return (problem.norm.distance(seen.delta) + problem.norm.counts_pixels / 2) * stretch**caution
