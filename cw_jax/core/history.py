"""Each input's best distance against the passes spent."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

# Eight for each doubling. The last stands for the end of the search.
MARKS = np.append(np.unique(np.round(2 ** np.arange(0, 17.01, 1 / 8))), 2**31 - 1).astype(np.int32)


class History(NamedTuple):
    """A row for each input, and a column for each of about 120 moments, which lie evenly on a log scale.

    Attributes:
        passes: Spent by then. It stops growing where the input's search ended.
        distance: The least by then, which is infinite before the first success. The last is the result's.
    """

    passes: chex.Array
    distance: chex.Array


def noted(distances: jax.Array, passes: jax.Array, best: jax.Array) -> jax.Array:
    """The distances at the marks, once the best is `best` after `passes`."""
    return jnp.where(passes <= MARKS, best, distances)


def ended(distances: jax.Array, passes: jax.Array, distance: jax.Array) -> History:
    """Before its repair, a point may have been closer than any valid one."""
    return History(jnp.minimum(MARKS, passes), jnp.maximum(noted(distances, passes, distance), distance))
