"""A line search along a shrinking path, on the linearised model. It costs no pass through the model."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.norms import Norm, Path

# These need only be large enough. A step is shrunk by at most exp(-depth).
FULL_STEP = 100  # In box widths.
FULL_DEPTH, DEPTH = 24, 4


class Excess(NamedTuple):
    """By how much a change exceeds the margin that it needs, and the least and the most size that it may have."""

    margin: jax.Array
    least: jax.Array
    most: jax.Array

    @property
    def enough(self) -> jax.Array:
        return (self.margin >= 0) & (self.least >= 0) | (self.most >= 0)


def largest_share(
    holds: Callable[[jax.Array], jax.Array], halvings: int, dtype: jnp.dtype, at_once: int = 1
) -> jax.Array:
    """By bisection from 0 to 1, or by grids that each do `at_once` halvings. It is 0 if none is found."""

    def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, width = bracket[0], bracket[1] / 2
        return jnp.where(holds(start + width), start + width, start), width

    start = jnp.zeros((), dtype)
    if at_once == 1:
        return jax.lax.fori_loop(0, halvings, halve, (start, jnp.ones((), dtype)))[0]
    for done in range(0, halvings, at_once):
        count = min(at_once, halvings - done)
        width, places = 2.0 ** -(done + count), jnp.arange(2**count, dtype=dtype)
        failing = (places > 0) & ~jax.vmap(holds)(start + width * places)
        start += width * (jnp.min(places, where=failing, initial=len(places)) - 1)
    return start


def first_sufficient(
    path: Path, excess: Callable[[jax.Array], Excess], norm: Norm, dtype: jnp.dtype, at_once: int = 1
) -> jax.Array:
    """The first point of the path that is large enough."""
    start = largest_share(lambda share: ~excess(path(share)).enough, norm.halvings, dtype, at_once)
    width = 2.0**-norm.halvings
    small, large = path(start), path(start + width)
    margin, least, most = map(_share_beyond_zero, excess(small), excess(large))
    return large + (small - large) * jnp.maximum(jnp.minimum(margin, least), most)


def _share_beyond_zero(first: jax.Array, last: jax.Array) -> jax.Array:
    return jnp.where(first >= 0, 1, jnp.where(last > 0, last / (last - first), 0))
