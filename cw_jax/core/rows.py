"""The progress of each input, and working through the inputs a block at a time."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from cw_jax._jaxpr import cpu
from cw_jax.core.clean import Clean
from cw_jax.core.problem import Probe


class Fault(enum.IntEnum):
    """Why a row is `Status.INVALID`."""

    NONE = 0
    INPUT = 1
    SCALE = 2
    UNREPEATABLE = 3


class Row(NamedTuple):
    """The progress of one input, or with a leading axis of many."""

    clean: Clean
    state: chex.ArrayTree
    best: Probe
    passes: jax.Array
    running: jax.Array
    fault: jax.Array
    finite: jax.Array
    history: jax.Array | None = None  # The best distance at each of `history.MARKS`.


def in_blocks[Tree](
    function: Callable[..., Tree], args: tuple[chex.ArrayTree, ...], size: int, count: jax.Array
) -> Tree:
    """Apply `function` to `size` rows at a time, which bounds memory. Blocks of padding give zeros."""
    apply = jax.jit(lambda block: cpu.tuned(lambda: function(*block), hot=False))
    blocks = jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // size, size, *leaf.shape[1:]), args)
    total = len(jax.tree.leaves(blocks)[0])
    if total == 1:
        return apply(args)

    def apply_if_real(item: tuple[jax.Array, chex.ArrayTree]) -> Tree:
        index, block = item
        shapes = apply.eval_shape(block)
        return jax.lax.cond(index * size < count, apply, lambda _: jax.tree.map(jnp.zeros_like, shapes), block)

    return jax.tree.map(
        lambda leaf: jax.lax.collapse(leaf, 0, 2), jax.lax.map(apply_if_real, (jnp.arange(total), blocks))
    )
