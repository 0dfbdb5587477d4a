"""A walk along the boundary, for a model that gives only labels.

Each query is the centre plus coarse noise, resized to the radius. The centre turns toward noise that fools the model
and away from noise that does not. The radius adapts so that half of the queries succeed, where a label tells the most.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.gradient_free import settings, sizing
from cw_jax.attacks.gradient_free.grid import Grid
from cw_jax.attacks.gradient_free.moves import Chance
from cw_jax.core.arithmetic import ratio

LARGEST_STRIDE = 0.1  # Of the radius, in one query.
LAST_NOISE = 0.4  # Of the first.
LEAK = 0.01  # Each query draws the centre this far toward itself, so that a feature can come back from its bound.


class Trial(NamedTuple):
    point: jax.Array
    turn: jax.Array  # What a success adds to the centre.
    stride: jax.Array  # The share that it takes from the radius.


class Walk(NamedTuple):
    centre: jax.Array  # A change that may reach beyond the box, where the labels keep pushing a feature to its bound.
    radius: jax.Array
    streak: jax.Array  # Successes in a row, or minus the failures.

    @classmethod
    def at(cls, problem: FlatProblem, delta: jax.Array) -> "Walk":
        return cls(delta, problem.norm.distance(delta), jnp.zeros((), delta.dtype))

    def ask(self, problem: FlatProblem, count: jax.Array, progress: jax.Array) -> Trial:
        grid, chance, free = Grid.of(problem), Chance.of(problem, count), problem.high > problem.low
        features, annealing = free.sum(dtype=progress.dtype), LAST_NOISE**progress
        cells = jnp.minimum(settings.CELLS_PER_QUERY * count.astype(progress.dtype) + 1, features)
        noise = free * (2 * grid.coarse(chance.noise, grid.side(features / cells, chance.side), chance.place) - 1)
        noise *= annealing * ratio(norms.l2.distance(self.centre), norms.l2.distance(noise))
        delta = sizing.resized(problem, self.centre + settings.WALK_NOISE * noise, self.radius, chance.noise)
        # One label is one bit about a direction among `cells`.
        rate = jnp.minimum(1.3 / jnp.sqrt(cells), settings.WALK_RATE)
        stride = settings.WALK_NOISE * annealing / jnp.sqrt(cells) / 4
        return Trial(sizing.as_point(problem, delta, jnp.flip(chance.noise)), rate * noise, stride)

    def tell(self, problem: FlatProblem, trial: Trial, fooled: jax.Array) -> "Walk":
        sign = jnp.where(fooled, 1, -1).astype(self.streak.dtype)
        streak = jnp.where(self.streak * sign > 0, self.streak, 0) + sign
        stride = jnp.minimum(trial.stride * 2 ** (jnp.abs(streak) / 2 - 1), LARGEST_STRIDE)
        radius = jnp.minimum(self.radius * jnp.exp(-sign * stride), problem.norm.distance(problem.high - problem.low))
        centre = self.centre + sign * trial.turn + LEAK * (trial.point - problem.x - self.centre)
        return Walk(centre, radius, streak)
