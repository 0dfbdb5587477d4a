"""Gathers and scatters of a few entries, as arithmetic on masks.

Under `vmap`, an index into a lane's own array is a gather, and its derivative a scatter. A TPU runs these lane by
lane, and on a GPU each scatter is a copy and a kernel of its own. A mask is fused with what is around it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

MOST_GROWTH = 64  # Of the work, over the size of the larger array.
PLAIN_TYPES = (jnp.bool_, jnp.integer, jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
Mode = lax.GatherScatterMode


class Axes(NamedTuple):
    """Of a gather's or scatter's arrays, in one wide array: the indexed axis, and then those of the slices."""

    operand: list[int]
    indices: list[int]
    shape: tuple[int, ...]
    component: int  # Of each index.
    clips: bool

    @classmethod
    def of(cls, operand: jax.Array, slices: Sequence[int], numbers: Sequence[Any], clips: bool) -> "Axes | None":
        """None unless each index takes one whole slice across one axis, and there are few indices."""
        window, dropped, indexed, batched, index_batched = numbers
        # A dynamic slice has an index for every axis, which clipping makes 0 on those that it takes whole.
        if not indexed or len(indexed) > 1 and not clips or not math.prod(slices) or not operand.size:
            return None
        indices = [axis + 1 for axis in range(len(slices)) if axis not in window]
        kept = [axis for axis in range(operand.ndim) if axis not in (*dropped, *batched)]
        places = {axis: place + 1 for axis, place in zip(kept, window, strict=True)}
        places |= {axis: indices[place] for axis, place in zip(batched, index_batched, strict=True)}
        narrow = [axis for axis in indexed if axis not in places or slices[places[axis] - 1] != operand.shape[axis]]
        across = (narrow or indexed)[0]
        shape = (operand.shape[across], *slices)
        if across in places and shape[places[across]] != 1:
            return None
        places[across] = 0
        whole = all(axis in places and shape[places[axis]] == size for axis, size in enumerate(operand.shape))
        small = math.prod(shape) <= MOST_GROWTH * max(operand.size, math.prod(slices))
        if whole and small and any(jnp.issubdtype(operand.dtype, kind) for kind in PLAIN_TYPES):
            return cls([places[axis] for axis in range(operand.ndim)], indices, shape, indexed.index(across), clips)
        return None

    def mask(self, indices: jax.Array) -> jax.Array:
        index = indices[..., self.component].astype(int)
        index = jnp.clip(index, 0, self.shape[0] - 1) if self.clips else index
        return lax.broadcast_in_dim(index, self.shape, self.indices) == lax.broadcasted_iota(index.dtype, self.shape, 0)


def gather(operand: jax.Array, indices: jax.Array, **params: Any) -> jax.Array:
    plain = functools.partial(primitives.gather_p.bind, **params)
    shape, clips = jax.eval_shape(plain, operand, indices).shape, params["mode"] != Mode.FILL_OR_DROP
    if (axes := Axes.of(operand, shape, params["dimension_numbers"], clips)) is None:
        return plain(operand, indices)
    wide = lax.broadcast_in_dim(operand.transpose(np.argsort(axes.operand)), axes.shape, sorted(axes.operand))
    picked = wide.sum(0, where=(mask := axes.mask(indices)), dtype=operand.dtype)
    return picked if axes.clips else jnp.where(mask.any(0), picked, jnp.asarray(params["fill_value"], operand.dtype))


def scatter(operand: jax.Array, indices: jax.Array, updates: jax.Array, *, adds: bool, **params: Any) -> jax.Array:
    axes = Axes.of(operand, updates.shape, params["dimension_numbers"], clips=params["mode"] == Mode.CLIP)
    if axes is None or not adds and params["update_jaxpr"] is not None:
        return (primitives.scatter_add_p if adds else primitives.scatter_p).bind(operand, indices, updates, **params)
    mask, wide = axes.mask(indices), jnp.broadcast_to(updates, axes.shape)
    others = [axis for axis in range(mask.ndim) if axis not in axes.operand]
    order = np.argsort(np.argsort(axes.operand))
    if adds:
        return operand + wide.sum(others, where=mask, dtype=operand.dtype).transpose(order)
    # Of several updates to one entry, a scatter may keep any.
    written = wide.max(others, where=mask, initial=_lowest(operand.dtype))
    return jnp.where(mask.any(others).transpose(order), written.transpose(order), operand)


def _lowest(dtype: np.dtype) -> float:
    return -np.inf if jnp.issubdtype(dtype, jnp.floating) else False if dtype.kind == "b" else jnp.iinfo(dtype).min
