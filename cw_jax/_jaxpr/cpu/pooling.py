"""The gradient of max pooling as comparisons, in place of XLA's serial scatter."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from cw_jax._jaxpr.cpu.storing import stored
from cw_jax._jaxpr.cpu.windows import interleaved, offsets, shifted

LARGEST_WINDOW = 16  # Each position of the window is unrolled.


def max_pool_gradient(
    cotangent: jax.Array, x: jax.Array, store: Callable[..., Any] = stored, **params: Any
) -> jax.Array:
    """`select_and_scatter_add`: send each window's cotangent to its first maximum."""
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    if params["select_prim"] is not lax.ge_p or math.prod(window) > LARGEST_WINDOW:
        return primitives.select_and_scatter_add_p.bind(cotangent, x, **params)
    padded = lax.pad(x, np.array(-np.inf, x.dtype), [(low, high, 0) for low, high in padding])
    candidates = [shifted(padded, offset, window, strides) for offset in offsets(window)]
    largest = functools.reduce(jnp.maximum, candidates)
    winner = jnp.full(largest.shape, len(candidates) - 1, x.dtype)
    for position in reversed(range(len(candidates) - 1)):
        winner = jnp.where(candidates[position] == largest, position, winner)
    if window == strides:
        gradient = _spread_tiles(cotangent, winner, window)
    else:
        gradient = _spread_overlapping(cotangent, store(winner), window, strides)
    edges = [(-low, size + low - got, 0) for (low, _), size, got in zip(padding, x.shape, gradient.shape, strict=True)]
    return lax.pad(gradient, np.zeros((), x.dtype), edges)


def _spread_tiles(cotangent: jax.Array, winner: jax.Array, window: Sequence[int]) -> jax.Array:
    within = tuple(range(1, 2 * len(window), 2))
    positions = jnp.arange(math.prod(window), dtype=winner.dtype).reshape([n for width in window for n in (1, width)])
    tiles = jnp.where(jnp.expand_dims(winner, within) == positions, jnp.expand_dims(cotangent, within), 0)
    return tiles.reshape([count * width for count, width in zip(winner.shape, window, strict=True)])


def _spread_overlapping(
    cotangent: jax.Array, winner: jax.Array, window: Sequence[int], strides: Sequence[int]
) -> jax.Array:
    """Inputs at the same position modulo the strides lie at the same places in their windows."""
    reach = [(width - 1) // stride for width, stride in zip(window, strides, strict=True)]
    zeros = jnp.zeros(np.add(winner.shape, reach), cotangent.dtype)
    phases = dict.fromkeys(offsets(strides), zeros)
    for position, offset in enumerate(offsets(window)):
        shift, phase = np.divmod(offset, strides)
        edges = [(int(at), int(most - at), 0) for at, most in zip(shift, reach, strict=True)]
        phases[tuple(phase)] += lax.pad(jnp.where(winner == position, cotangent, 0), np.zeros((), zeros.dtype), edges)
    return interleaved(list(phases.values()), strides)
