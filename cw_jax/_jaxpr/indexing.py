"""Slopes through an integer that is used as an index: a level on a scale, or the choice that an argmax made."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, primitives
from cw_jax._jaxpr.slopes import in_step_widths, relaxed, sloped
from cw_jax._jaxpr.varying import Varying, plain

# A table is often flat from one entry to the next, so its slope is the mean of its secants over these shares of it.
REACHES = (1 / 16, 1 / 4, 1)
ONE_HOT_WIDTHS = 6  # The range of the levels, in widths of the bump that stands in for a one-hot code.
# What JAX does to an index on its way to a look-up, apart from moving it about.
KEEP_INDEX = (p.convert_element_type_p, p.max_p, p.min_p, p.clamp_p, p.select_n_p)


def soft_choice(equation: JaxprEqn, scores: Varying) -> jax.Array:
    (axis,), values = equation.params["axes"], relaxed(scores) * (1 if equation.primitive is p.argmax_p else -1)
    values = jnp.moveaxis(values, axis, 0)
    weights = in_step_widths(values - jax.lax.stop_gradient(values.max(0)), axis=0)
    return jax.nn.softmax(jnp.where(values > -jnp.inf, weights, -jnp.inf), 0)


def choice_of(equation: JaxprEqn, operands: list[Any]) -> jax.Array | None:
    """The soft weights of an equation's result, if that is the choice of an argmax."""
    primitive = equation.primitive
    if primitive in (p.argmax_p, p.argmin_p):
        return soft_choice(equation, operands[0])
    choices = [item.choice if isinstance(item, Varying) else None for item in operands]
    if (first := next((choice for choice in choices if choice is not None), None)) is None:
        return None
    if primitive in KEEP_INDEX:
        return first if first.shape[1:] == equation.outvars[0].aval.shape else None
    if primitive in primitives.MOVES and all(each is not None and len(each) == len(first) for each in choices):
        return jax.vmap(lambda *weights: with_floats(equation, *weights))(*choices)
    return None


def matching(choice: jax.Array, wanted: Any) -> jax.Array:
    """The weight with which the choice equals `wanted`."""
    return jax.vmap(lambda index, weight: weight * (index == wanted))(jnp.arange(len(choice)), choice).sum(0)


def soft_one_hot(level: jax.Array, levels: jax.Array) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(levels.shape) if size > (level.shape or levels.shape)[axis])
    count = math.prod(levels.shape[axis] for axis in axes)
    width = jnp.ptp(levels) / min(count - 1, ONE_HOT_WIDTHS) if axes else 1
    nearness = -(((level - levels) / jnp.where(width > 0, width, 1)) ** 2) / 2
    return jax.nn.softmax(nearness, axes) if axes else jnp.exp(nearness)


def mixed(equation: JaxprEqn, table: Any, index: Varying, *updates: Any) -> jax.Array:
    """A gather or scatter at every index that the argmax could have chosen, weighted by its choice."""

    def one(option: jax.Array, weights: jax.Array) -> jax.Array:
        at = jnp.full(index.value.shape, option, index.value.dtype)
        if not updates:
            return _aligned(equation, weights[..., 0]) * with_floats(equation, relaxed(table), at)
        numbers = equation.params["dimension_numbers"]
        amounts = jnp.expand_dims(weights[..., 0], numbers.update_window_dims) * relaxed(updates[0])
        return jax.lax.scatter_add(jnp.zeros_like(relaxed(table)), at, amounts, numbers)

    return jax.vmap(one)(jnp.arange(len(index.choice)), index.choice).sum(0)


def interpolated(equation: JaxprEqn, table: Any, index: Varying) -> jax.Array:
    """A gather that has the table's slope along each axis that is indexed."""
    values, at, sizes = relaxed(table), plain(index).astype(jnp.int32), equation.params["slice_sizes"]
    result = with_floats(equation, values, at)
    for part, axis in enumerate(equation.params["dimension_numbers"].start_index_map):
        last = values.shape[axis] - sizes[axis]
        for reach in REACHES:
            ends = [jnp.clip(at[..., part] + side * math.ceil(reach * last), 0, last) for side in (1, -1)]
            top, bottom = (with_floats(equation, values, at.at[..., part].set(end)) for end in ends)
            slope = (top - bottom) / _aligned(equation, ends[0] - ends[1]) / len(REACHES)
            result += sloped(slope, _aligned(equation, index.relaxation[..., part]))
    return result


def with_floats(equation: JaxprEqn, *operands: Any) -> jax.Array:
    """Run an equation that was written for another type."""
    typed = ("preferred_element_type", "out_dtype", "fill_value")
    params = equation.params | {name: None for name in typed if name in equation.params}
    if equation.primitive is p.gather_p:
        params |= {"mode": jax.lax.GatherScatterMode.CLIP, "unique_indices": False, "indices_are_sorted": False}
    return jaxprs.bind(equation.replace(params=params), operands)[0]


def _aligned(equation: JaxprEqn, for_each_index: jax.Array) -> jax.Array:
    return jnp.expand_dims(for_each_index, equation.params["dimension_numbers"].offset_dims)
