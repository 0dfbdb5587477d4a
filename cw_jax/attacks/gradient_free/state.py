"""What the search knows of one input."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Change(NamedTuple):
    delta: jax.Array
    shortfall: jax.Array
    distance: jax.Array


class Query(NamedTuple):
    point: jax.Array
    resizes: jax.Array  # It is the current change, only brought to another size.


class State(NamedTuple):
    query: Query  # The next one.
    current: Change
    best: Change  # The closest success. Its distance is infinite until there is one.
    gradient: jax.Array  # An estimate, of the margin's.
    age: jax.Array  # How long each feature has waited to be measured.
    penalty: jax.Array  # The paper's c, for distances and margins of about 1.
    stride: jax.Array  # The share by which to beat the best distance.
    stalled: jax.Array  # Queries since a closer success or a restart. It is negative while a restart scatters.
    spent: jax.Array  # Queries so far, of `passes`.
    passes: jax.Array

    @property
    def found(self) -> jax.Array:
        return self.best.distance < jnp.inf
