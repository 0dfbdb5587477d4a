"""Making XLA keep a value that it would otherwise recompute inside every later operation."""

import jax
import jax.numpy as jnp
import numpy as np

IMAGE_RANK = 4  # Feature maps have one axis more, for the lanes.


def stored(value: jax.Array) -> jax.Array:
    # It takes a branch. XLA drops a bare barrier too early, and crashes on `jax.checkpoint` if made to keep them.
    return jax.lax.cond(jax.lax.optimization_barrier(np.True_), lambda value: value, jnp.zeros_like, value)


def joined_gradients(first: jax.Array, second: jax.Array) -> jax.Array:
    """`add_any`. Left alone, XLA recomputes a residual stream from its start at every block."""
    return stored(first + second) if first.ndim > IMAGE_RANK else first + second
