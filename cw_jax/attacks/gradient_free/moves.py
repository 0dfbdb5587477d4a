"""The random moves of the search. Each gives a change to the input."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.gradient_free import settings, sizing
from cw_jax.attacks.gradient_free.grid import Grid
from cw_jax.norms import Linf

FINEST = 0.003  # The least share of a change, or of the box, that is worth a query.


class Chance(NamedTuple):
    """Uniform draws from 0 to 1, named for what they mostly decide."""

    noise: jax.Array  # One for each feature.
    move: jax.Array
    variant: jax.Array
    size: jax.Array
    sign: jax.Array
    area: jax.Array
    side: jax.Array
    place: jax.Array
    rounding: jax.Array

    @classmethod
    def of(cls, problem: FlatProblem, query: jax.Array) -> "Chance":
        x, scalars = problem.x, len(cls._fields) - 1
        draws = jax.random.uniform(problem.noise_key(query), (x.size + scalars,), x.dtype)
        return cls(draws[scalars:].reshape(x.shape), *draws[:scalars])


class Moves(NamedTuple):
    """From the change `delta`, at the scale `radius`."""

    problem: FlatProblem
    delta: jax.Array
    radius: jax.Array
    gradient: jax.Array
    chance: Chance

    @property
    def box(self) -> tuple[jax.Array, jax.Array]:
        """The changes that a push may make. In L∞, those inside the radius are free, and no others are worth it."""
        low, high = self.problem.low - self.problem.x, self.problem.high - self.problem.x
        if isinstance(self.problem.norm, Linf):
            return jnp.maximum(low, -self.radius), jnp.minimum(high, self.radius)
        return low, high

    def promise(self) -> jax.Array:
        """The margin that each feature can still gain, by the estimate of the gradient."""
        low, high = self.box
        return self.gradient * (jnp.where(self.gradient > 0, high, low) - self.delta)

    def push(self, block: jax.Array, centre: jax.Array, uphill: jax.Array) -> jax.Array:
        """Move the block up or down: `uphill` where the gradient is known, and else where there is room."""
        norm, chance, (low, high) = self.problem.norm, self.chance, self.box
        if isinstance(norm, Linf):
            size = high - low
        elif norm.counts_pixels:
            size = (high - low) * FINEST ** jnp.maximum(4 * chance.size - 3, 0)
        else:
            size = settings.LEAST_MOVE**chance.size * self.radius / norm.distance(block.astype(low.dtype))
            size = jnp.maximum(size, sizing.spacing(self.problem))
        up, down = jnp.minimum(high - self.delta, size), jnp.minimum(self.delta - low, size)
        # A pixel's channels cost the same however they move, so each goes its own way.
        draw = chance.noise if norm.counts_pixels else chance.sign
        rises = jnp.where(uphill & (self.gradient != 0), self.gradient > 0, draw * (up + down) < up)
        rises = rises if norm.counts_pixels else rises.ravel()[centre]
        return jnp.where(block, self.delta + jnp.where(rises, up, -down), self.delta)

    def pull(self, block: jax.Array) -> jax.Array:
        """Move the block back toward the input, often all the way."""
        kept = 0 if self.problem.norm.counts_pixels else jnp.maximum(1 - 4 * FINEST**self.chance.size, 0)
        return jnp.where(block, kept * self.delta, self.delta)

    def step(self) -> jax.Array:
        """Along the gradient, by up to twice the change so far. The result is still to be resized."""
        problem, delta, gradient = self.problem, self.delta, self.gradient
        movable = jnp.where(gradient > 0, problem.x + delta < problem.high, problem.x + delta > problem.low) * gradient
        share = 2 * settings.LEAST_MOVE**self.chance.area
        return delta + share * problem.norm.step_unit(delta, gradient, movable) * gradient

    def guess(self, grid: Grid) -> jax.Array:
        """To a random pattern, of any coarseness, brightness and contrast."""
        problem, chance, x = self.problem, self.chance, self.problem.x
        pattern = grid.coarse(chance.noise, grid.side(x.size**chance.area / 4, chance.side), chance.place)
        shade = jnp.clip((pattern - chance.sign) / (chance.rounding**2 + FINEST) + 0.5, 0, 1)
        # In a table with wide bounds, only a feature's own value hints at its scale.
        reach = jnp.where((chance.variant < 0.25) & (x != 0), 4 * jnp.abs(x), jnp.inf)
        low, high = jnp.maximum(problem.low - x, -reach), jnp.minimum(problem.high - x, reach)
        return low + shade * (high - low)
