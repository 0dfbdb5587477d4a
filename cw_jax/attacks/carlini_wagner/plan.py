"""What one norm brings to the paper's descent. The base class is the L2 attack's, and serves a user's norm too."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from cw_jax.core.problem import Probe, Problem


class Incumbent(NamedTuple):
    """A chain's closest success, or the clean input before it has one."""

    point: jax.Array
    distance: jax.Array
    gradient: jax.Array  # Of the margin, where the plan needs it.
    slope: jax.Array  # Of the constraint's map from variable to input.


class Restart(NamedTuple):
    """A second chain from the input, once the first has run out of rounds."""

    wanted: jax.Array
    stage: chex.ArrayTree


class Plan(struct.PyTreeNode):
    """A norm's part in the descent. Its `stage` is the state it keeps between rounds: τ, or the set of pixels."""

    stops_at_win = False  # If so, a won round keeps its c and does not count against the search's rounds.
    needs_gradient = False  # Whether `next` reads the incumbent's gradient and slope.
    rate = 0.3  # The default optimizer's step, relative to a typical entry of δ.

    def optimizer(self, steps: int) -> optax.GradientTransformation:
        """Adam, annealed over each round. Its ε is tiny so that it ignores the scale of the loss."""
        return optax.adam(lambda step: self.rate * (1 + jnp.cos(jnp.pi * step / steps)) / 2, eps=1e-30)

    def init(self, problem: Problem) -> chex.ArrayTree:
        return None

    def guess(self, problem: Problem, shortfall: jax.Array, gradient: jax.Array) -> jax.Array:
        """The c at which the linearised problem is just solved."""
        return 2 * problem.norm.penalty(gradient * (shortfall / jnp.sum(gradient**2))) / shortfall

    def stride(self, stage: chex.ArrayTree) -> jax.Array | float:
        """Multiplies `rate`."""
        return 1.0

    def penalty(self, problem: Problem, stage: chex.ArrayTree, delta: jax.Array) -> jax.Array:
        return problem.norm.penalty(delta)

    def restrict(self, stage: chex.ArrayTree, delta: jax.Array) -> jax.Array:
        """Apply the stage's hard limits."""
        return delta

    def warm(self, stage: chex.ArrayTree, delta: jax.Array) -> jax.Array:
        """Where a round starts, given the incumbent's δ."""
        return delta

    def wins(self, stage: chex.ArrayTree, probe: Probe) -> jax.Array:
        return probe.met

    def next(
        self, problem: Problem, stage: chex.ArrayTree, incumbent: Incumbent, won: jax.Array
    ) -> tuple[chex.ArrayTree, jax.Array]:
        """The next round's stage, and whether nothing is left to try."""
        return stage, jnp.bool_(False)

    def restart_chain(self, problem: Problem, stage: chex.ArrayTree) -> Restart | None:
        return None
