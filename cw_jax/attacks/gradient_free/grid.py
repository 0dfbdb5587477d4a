"""Where the features of a flat input lie, so that neighbours can change together."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cw_jax.attacks.flat import FlatProblem

MOST_CHANNELS = 4  # A longer axis is one of space or time.
LEAST_SIDE = 8  # A row of at least this number squared may be a flattened image.


class Grid(NamedTuple):
    places: list[jax.Array]  # Of each feature, along each axis of space or time.
    channel: jax.Array

    @classmethod
    def of(cls, problem: FlatProblem) -> "Grid":
        shape = given = problem.setting.threat.example.shape
        if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0] and side >= LEAST_SIDE:
            shape = (side, side)
        places, channel = [], np.zeros(shape, np.int32)
        for size, index in zip(shape, np.indices(shape, np.int32), strict=True):
            if size > MOST_CHANNELS or size == max(shape):
                places.append(index)
            else:
                channel = channel * size + index
        return cls(*jax.tree.map(lambda index: problem.flatten(jnp.asarray(index.reshape(given))), (places, channel)))

    def side(self, area: jax.Array, chance: jax.Array) -> jax.Array:
        """Of a block that has about this many features, rounded at random."""
        return jnp.maximum(area ** (1 / max(len(self.places), 1)) + chance, 1).astype(jnp.int32)

    def block(self, centre: jax.Array, side: jax.Array, chance: jax.Array, all_channels: jax.Array) -> jax.Array:
        """A mask of the square around the feature with the flat index `centre`."""
        inside = all_channels | (self.channel == self.channel.ravel()[centre])
        for axis, place in enumerate(self.places):
            # An even side has no middle, so one bit of `chance` picks the nearer end.
            bit = (chance * 2 ** (axis + 1)).astype(jnp.int32) % 2
            offset = place - place.ravel()[centre] + (side - bit) // 2
            inside &= (offset >= 0) & (offset < side)
        return inside

    def coarse(self, noise: jax.Array, side: jax.Array, chance: jax.Array) -> jax.Array:
        """The noise, made constant over squares, whose grid is shifted by `chance`."""
        cell = self.channel
        for axis, place in enumerate(self.places):
            cell = cell * (int(noise.size**0.5) + 1) + (place / side + chance * 16**axis % 1).astype(jnp.int32)
        return noise.ravel()[cell % noise.size]
