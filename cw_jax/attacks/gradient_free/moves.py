"""The random moves of the search. Each gives a change to the input."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.attacks.gradient_free import settings, sizing
from cw_jax.attacks.gradient_free.grid import Grid
from cw_jax.norms import Linf

if TYPE_CHECKING:
    from cw_jax.attacks.minimal.flat import FlatProblem


class Chance(NamedTuple):
    """Uniform draws from 0 to 1, named for what they decide."""

    noise: jax.Array  # One for each feature.
    move: jax.Array
    size: jax.Array
    sign: jax.Array
    area: jax.Array
    side: jax.Array
    place: jax.Array
    rounding: jax.Array

    @classmethod
    def of(cls, problem: "FlatProblem", query: jax.Array) -> "Chance":
        x, scalars = problem.x, len(cls._fields) - 1
        draws = jax.random.uniform(problem.noise_key(query), (x.size + scalars,), x.dtype)
        return cls(draws[scalars:].reshape(x.shape), *draws[:scalars])


class Moves(NamedTuple):
    """From the change `delta`, at the scale `radius`."""

    problem: "FlatProblem"
    delta: jax.Array
    radius: jax.Array
    gradient: jax.Array
    chance: Chance

    @property
    def box(self) -> tuple[jax.Array, jax.Array]:
        """The changes that a move may make. In L∞, those inside the radius are free and no others are worth it."""
        low, high = self.problem.low - self.problem.x, self.problem.high - self.problem.x
        if isinstance(self.problem.norm, Linf):
            return jnp.maximum(low, -self.radius), jnp.minimum(high, self.radius)
        return low, high

    def promise(self) -> jax.Array:
        """The margin that each feature can still gain, by the estimate of the gradient."""
        low, high = self.box
        return self.gradient * (jnp.where(self.gradient > 0, high, low) - self.delta)

    def push(self, block: jax.Array, centre: jax.Array, uphill: jax.Array) -> jax.Array:
        """Move the block up or down: `uphill` if the gradient there is known, and else where there is room."""
        norm, chance, (low, high) = self.problem.norm, self.chance, self.box
        if isinstance(norm, Linf):
            size = high - low
        elif norm.counts_pixels:
            size = (high - low) * jnp.minimum(4 * chance.size, 1)
        else:
            share = settings.MOST_PUSH * settings.LEAST_MOVE**chance.size
            size = share * self.radius / norm.distance(block.astype(low.dtype))
            size = jnp.maximum(size, sizing.spacing(self.problem))
        up, down = jnp.minimum(high - self.delta, size), jnp.minimum(self.delta - low, size)
        # A pixel's channels cost the same however they move, so each goes its own way.
        draw = chance.noise if norm.counts_pixels else chance.sign
        rises = jnp.where(uphill & (self.gradient != 0), self.gradient > 0, draw * (up + down) < up)
        rises = rises if norm.counts_pixels else rises.ravel()[centre]
        return self.delta + block * jnp.where(rises, up, -down)

    def pull(self, block: jax.Array) -> jax.Array:
        """Move the block back toward the input, often all the way."""
        kept = 0 if self.problem.norm.counts_pixels else jnp.maximum(1 - 4 * settings.FINEST**self.chance.size, 0)
        return jnp.where(block, kept * self.delta, self.delta)

    def step(self) -> jax.Array:
        """A step along the gradient, or sometimes none. It is still to be resized."""
        problem, delta, gradient = self.problem, self.delta, self.gradient
        movable = jnp.where(gradient > 0, problem.x + delta < problem.high, problem.x + delta > problem.low) * gradient
        share = settings.LEAST_MOVE**self.chance.area * (self.chance.side > settings.PURE)
        return delta + share * problem.norm.step_unit(delta, gradient, movable) * gradient

    def step_radius(self, fooled: jax.Array) -> jax.Array:
        """A little nearer the boundary."""
        radius = self.radius * jnp.exp(
            jnp.where(fooled, -1, 1) * settings.RESIZE * (2 * settings.FINEST) ** self.chance.size
        )
        if self.problem.norm.counts_pixels:
            return jnp.ceil(radius) - (fooled & (self.chance.sign < 0.5))
        return radius

    def guess(self, grid: Grid) -> jax.Array:
        """To a random pattern, of any coarseness, brightness and contrast, or part of the way there."""
        problem, chance = self.problem, self.chance
        pattern = grid.coarse(chance.noise, grid.side(problem.x.size**chance.area / 4, chance.side), chance.place)
        shade = jnp.clip((pattern - chance.sign) / (chance.rounding**2 + settings.FINEST) + 0.5, 0, 1)
        return (problem.low - problem.x + shade * (problem.high - problem.low)) * jnp.minimum(2 * chance.size, 1)
