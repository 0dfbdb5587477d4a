"""The three ways of keeping an input in its box, from section V-B of the paper.

Variables are measured in box widths, so one learning rate suits inputs in [0, 1] and in [0, 255].
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

__all__ = ["Constraint", "clipped", "projected", "tanh", "tanh_within"]

Map = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _unchanged(variable: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return variable


class Constraint(NamedTuple):
    """Three functions of `(value, low, high)` for one input.

    The distance is taken on `to_input(variable)`, and the model sees that clipped to the box.

    Attributes:
        to_variable: From an input to the variable that the optimizer moves.
        to_input: From the variable back to an input.
        project: Applied to the variable after each step of the optimizer. By default it changes nothing.

    Example:
        >>> sine = cw.constraints.Constraint(
        ...     to_variable=lambda x, low, high: jnp.arcsin(2 * (x - low) / (high - low) - 1),
        ...     to_input=lambda w, low, high: low + (high - low) * (jnp.sin(w) + 1) / 2,
        ... )
        >>> float(sine.to_input(0.0, 0.0, 255.0))
        127.5
    """

    to_variable: Map
    to_input: Map
    project: Map = _unchanged


def _width(low: jax.Array, high: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(high - low), high - low, 1)


def _to_widths(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return x / _width(low, high)


def _from_widths(variable: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return variable * _width(low, high)


def _clip_to_box(variable: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return jnp.clip(variable, _to_widths(low, low, high), _to_widths(high, low, high))


clipped = Constraint(_to_widths, _from_widths)
"""The variable roams freely and only the model's input is clipped."""

projected = Constraint(_to_widths, _from_widths, _clip_to_box)
"""The variable is clipped to the box after each step."""


def tanh_within(limit: float) -> Constraint:
    """The change of variables x = tanh(w) / limit on a box of [−1, 1]. Unbounded features are projected instead.

    With `limit` close to 1, a value on a bound starts where tanh is flat and needs hundreds of steps to move.

    Args:
        limit: The value of tanh at the upper bound, between 0 and 1. The authors' code uses 0.999999.

    Returns:
        The constraint.

    Example:
        >>> constraint = cw.constraints.tanh_within(0.5)
        >>> round(float(jnp.tanh(constraint.to_variable(255.0, 0.0, 255.0))), 3)
        0.5
    """
    if not 0 < limit < 1:
        raise ValueError(f"limit must lie between 0 and 1; got {limit}.")

    def if_bounded(squashed: Map, otherwise: Map) -> Map:
        def apply(value: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
            bounded = jnp.isfinite(high - low)
            centre, radius = jnp.where(bounded, (low + high) / 2, 0), _width(low, high) / 2
            return jnp.where(
                bounded, squashed(jnp.where(bounded, value, 0), centre, radius), otherwise(value, low, high)
            )

        return apply

    return Constraint(
        if_bounded(lambda x, centre, radius: jnp.arctanh(limit * jnp.clip((x - centre) / radius, -1, 1)), _unchanged),
        if_bounded(lambda w, centre, radius: centre + radius * jnp.tanh(w) / limit, _unchanged),
        if_bounded(lambda w, *_: jnp.clip(w, -jnp.arctanh(limit), jnp.arctanh(limit)), projected.project),
    )


tanh = tanh_within(0.99)
"""The paper's change of variables, with enough slope left at the bounds for values there to move."""
