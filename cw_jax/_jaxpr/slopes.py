"""Functions that keep a value and change its slope."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cw_jax._jaxpr.varying import is_relaxed, plain

STEP_WIDTH = 0.25  # Of the sigmoid that stands in for a comparison, relative to the spread of what is compared.


def relaxed(item: Any) -> jax.Array:
    """The value as a float32, with the gradient of its relaxation."""
    value = jnp.asarray(plain(item)).astype(jnp.float32)
    return with_slope(value, item.relaxation, 1.0) if is_relaxed(item) else value


def soft_step(difference: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(in_step_widths(difference))


def in_step_widths(difference: jax.Array, axis: int | None = None) -> jax.Array:
    difference = jnp.where(jnp.isfinite(difference), difference, 0)
    spread = lax.stop_gradient(jnp.sqrt(jnp.mean(difference**2, axis, keepdims=True)))
    return difference / jnp.where(spread > 0, STEP_WIDTH * spread, 1)


def sloped(slope: jax.Array, x: jax.Array) -> jax.Array:
    """A value with this slope in `x`, where the slope is finite."""
    return lax.stop_gradient(jnp.where(jnp.isfinite(slope), slope, 0)) * x


@jax.custom_jvp
def with_slope(value: jax.Array, substitute: jax.Array, weight: jax.Array) -> jax.Array:
    """`value` exactly. As `weight` goes from 0 to 1, its gradient turns into that of `substitute`."""
    return value


@with_slope.defjvp
def _with_slope_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    value, _, weight = primals
    return value, ((1 - weight) * tangents[0] + weight * tangents[1]).astype(value.dtype)


@jax.custom_jvp
def smoothed_max(z: jax.Array, floor: jax.Array, smoothing: jax.Array) -> jax.Array:
    """A ReLU whose slope rises gradually, so that the gradient also sees the units that are only just off."""
    return jnp.maximum(z, floor)


@smoothed_max.defjvp
def _smoothed_max_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    z, floor, smoothing = primals
    excess = (z - floor).astype(jnp.promote_types(z.dtype, jnp.float32))
    width = smoothing * _typical_activation(excess)
    slope = jnp.where((width > 0) & (width < jnp.inf), jnp.clip(0.5 + excess * (1 / width), 0, 1), excess > 0)
    return jnp.maximum(z, floor), slope.astype(z.dtype) * tangents[0]


def _typical_activation(excess: jax.Array) -> jax.Array:
    """The size of a layer's active units, each weighted by its activity; or of all its units, if none is active."""
    # A sample of the positions is as good, and a sum over all of them would slow the pass by a sixth.
    sample = excess[tuple(slice(1, None, 3) if size > 6 else slice(None) for size in excess.shape[:-1])]
    activity = jnp.maximum(sample, 1e-20)
    return jnp.sum(activity * jnp.abs(sample)) / jnp.sum(activity)
