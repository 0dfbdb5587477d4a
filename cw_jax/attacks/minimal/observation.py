"""What a step rule is told about the point just tried."""

from typing import NamedTuple

import jax


class Observation(NamedTuple):
    point: jax.Array  # The one just tried.
    delta: jax.Array  # Its change.
    shortfall: jax.Array  # The margin missing there, toward this candidate's class.
    gradient: jax.Array  # Of that margin.
    gap: jax.Array  # The margin missing at the clean input.
    best: jax.Array  # The least distance that any candidate has reached.
    noise: jax.Array  # Uniform in [-1, 1], new at each step.
    step: jax.Array
    remaining: jax.Array  # Falls from 1 to 0 over the trial.
    length: jax.Array  # Of the trial, in steps.
    fresh: jax.Array  # This is the candidate's first point.
    repeat: jax.Array  # An earlier candidate had the same class.
    heat: jax.Array
    forced_growth: jax.Array  # The share by which the change must grow: 0, unless a first success is overdue.

    def corner(self) -> jax.Array:
        """A direction to try where there is no gradient. The offset reaches corners at which most values agree."""
        return self.noise + self.noise.ravel()[0]

    def chance(self) -> jax.Array:
        """From 0 to 1. It takes the noise's lower digits, so that the two are unrelated."""
        return self.noise * (101 + self.step % 101) % 1

    def average(self, mean: jax.Array, sample: jax.Array, decay: float) -> jax.Array:
        """An exponential average over this trial, with no bias toward its start."""
        return mean + (sample - mean) * (1 - decay) / (1 - decay ** (self.step + 1).astype(self.gap.dtype))
