"""Padding, and sliding windows as lists of shifted slices."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def pad_space(x: jax.Array, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """Pad with zeros (or crop, where negative) all axes between the first and the last."""
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)])


def offsets(window: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, window)))


def shifted(x: jax.Array, offset: Sequence[int], window: Sequence[int], strides: Sequence[int]) -> jax.Array:
    """The element at `offset` of every window that fits in `x`. All arguments cover all axes."""
    limits = [size - width + 1 + start for size, width, start in zip(x.shape, window, offset, strict=True)]
    return lax.slice(x, offset, limits, strides)


def taps(x: jax.Array, kernel: Sequence[int], strides: Sequence[int]) -> list[jax.Array]:
    """For a channels-last batch, what each position of a spatial kernel sees, in row-major order."""
    window = (1, *kernel, 1)
    return [shifted(x, offset, window, (1, *strides, 1)) for offset in offsets(window)]


def interleaved(phases: Sequence[jax.Array], gaps: Sequence[int]) -> jax.Array:
    """One array from those of its elements at each position modulo `gaps`, in row-major order."""
    for axis, gap in reversed(list(enumerate(gaps))):
        if gap > 1:
            groups = [phases[first : first + gap] for first in range(0, len(phases), gap)]
            phases = [lax.collapse(jnp.stack(group, axis + 1), axis, axis + 2) for group in groups]
    return phases[0]
