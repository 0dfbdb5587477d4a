"""A proximal gradient step on distance + c·shortfall, with c solved for so that the step lands on the boundary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax.attacks.minimal import shrinking
from cw_jax.attacks.minimal.landing import Excess, landing_point
from cw_jax.attacks.minimal.view import View
from cw_jax.core.problem import Problem

SQUARE_DECAY = 0.95
GRADIENT_FLOOR = 0.04  # Of the typical feature's: smaller gradients are not scaled up further.
OPTIMISM_RATE = 0.65
LANDING = 0.12  # Over this last share of a heat, steps fade out so that it ends right on the boundary.
LEAP = 100  # Box widths: far enough that a step solves the linearised problem outright.


class Walk(NamedTuple):
    delta: jax.Array
    withheld: jax.Array  # The part of the last proposal that shrinking removed.
    mean: jax.Array
    mean_square: jax.Array
    promised: jax.Array  # The shortfall that the linearised model predicted at `delta`.
    optimism: jax.Array  # By how much such promises have fallen short.


class Proximal(struct.PyTreeNode):
    """Sizes are relative to the change so far, and are annealed over each heat."""

    size: float  # Of a heat's first step.
    opening_size: float  # The same, in a candidate's first heat.
    last_size: float  # Of a heat's last step, times the heat's length.
    momentum: float
    evening: float  # How far each feature's gradient is scaled by its own history: from 0, not at all, to 1.
    last_evening: float
    noise: float  # In a heat of the usual length.
    noise_growth: float  # The power of the length that it grows by: a long heat has time to recover.
    tail: float  # Uniform noise is raised to this power, so a high one kicks few features.
    memory: float  # The share of what shrinking removed that is proposed again.
    trust: float  # How far one step may change the distance.
    last_trust: float
    overshoot: float  # Past the boundary, as a share of the clean gap.

    def init(self, problem: Problem, delta: jax.Array, scatter: jax.Array) -> Walk:
        zeros, zero = jnp.zeros_like(delta), jnp.zeros((), delta.dtype)
        return Walk(delta + scatter, zeros, zeros, zeros, zero, zero)

    def proposal(self, walk: Walk) -> jax.Array:
        return walk.delta

    def step(self, problem: Problem, walk: Walk, view: View) -> Walk:
        unit_gradient = norms.ratio(view.gradient, norms.distance("l2", view.gradient))
        mean = view.average(walk.mean, unit_gradient, self.momentum)
        mean_square = view.average(walk.mean_square, unit_gradient**2, SQUARE_DECAY)
        distance = problem.distance(problem.x + view.delta)
        lost = ~mean.any() & (view.shortfall >= 0)
        leap = (view.opening & (view.step == 0)) | (distance == 0) | lost

        heat = view.remaining**2
        evening = jnp.where(leap, view.bold, self.last_evening + (self.evening - self.last_evening) * heat)
        direction = mean * _power(mean_square * mean.size + GRADIENT_FLOOR**2, -evening / 2)
        # With no gradient to follow, try corners of the box; the offset reaches those where most values agree.
        direction = jnp.where(lost, view.noise + view.noise.ravel()[0], direction)

        first_size = jnp.where(view.opening, self.opening_size, self.size)
        last_size = jnp.minimum(self.last_size / view.length, first_size)
        stride = (last_size + (first_size - last_size) * heat) * shrinking.step_unit(problem, view.delta, direction)
        landing = jnp.minimum((view.length - 1 - view.step) / jnp.maximum(LANDING * view.length, 1), 1) ** 2
        stride *= landing
        kick = (
            self.noise
            * view.relative_length**self.noise_growth
            * view.remaining**2.5
            * norms.distance("linf", view.delta)
        )
        proposal = view.delta + landing * self.memory * walk.withheld + stride * direction
        proposal += kick * jnp.sign(view.noise) * _power(jnp.abs(view.noise), self.tail)
        widest = jnp.max(problem.clean.high - problem.clean.low)
        proposal = jnp.where(leap, LEAP * widest * norms.ratio(direction, norms.distance("linf", direction)), proposal)

        surprise = jnp.clip(view.shortfall - walk.promised, -view.gap, view.gap)
        optimism = (
            jnp.where(view.step > view.opening, walk.optimism + OPTIMISM_RATE * (surprise - walk.optimism), 0) * landing
        )
        needed = view.shortfall + optimism + view.gap * (self.overshoot * (heat + 0.02) + 1e-4)
        trust = self.last_trust + (self.trust - self.last_trust) * heat
        least = jnp.where(leap, jnp.where(view.best < jnp.inf, view.best / 3, 0), distance / (1 + trust))
        most = jnp.where(leap, 1.6 * view.best, distance * (1 + 2 * trust))
        floor = (view.haste > 0) * (1 + view.haste) * distance
        least, most = jnp.maximum(least, floor), jnp.maximum(most, floor)
        if problem.setting.norm == "l0":
            least, most = jnp.maximum(jnp.floor(least), 1), jnp.ceil(most)

        def excess(delta: jax.Array) -> Excess:
            size = norms.distance(problem.setting.norm, delta, problem.channel_axis)
            return Excess(view.gain(delta) - needed, size - least, size - most)

        path = shrinking.path(problem, proposal, jnp.where(leap, 24, 4), view.noise)
        delta = landing_point(path, excess, problem.setting.norm, distance.dtype)
        withheld = jnp.where(leap, 0, jnp.clip(proposal - delta, -2 * widest, 2 * widest))
        promised = view.shortfall - view.gain(delta)
        return Walk(delta, withheld, mean, mean_square, promised, optimism)


def _power(base: jax.Array, exponent: jax.Array | float) -> jax.Array:
    """On a CPU, XLA vectorises `exp` and `log` but not `pow`."""
    return jnp.exp(exponent * jnp.log(base))
