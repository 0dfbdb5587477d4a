"""A proximal gradient step on distance + c·shortfall, with c solved for so that the step lands on the boundary.

Sizes are relative to the change so far, so nothing depends on the units of inputs or logits.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.settings import PLATEAU_GROWTH, USUAL_PASSES, Settings
from cw_jax.core.arithmetic import ratio
from cw_jax.core.discretization.table import valid_change
from cw_jax.core.line_search import DEPTH, FULL_DEPTH, FULL_STEP, Excess, first_sufficient
from cw_jax.core.problem import Problem
from cw_jax.norms import Linf


class Moments(NamedTuple):
    """Of the gradients in this trial, each scaled to length 1."""

    mean: jax.Array
    mean_square: jax.Array

    @classmethod
    def zero(cls, delta: jax.Array) -> "Moments":
        return cls(jnp.zeros_like(delta), jnp.zeros_like(delta))

    def updated(self, settings: Settings, seen: Observation, memory: float = math.inf) -> "Moments":
        unit = ratio(seen.gradient, norms.l2.distance(seen.gradient))
        mean_square = self.mean_square + (unit**2 - self.mean_square) / jnp.minimum(seen.step + 1, memory)
        return Moments(seen.average(self.mean, unit, settings.momentum), mean_square)

    def direction(self, settings: Settings, power: jax.Array) -> jax.Array:
        """The mean, with each feature divided by this power of its own size."""
        # On a CPU, XLA vectorises `exp` and `log` but not `pow`.
        return self.mean * jnp.exp(-power / 2 * jnp.log(self.mean_square * self.mean.size + settings.gradient_floor**2))


class Iterate(NamedTuple):
    delta: jax.Array
    moments: Moments
    shortfall: jax.Array  # At the point before `delta`.
    promised: jax.Array  # The shortfall that the linearised model predicted at `delta`.
    linearisation_error: jax.Array  # By how much such promises have fallen short.


def init(delta: jax.Array) -> Iterate:
    zero = jnp.zeros((), delta.dtype)
    return Iterate(delta, Moments.zero(delta), zero, zero, zero)


def step(problem: Problem, settings: Settings, iterate: Iterate, seen: Observation) -> Iterate:
    norm, steepness, distance = problem.norm, norms.l2.distance(seen.gradient), problem.norm.distance(seen.delta)
    moments = iterate.moments.updated(settings, seen)
    lost = ~moments.mean.any() & (seen.shortfall >= 0)
    full_step, annealing = seen.fresh | (distance == 0) | lost, seen.remaining**settings.annealing

    # Scaling the features moves the point at which the steps settle, except in L∞.
    power = jnp.where(full_step, seen.repeat, settings.preconditioning * (1 if isinstance(norm, Linf) else annealing))
    direction = jnp.where(lost, seen.corner(), moments.direction(settings, power))
    proposal = jnp.where(full_step, _full_step(problem, direction), _proposal(problem, settings, seen, direction))

    if problem.clean.goal.has_many_conditions:  # Their steps are too small to grow the change by themselves.
        proposal *= 1 + seen.forced_growth

    surprise = jnp.clip(seen.shortfall - iterate.promised, -seen.gap, seen.gap)
    # Where the outputs are rounded, a step that only just reaches the boundary never leaves its plateau.
    surprise *= jnp.where((seen.shortfall == iterate.shortfall) & (seen.shortfall >= 0), PLATEAU_GROWTH, 1)
    error = iterate.linearisation_error + settings.error_rate * (surprise - iterate.linearisation_error)
    error = jnp.where((seen.step > 0) & (iterate.promised < jnp.inf), error * jnp.sqrt(seen.remaining), 0)
    needed, slope = (
        seen.shortfall + error + settings.overshoot * seen.gap,
        ratio(moments.mean, norms.l2.distance(moments.mean)) * steepness,
    )

    trust = settings.last_trust + settings.trust * annealing
    least = jnp.where(
        full_step, jnp.where(seen.best < jnp.inf, seen.best / settings.start_range**2, 0), distance / (1 + trust)
    )
    most = jnp.where(full_step, settings.start_range * seen.best, distance * (1 + 2 * trust))
    floor = (seen.forced_growth > 0) * (1 + seen.forced_growth) * distance

    def gain(delta: jax.Array) -> jax.Array:
        return jnp.vdot(slope, delta - seen.delta, precision="highest")

    def excess(delta: jax.Array) -> Excess:
        size = norm.distance(delta)
        return Excess(gain(delta) - needed, size - jnp.maximum(least, floor), size - jnp.maximum(most, floor))

    low, high, depth = problem.low - problem.x, problem.high - problem.x, jnp.where(full_step, FULL_DEPTH, DEPTH)
    if problem.setting.threat.has_valid_rows:
        delta = valid_change(problem, proposal, depth, excess, lambda delta: gain(delta) - needed, seen.chance())
    else:
        path = norm.shrinking_path(proposal, low, high, depth, seen.noise)
        delta = first_sufficient(path, excess, norm, low.dtype, problem.setting.halvings_at_once)
    # A full step is too long for its error to say anything of the next.
    promised = jnp.where(full_step, jnp.inf, seen.shortfall - gain(delta))
    return Iterate(delta, moments, seen.shortfall, promised, error)


def _proposal(problem: Problem, settings: Settings, seen: Observation, direction: jax.Array) -> jax.Array:
    """A noisy step, before shrinking. A long trial starts bolder, since it has time to recover."""
    boldness = (seen.length / USUAL_PASSES) ** settings.boldness_growth * seen.remaining**settings.annealing
    # The last point to be tried comes of no step at all, so the trial ends right on the boundary.
    refining = jnp.minimum(settings.refining / seen.length, settings.size) * (seen.remaining - 1 / seen.length).clip(0)
    movable = jnp.where(problem.room(direction) > jnp.sign(direction) * seen.delta, direction, 0)
    stride = (settings.size * boldness + refining) * problem.norm.step_unit(seen.delta, direction, movable)
    noise = settings.noise * boldness * problem.norm.step_unit(seen.delta, seen.noise, seen.noise)
    return seen.delta + stride * direction + noise * seen.noise


def _full_step(problem: Problem, direction: jax.Array) -> jax.Array:
    """So long that shrinking it solves the linearised problem, even if the steepest features have little room."""
    steepest = norms.linf.distance(direction)
    roomy = jnp.max(jnp.abs(direction), where=problem.room(direction) >= problem.clean.radius / 2, initial=0)
    unit = jnp.where((roomy > 0) & (roomy < steepest / FULL_STEP), roomy, steepest)
    return FULL_STEP * problem.clean.span * ratio(direction, unit)
