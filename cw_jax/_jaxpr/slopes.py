"""The slope that stands in for each operation that has none.

Integers and booleans carry no gradient in JAX, so each one that depends on the input travels with a *relaxation*: a
float of about the same value that does. Where it becomes a float again, it takes that gradient along.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, primitives

STEP_WIDTH = 0.25  # Of the sigmoid that stands in for a comparison, relative to the spread of what is compared.

ROUNDINGS = (p.round_p, p.floor_p, p.ceil_p)
SATURATING = (p.logistic_p, p.tanh_p)
COMPARISONS = {p.gt_p: 1, p.ge_p: 1, p.lt_p: -1, p.le_p: -1}
# These mean the same for integers as for their relaxations.
LINEAR = (
    *(p.reshape_p, p.squeeze_p, p.slice_p, p.broadcast_in_dim_p, p.transpose_p, p.rev_p, p.concatenate_p, p.pad_p),
    *(p.add_p, p.sub_p, p.neg_p, p.mul_p, p.div_p, p.max_p, p.min_p, p.clamp_p, p.abs_p, p.reduce_sum_p, p.copy_p),
    *primitives.PRODUCTS,
)
BITWISE: dict[Any, Callable[..., jax.Array]] = {
    p.shift_left_p: lambda value, bits: value * jnp.exp2(bits),
    p.shift_right_logical_p: lambda value, bits: value / jnp.exp2(bits),
    p.shift_right_arithmetic_p: lambda value, bits: value / jnp.exp2(bits),
}
LOGIC: dict[Any, Callable[..., jax.Array]] = {
    p.and_p: lambda a, b: a * b,
    p.or_p: lambda a, b: a + b - a * b,
    p.not_p: lambda a: 1 - a,
}


class Varying(NamedTuple):
    """A value that depends on the input."""

    value: Any
    relaxation: Any = None
    is_peak: bool = False  # The maximum that a softmax subtracts, whose gradient is rightly stopped.


def float_rule(equation: JaxprEqn, inputs: list[Any]) -> tuple[str | None, jax.Array | None]:
    """The kind of step that this is, if any, and a float whose gradient its result should have as well."""
    primitive, first = equation.primitive, inputs[0] if inputs else None
    if primitive in ROUNDINGS:
        return "rounding", plain(first)
    if primitive is p.stop_gradient_p:
        return "stop_gradient", plain(first)
    if primitive is p.sign_p:
        return "comparisons", 2 * soft_step(plain(first))
    if not isinstance(first, Varying) or first.relaxation is None:
        return None, None
    if primitive is p.convert_element_type_p:
        return "comparisons" if first.value.dtype == bool else "integer casts", first.relaxation
    # A choice between values that vary themselves, as in a leaky ReLU, has a gradient already.
    if primitive is p.select_n_p and len(inputs) == 3 and not any(isinstance(item, Varying) for item in inputs[1:]):
        return "comparisons", jnp.nan_to_num(jnp.subtract(inputs[2], inputs[1]), posinf=0, neginf=0) * first.relaxation
    return None, None


def relaxation_of(equation: JaxprEqn, inputs: list[Any]) -> jax.Array | None:
    """Of an equation's integer or boolean result."""
    primitive, kind = equation.primitive, equation.outvars[0].aval.dtype
    if not any(isinstance(item, Varying) and (is_float(item.value) or item.relaxation is not None) for item in inputs):
        return None
    if not all(jnp.issubdtype(atom.aval.dtype, jnp.number) or atom.aval.dtype == bool for atom in equation.invars):
        return None
    floats = list(map(_relaxed, inputs))
    if primitive in COMPARISONS:
        return soft_step(COMPARISONS[primitive] * (floats[0] - floats[1]))
    if primitive is p.convert_element_type_p:
        return floats[0]
    if primitive is p.select_n_p:
        return lax.select_n(plain(inputs[0]), *floats[1:])
    if jnp.issubdtype(kind, jnp.bool_) and primitive in LOGIC:
        return LOGIC[primitive](*floats)
    if primitive is p.and_p:
        return floats[0] + floats[1]  # A mask that clears the low bits is a rounding.
    if primitive in BITWISE:
        return BITWISE[primitive](*floats)
    if primitive in LINEAR:
        as_floats = {name: None for name in ("preferred_element_type", "out_dtype") if name in equation.params}
        return jaxprs.bind(equation.replace(params=equation.params | as_floats), floats)[0]
    return None


def _relaxed(item: Any) -> jax.Array:
    """The value as a float32, with the gradient of its relaxation."""
    value = jnp.asarray(plain(item)).astype(jnp.float32)
    return (
        value if not isinstance(item, Varying) or item.relaxation is None else with_slope(value, item.relaxation, 1.0)
    )


def soft_step(difference: jax.Array) -> jax.Array:
    difference = jnp.where(jnp.isfinite(difference), difference, 0)
    spread = lax.stop_gradient(jnp.sqrt(jnp.mean(difference**2)))
    return jax.nn.sigmoid(difference / jnp.where(spread > 0, STEP_WIDTH * spread, 1))


@jax.custom_jvp
def with_slope(value: jax.Array, extra: jax.Array, weight: jax.Array) -> jax.Array:
    """`value` exactly, with `weight` times the gradient of `extra` added to its own."""
    return value


@with_slope.defjvp
def _with_slope_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    value, _, weight = primals
    return value, tangents[0] + (weight * tangents[1]).astype(value.dtype)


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


def plain(item: Any) -> Any:
    return item.value if isinstance(item, Varying) else item


def is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))
