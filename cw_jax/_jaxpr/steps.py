"""The operations that hide a gradient, and the slope that stands in for each.

A rule takes an equation, its result and its operands. It gives a float whose gradient the result should have, or None.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import indexing, jaxprs, primitives
from cw_jax._jaxpr.slopes import in_step_widths, relaxed, sloped, soft_step
from cw_jax._jaxpr.varying import Varying, is_float, is_relaxed, is_scalar, is_varying_float, plain

STEEP = 4  # A function is a step if its operand is scaled by this many times the width of its sloping part.
LONGEST_FILTER = 64  # A longer sort is no median filter, and its substitute would take too much memory.
SORT_WIDTH = 0.1  # In step widths: how near two sorted values must be to share a slope.
NEAR_ZERO = 1e-4
COMPARISONS = {p.gt_p: 1, p.ge_p: 1, p.lt_p: -1, p.le_p: -1}
# The width of the sloping part, and the height of the step.
SIGMOIDS = {p.logistic_p: (4, 1), p.tanh_p: (2, 2), p.erf_p: (2, 2)}
CLIPS = {"hard_tanh": (-1, 1), "relu6": (0, 6)}
# These mean the same for integers as for their relaxations.
LINEAR = (
    *(primitive for primitive in primitives.MOVES if primitive not in (p.gather_p, p.dynamic_slice_p, p.select_n_p)),
    *(p.add_p, p.sub_p, p.neg_p, p.mul_p, p.div_p, p.max_p, p.min_p, p.clamp_p, p.abs_p, p.reduce_sum_p, p.cumsum_p),
    *(
        p.reduce_max_p,
        p.reduce_min_p,
        p.reduce_window_max_p,
        p.reduce_window_sum_p,
        p.integer_pow_p,
        *primitives.PRODUCTS,
    ),
)
BITWISE: dict[Any, Callable[..., jax.Array]] = {
    p.shift_left_p: lambda value, bits: value * jnp.exp2(bits),
    p.shift_right_logical_p: lambda value, bits: value / jnp.exp2(bits),
    p.shift_right_arithmetic_p: lambda value, bits: value / jnp.exp2(bits),
    p.and_p: jnp.add,  # A mask of the low bits is a rounding.
    p.or_p: jnp.add,
}
LOGIC: dict[Any, Callable[..., jax.Array]] = {
    p.and_p: lambda a, b: a * b,
    p.or_p: lambda a, b: a + b - a * b,
    p.not_p: lambda a: 1 - a,
}


class Substitute(NamedTuple):
    kind: str | None  # None if it only passes on the slope of an earlier step.
    value: jax.Array
    applies: Any = True  # It may depend on the model's scalars, and so be traced.


Rule = Callable[..., Substitute | None]


def _cast(equation: JaxprEqn, result: jax.Array, a: Varying) -> Substitute | None:
    if is_float(a.value) and not is_float(result) and result.dtype != bool:
        return Substitute("rounding" if jnp.issubdtype(result.dtype, jnp.floating) else "integer casts", a.value)
    return Substitute(None, a.relaxation) if is_relaxed(a) else None


def _reduced_precision(equation: JaxprEqn, result: jax.Array, a: Varying) -> Substitute | None:
    narrow = equation.params["exponent_bits"] + equation.params["mantissa_bits"] < 15
    return Substitute("rounding", a.value) if narrow else None


def _comparison(equation: JaxprEqn, result: jax.Array, a: Any, b: Any) -> Substitute:
    return Substitute("comparisons", soft_step(COMPARISONS[equation.primitive] * (relaxed(a) - relaxed(b))))


def _equality(equation: JaxprEqn, result: jax.Array, *sides: Any) -> Substitute | None:
    a, b = sorted(sides, key=lambda side: not isinstance(side, Varying) or side.is_peak)
    if isinstance(b, Varying):
        return Substitute("argmax", soft_step(relaxed(a) - relaxed(b))) if b.is_peak else None
    if a.choice is not None:
        return Substitute(None, indexing.matching(a.choice, b))
    is_level = is_relaxed(a) or "rounding" in a.history.steps
    return Substitute("look-ups", indexing.soft_one_hot(relaxed(a), relaxed(b))) if is_level else None


def _where(equation: JaxprEqn, result: jax.Array, test: Any, *cases: Any) -> Substitute | None:
    """Where the cases meet at the threshold, as in a leaky ReLU or a maximum, there is no step."""
    chosen, jumps = lax.select_n(plain(test), *map(relaxed, cases)), is_relaxed(test) and len(cases) == 2
    if jumps and test.sides:
        others = [side for side in test.sides if not any(side is case for case in cases)]
        if len(others) == 1 and is_scalar(others[0]):
            jumps = abs(others[0]) > NEAR_ZERO
        jumps &= bool(others)
    if not isinstance(jumps, jax.core.Tracer) and not jumps:
        return Substitute(None, chosen, applies=False) if any(map(is_relaxed, cases)) else None
    return Substitute(None, chosen + sloped(jumps * (relaxed(cases[1]) - relaxed(cases[0])), test.relaxation), jumps)


def _sigmoid(equation: JaxprEqn, result: jax.Array, z: Varying) -> Substitute:
    # Before any weights, this is a soft threshold on the input, and no ordinary activation.
    width, height = SIGMOIDS[equation.primitive]
    applies = not z.history.past_weights or z.history.gain >= STEEP * width
    return Substitute("saturation", height * soft_step(relaxed(z)), applies)


def saturated_output(equation: JaxprEqn, result: jax.Array, z: Varying) -> Substitute:
    """The secant from the middle, with which a linearised step just reaches the threshold."""
    width, height = SIGMOIDS[equation.primitive]
    value = relaxed(z)
    return Substitute("saturation", sloped(height / jnp.maximum(width, 2 * jnp.abs(value)), value))


def _clip(z: Varying, low: Any, high: Any) -> Substitute:
    width, middle = abs(high - low), low / 2 + high / 2
    return Substitute("saturation", sloped(width, soft_step(relaxed(z) - middle)), z.history.gain >= STEEP * width)


def _limit(equation: JaxprEqn, result: jax.Array, *operands: Any) -> Substitute | None:
    if not is_float(result):
        return _linear(equation, result, *operands)
    z, *limits = sorted(operands, key=lambda operand: not isinstance(operand, Varying))
    if len(limits) == 1 and z.sides and z.sides[2] is not equation.primitive:
        z, limits = z.sides[0], [z.sides[1], *limits]
    return _clip(z, *limits) if len(limits) == 2 and all(map(is_scalar, limits)) else None


def _ripple(equation: JaxprEqn, result: jax.Array, z: Varying) -> Substitute:
    """The mean slope is zero."""
    return Substitute("ripples", jnp.zeros_like(result), z.history.gain >= STEEP * np.pi)


def _remainder(equation: JaxprEqn, result: jax.Array, a: Any, b: Any) -> Substitute | None:
    return Substitute("ripples", jnp.zeros_like(result)) if is_float(result) else None


def _sort(equation: JaxprEqn, result: jax.Array, a: Varying, *others: Any) -> Substitute | None:
    """Each result moves with all the values that are near it, and not only with the one that it is."""
    axis = equation.params["dimension"]
    if others or not 2 < result.shape[axis] <= LONGEST_FILTER or a.history.past_weights:
        return None
    values, ordered = jnp.moveaxis(relaxed(a), axis, -1)[..., None, :], jnp.moveaxis(relaxed(result), axis, -1)
    nearness = jax.nn.softmax(-jnp.abs(in_step_widths(values - ordered[..., None])) / SORT_WIDTH)
    return Substitute("sorting", jnp.moveaxis(sloped(nearness, values).sum(-1), -1, axis))


def _bin(equation: JaxprEqn, result: jax.Array, edges: Any, a: Any) -> Substitute:
    return Substitute("comparisons", soft_step(relaxed(a)[..., None] - relaxed(edges)).sum(-1))


def _argmax(equation: JaxprEqn, result: jax.Array, a: Varying) -> Substitute:
    weights = indexing.soft_choice(equation, a)
    return Substitute("argmax", jnp.tensordot(jnp.arange(len(weights), dtype=weights.dtype), weights, 1))


def _look_up(equation: JaxprEqn, result: jax.Array, table: Any, index: Any, *updates: Any) -> Substitute | None:
    if not is_relaxed(index):
        return _linear(equation, result, table, index) if is_relaxed(table) and not updates else None
    if index.choice is not None:
        # Picking from values that vary, as a pooling does, has a gradient already.
        picks = isinstance(table, Varying) or any(map(is_varying_float, updates))
        return None if picks else Substitute(None, indexing.mixed(equation, table, index, *updates))
    return None if updates else Substitute("look-ups", indexing.interpolated(equation, table, index))


def _linear(equation: JaxprEqn, result: jax.Array, *operands: Any) -> Substitute | None:
    if not any(map(is_relaxed, operands)):
        return None
    primitive, floats = equation.primitive, list(map(relaxed, operands))
    if formula := (LOGIC if result.dtype == bool else BITWISE).get(primitive):
        return Substitute(None, formula(*floats))
    if primitive is p.gather_p:
        return Substitute(None, indexing.with_floats(equation, floats[0], plain(operands[1])))
    return None if primitive in (*LOGIC, *BITWISE) else Substitute(None, indexing.with_floats(equation, *floats))


RULES: dict[Any, Rule] = {
    **dict.fromkeys((*LINEAR, *BITWISE, *LOGIC), _linear),
    **dict.fromkeys((p.round_p, p.floor_p, p.ceil_p), lambda _, result, a: Substitute("rounding", a.value)),
    **dict.fromkeys(COMPARISONS, _comparison),
    **dict.fromkeys(SIGMOIDS, _sigmoid),
    **dict.fromkeys(CLIPS, lambda equation, result, z: _clip(z, *CLIPS[str(jaxprs.known_function(equation))])),
    **dict.fromkeys((p.max_p, p.min_p, p.clamp_p), _limit),
    **dict.fromkeys((p.sin_p, p.cos_p), _ripple),
    **dict.fromkeys((p.argmax_p, p.argmin_p), _argmax),
    **dict.fromkeys((p.gather_p, p.scatter_add_p, p.scatter_p), _look_up),
    p.stop_gradient_p: lambda _, result, a: None if a.is_peak else Substitute("stop_gradient", relaxed(a)),
    p.sign_p: lambda _, result, a: Substitute("comparisons", 2 * soft_step(a.value)) if is_float(result) else None,
    p.convert_element_type_p: _cast,
    p.reduce_precision_p: _reduced_precision,
    p.eq_p: _equality,
    p.select_n_p: _where,
    p.rem_p: _remainder,
    p.sort_p: _sort,
    "searchsorted": _bin,
}
