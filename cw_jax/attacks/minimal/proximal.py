"""A proximal gradient step on distance + c·shortfall, with c solved for so that the step lands on the boundary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax.attacks.minimal.line_search import Excess, first_sufficient
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.core.arithmetic import ratio
from cw_jax.core.problem import Problem

SQUARE_DECAY = 0.95
GRADIENT_FLOOR = 0.04  # Of the typical feature's: smaller gradients are not scaled up further.
ERROR_RATE = 0.65
FADE = 0.12  # Over this last share of a trial, steps fade out so that it ends right on the boundary.
FULL_STEP = 100  # In box widths.


class Iterate(NamedTuple):
    delta: jax.Array
    withheld: jax.Array  # The part of the last proposal that shrinking removed.
    mean: jax.Array
    mean_square: jax.Array
    promised: jax.Array  # The shortfall that the linearised model predicted at `delta`.
    linearisation_error: jax.Array  # By how much such promises have fallen short.


class Proximal(struct.PyTreeNode):
    """Sizes are relative to the change so far, and are annealed over each trial."""

    size: float  # Of a trial's first step.
    first_trial_size: float  # The same, in a candidate's first trial.
    last_size: float  # Of a trial's last step, times the trial's length.
    momentum: float
    preconditioning: float  # The power of each feature's own gradient history that divides it: from 0 to 1.
    last_preconditioning: float
    noise: float  # In a trial of the usual length.
    noise_growth: float  # The power of the length that it grows by: a long trial has time to recover.
    tail: float  # Uniform noise is raised to this power, so a high one reaches few features.
    memory: float  # The share of what shrinking removed that is proposed again.
    trust: float  # How far one step may change the distance.
    last_trust: float
    overshoot: float  # Past the boundary, as a share of the clean gap.

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> Iterate:
        zeros, zero = jnp.zeros_like(delta), jnp.zeros((), delta.dtype)
        return Iterate(delta + scatter, zeros, zeros, zeros, zero, zero)

    def proposal(self, iterate: Iterate) -> jax.Array:
        return iterate.delta

    def step(self, problem: Problem, iterate: Iterate, seen: Observation) -> Iterate:
        norm = problem.norm
        unit_gradient = ratio(seen.gradient, norms.l2.distance(seen.gradient))
        mean = seen.average(iterate.mean, unit_gradient, self.momentum)
        mean_square = seen.average(iterate.mean_square, unit_gradient**2, SQUARE_DECAY)
        distance = problem.distance(problem.x + seen.delta)
        lost = ~mean.any() & (seen.shortfall >= 0)
        full_step = (seen.first_trial & (seen.step == 0)) | (distance == 0) | lost

        annealing = seen.remaining**2
        preconditioning = jnp.where(
            full_step,
            seen.sign_start,
            self.last_preconditioning + (self.preconditioning - self.last_preconditioning) * annealing,
        )
        direction = mean * _power(mean_square * mean.size + GRADIENT_FLOOR**2, -preconditioning / 2)
        # With no gradient to follow, try corners of the box; the offset reaches those where most values agree.
        direction = jnp.where(lost, seen.noise + seen.noise.ravel()[0], direction)

        movable = jnp.where(problem.room(direction) > jnp.sign(direction) * seen.delta, direction, 0)
        first_size = jnp.where(seen.first_trial, self.first_trial_size, self.size)
        last_size = jnp.minimum(self.last_size / seen.length, first_size)
        stride = (last_size + (first_size - last_size) * annealing) * norm.step_unit(seen.delta, direction, movable)
        fade = jnp.minimum((seen.length - 1 - seen.step) / jnp.maximum(FADE * seen.length, 1), 1) ** 2
        stride *= fade
        noise = (
            self.noise * seen.relative_length**self.noise_growth * seen.remaining**2.5 * norms.linf.distance(seen.delta)
        )
        proposal = seen.delta + fade * self.memory * iterate.withheld + stride * direction
        proposal += noise * jnp.sign(seen.noise) * _power(jnp.abs(seen.noise), self.tail)
        proposal = jnp.where(full_step, _full_step(problem, direction), proposal)

        surprise = jnp.clip(seen.shortfall - iterate.promised, -seen.gap, seen.gap)
        linearisation_error = (
            jnp.where(
                seen.step > seen.first_trial,
                iterate.linearisation_error + ERROR_RATE * (surprise - iterate.linearisation_error),
                0,
            )
            * fade
        )
        needed = seen.shortfall + linearisation_error + seen.gap * (self.overshoot * (annealing + 0.02) + 1e-4)
        trust = self.last_trust + (self.trust - self.last_trust) * annealing
        least = jnp.where(full_step, jnp.where(seen.best < jnp.inf, seen.best / 3, 0), distance / (1 + trust))
        most = jnp.where(full_step, 1.6 * seen.best, distance * (1 + 2 * trust))
        floor = (seen.forced_growth > 0) * (1 + seen.forced_growth) * distance
        least, most = jnp.maximum(least, floor), jnp.maximum(most, floor)
        if norm.counts_pixels:
            least, most = jnp.maximum(jnp.floor(least), 1), jnp.ceil(most)

        def excess(delta: jax.Array) -> Excess:
            size = norm.distance(delta)
            return Excess(seen.gain(delta) - needed, size - least, size - most)

        path = norm.shrinking_path(
            proposal, problem.low - problem.x, problem.high - problem.x, jnp.where(full_step, 24, 4), seen.noise
        )
        delta = first_sufficient(path, excess, norm, distance.dtype)
        withheld = jnp.where(full_step, 0, jnp.clip(proposal - delta, -2 * problem.clean.span, 2 * problem.clean.span))
        promised = seen.shortfall - seen.gain(delta)
        return Iterate(delta, withheld, mean, mean_square, promised, linearisation_error)


def _full_step(problem: Problem, direction: jax.Array) -> jax.Array:
    """So long that shrinking it solves the linearised problem, even if the steepest features have little room."""
    steepest = norms.linf.distance(direction)
    roomy = jnp.max(jnp.abs(direction), where=problem.room(direction) >= problem.clean.radius / 2, initial=0)
    unit = jnp.where((roomy > 0) & (roomy < steepest / FULL_STEP), roomy, steepest)
    return FULL_STEP * problem.clean.span * ratio(direction, unit)


def _power(base: jax.Array, exponent: jax.Array | float) -> jax.Array:
    """On a CPU, XLA vectorises `exp` and `log` but not `pow`."""
    return jnp.exp(exponent * jnp.log(base))
