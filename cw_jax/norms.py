"""The four distances, for one input."""

import functools

import jax
import jax.numpy as jnp

NAMES = {"l2": "L2", "linf": "L∞", "l1": "L1", "l0": "L0"}
FEW_CHANNELS = 4  # Adding this many slices is far faster than a reduction over so short an axis.


def distance(norm: str, delta: jax.Array, channel_axis: int | None = None) -> jax.Array:
    """The size of a change. In L0, values along `channel_axis` count once."""
    match norm:
        case "l2":
            return jnp.sqrt(jnp.sum(delta**2))
        case "linf":
            return jnp.max(jnp.abs(delta))
        case "l1":
            return jnp.sum(jnp.abs(delta))
        case _:
            return jnp.sum(per_pixel(jnp.abs(delta), channel_axis) > 0, dtype=delta.dtype)


def per_pixel(values: jax.Array, channel_axis: int | None) -> jax.Array:
    """Sum over the channels, keeping the axis so that the result broadcasts against the input."""
    if channel_axis is None:
        return values
    if (channels := values.shape[channel_axis]) > FEW_CHANNELS:
        return values.sum(channel_axis, keepdims=True)
    return functools.reduce(jnp.add, jnp.split(values, channels, channel_axis))


def ratio(numerator: jax.Array, denominator: jax.Array, otherwise: jax.Array | float = 0.0) -> jax.Array:
    """The quotient where the denominator is positive."""
    return jnp.where(denominator > 0, numerator / denominator, otherwise)
