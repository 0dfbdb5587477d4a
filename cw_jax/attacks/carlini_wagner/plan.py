"""What one norm brings to the paper's descent. The base class is the L2 attack's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from cw_jax.core.problem import Probe, Problem


class Anchor(NamedTuple):
    """A chain's closest success, or the clean input before it has one."""

    point: jax.Array
    distance: jax.Array
    gradient: jax.Array  # Of the margin, where the plan needs it.
    slope: jax.Array  # Of the constraint's map from variable to input.


class Encore(NamedTuple):
    """A second chain from the input, once the first has run out of rounds."""

    wanted: jax.Array
    stage: Any


class Plan(struct.PyTreeNode):
    """A norm's part in the descent. Its `stage` is the state it keeps between rounds: τ, or the set of pixels."""

    norm = "l2"
    stops_at_win = False  # If so, a won round keeps its c and does not count against the search's rounds.
    needs_gradient = False  # Whether `next` reads the anchor's gradient and slope.
    rate = 0.3  # The default optimizer's step, relative to a typical entry of δ.

    def optimizer(self, steps: int) -> optax.GradientTransformation:
        """Adam, annealed over each round. Its ε is tiny so that it ignores the scale of the loss."""
        return optax.adam(lambda step: self.rate * (1 + jnp.cos(jnp.pi * step / steps)) / 2, eps=1e-30)

    def init(self, problem: Problem) -> Any:
        return None

    def guess(self, shortfall: jax.Array, gradient: jax.Array) -> jax.Array:
        """The c at which the linearised problem is just solved."""
        return 2 * shortfall / jnp.sum(gradient**2)

    def stride(self, stage: Any) -> jax.Array | float:
        """Multiplies `rate`."""
        return 1.0

    def penalty(self, stage: Any, delta: jax.Array) -> jax.Array:
        return jnp.sum(delta**2)

    def restrict(self, stage: Any, delta: jax.Array) -> jax.Array:
        """Apply the stage's hard limits."""
        return delta

    def warm(self, stage: Any, delta: jax.Array) -> jax.Array:
        """Where a round starts, given the anchor's δ."""
        return delta

    def wins(self, stage: Any, probe: Probe) -> jax.Array:
        return probe.met

    def next(self, problem: Problem, stage: Any, anchor: Anchor, won: jax.Array) -> tuple[Any, jax.Array]:
        """The next round's stage, and whether nothing is left to try."""
        return stage, jnp.bool_(False)

    def encore(self, problem: Problem, stage: Any) -> Encore | None:
        return None
