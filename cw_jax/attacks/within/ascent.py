"""Trials that climb the margin inside the budget, by noisy projected steps or, in L0, by `swaps`.

The noise and the smoothing fall faster than the steps, so a trial first explores and then converges on the true model.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.minimal import proximal, swaps
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.settings import USUAL_PASSES
from cw_jax.attacks.minimal.trial import Candidate, Trials
from cw_jax.attacks.within.ball import Ball
from cw_jax.attacks.within.settings import Settings
from cw_jax.core.arithmetic import ratio
from cw_jax.core.line_search import DEPTH, FULL_DEPTH, FULL_STEP
from cw_jax.core.problem import Probe, Problem
from cw_jax.norms import Linf


class Iterate(NamedTuple):
    delta: jax.Array  # Not yet rounded to the levels, so that small steps add up.
    moments: proximal.Moments


class Ascents(Trials):
    settings: Settings
    ball: Ball

    def first_iterate(
        self, problem: Problem, candidate: Candidate, first: jax.Array, noise: jax.Array, best: Probe
    ) -> chex.ArrayTree:
        if problem.norm.counts_pixels:
            return swaps.init(problem, candidate.delta)
        scatter = (1 + self.settings.widening) * ratio(self.ball.radius(problem) * noise, problem.norm.distance(noise))
        return Iterate(jnp.where(first & candidate.repeat, scatter, candidate.delta), proximal.Moments.zero(noise))

    def next_iterate(self, problem: FlatProblem, iterate: chex.ArrayTree, seen: Observation) -> chex.ArrayTree:  # type: ignore[override]
        settings, norm, delta = self.settings, problem.norm, iterate.delta
        if norm.counts_pixels:
            return swaps.step(problem, settings, iterate, seen._replace(best=self.ball.radius(problem) + 1))
        # A long trial has the time to cool down from more noise, and spends more of it on small steps.
        length = seen.length / USUAL_PASSES
        remaining, heat = seen.remaining ** (length**settings.cooling), seen.heat / length**settings.cooling
        boldness = jnp.minimum(length**settings.boldness_growth, 1) * seen.heat**1.5
        moments, annealing = iterate.moments.updated(settings, seen, settings.memory), remaining**settings.annealing
        lost = ~moments.mean.any()
        full_step = seen.fresh | ~delta.any() | lost
        # Scaling the features moves the point at which the steps settle, except in L∞, where even the flattest count.
        last_power = float(isinstance(norm, Linf))
        power = jnp.where(full_step, 0, last_power + (settings.preconditioning - last_power) * annealing)
        direction = jnp.where(lost, seen.corner(), moments.direction(settings, power))

        movable = jnp.where(problem.room(direction) > jnp.sign(direction) * delta, direction, 0)
        stride = settings.size * heat * annealing * norm.step_unit(delta, direction, movable)
        noise = settings.noise * boldness * remaining**settings.quieting * norm.step_unit(delta, seen.noise, seen.noise)
        proposal = delta + stride * direction + noise * seen.noise
        proposal = jnp.where(full_step, self._full_step(problem, direction), proposal)
        depth = jnp.where(full_step, FULL_DEPTH, DEPTH).astype(delta.dtype)
        ball = self.widened(problem, seen.remaining - 1 / jnp.maximum(seen.length - 1, 1), seen.heat)
        return Iterate(ball.projected(problem, proposal, depth, seen.noise), moments)

    def widened(self, problem: Problem, remaining: jax.Array, heat: jax.Array) -> Ball:
        """A trial begins in a larger ball, where it can cross thresholds that no point inside leads toward."""
        if problem.norm.counts_pixels:
            return self.ball
        early = jnp.maximum(1 - (1 - remaining) / self.settings.narrowing, 0) * (heat == 1)
        return Ball(self.ball.budget * (1 + self.settings.widening * early))

    def estimate(self, problem: FlatProblem, seen: Observation) -> jax.Array:  # type: ignore[override]
        return jnp.where(self.ball.holds(problem, seen.point), super().estimate(problem, seen), jnp.inf)

    def _full_step(self, problem: FlatProblem, direction: jax.Array) -> jax.Array:
        """So long that its projection solves the linearised problem."""
        if isinstance(problem.norm, Linf):
            return (1 + self.settings.widening) * self.ball.radius(problem) * jnp.sign(direction)
        return FULL_STEP * self.ball.radius(problem) * ratio(direction, norms.linf.distance(direction))
