"""What a step rule is told about the point just tried."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

USUAL_LENGTH = 20


class Observation(NamedTuple):
    delta: jax.Array  # The change just tried.
    shortfall: jax.Array  # The margin missing there, toward this candidate's class.
    gradient: jax.Array  # Of that margin.
    gap: jax.Array  # The margin missing at the clean input.
    best: jax.Array  # The least distance that any candidate has reached.
    noise: jax.Array  # Uniform in [-1, 1], new at each step.
    step: jax.Array
    length: jax.Array  # Of this trial, in steps.
    first_trial: jax.Array  # This is the candidate's first trial.
    sign_start: jax.Array  # This candidate's first step uses only the signs of the gradient.
    forced_growth: jax.Array  # The share by which the change must grow: 0, unless a first success is overdue.

    @property
    def remaining(self) -> jax.Array:
        """Falls from 1 to 0 over the trial."""
        return (1 - self.step / (self.length - 1).clip(1)).astype(self.gap.dtype)

    @property
    def relative_length(self) -> jax.Array:
        return (self.length / USUAL_LENGTH).astype(self.gap.dtype)

    def gain(self, delta: jax.Array) -> jax.Array:
        """The margin that the linearised model gains by moving on to `delta`."""
        return jnp.vdot(self.gradient, delta - self.delta, precision="highest")

    def average(self, mean: jax.Array, sample: jax.Array, decay: float) -> jax.Array:
        """An exponential average over this trial, with no bias toward its start."""
        return mean + (sample - mean) * (1 - decay) / (1 - decay ** (self.step + 1).astype(self.gap.dtype))
