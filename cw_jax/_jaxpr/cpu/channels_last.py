"""Keeping the feature maps of a channels-first model in channels-last order, from one convolution to the next.

Otherwise each convolution would transpose its input and its output, which takes a third of the time of a ResNet.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, primitives

ELEMENTWISE = {
    *(p.add_p, p.add_jaxvals_p, p.sub_p, p.mul_p, p.div_p, p.neg_p, p.abs_p, p.sign_p, p.max_p, p.min_p, p.clamp_p),
    *(p.eq_p, p.ne_p, p.lt_p, p.le_p, p.gt_p, p.ge_p, p.and_p, p.or_p, p.not_p, p.select_n_p, p.is_finite_p),
    *(p.exp_p, p.expm1_p, p.log_p, p.log1p_p, p.logistic_p, p.tanh_p, p.erf_p, p.erfc_p, p.sqrt_p, p.rsqrt_p),
    *(p.integer_pow_p, p.square_p, p.round_p, p.floor_p, p.convert_element_type_p, p.stop_gradient_p, p.copy_p),
}
WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
# The parameters that have an entry for each axis, and those that name one axis.
FOR_EACH_AXIS = {
    **dict.fromkeys(ELEMENTWISE, ()),
    **dict.fromkeys((p.reduce_window_max_p, p.reduce_window_sum_p), WINDOW),
    p.select_and_scatter_add_p: WINDOW[:3],
    p.pad_p: ("padding_config",),
    p.slice_p: ("start_indices", "limit_indices", "strides"),
}
ONE_AXIS = {p.concatenate_p: "dimension", lax.split_p: "axis"}


class Moved(NamedTuple):
    """A value whose channels belong at `axis`, which counts from the end."""

    array: jax.Array
    axis: int


def is_channels_first(equation: JaxprEqn) -> bool:
    return equation.primitive is p.conv_general_dilated_p and _channel_axis(equation) != -1


def evaluate(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    """Custom derivatives are dropped, so the jaxpr must not be differentiated again."""
    return list(map(_in_place, jaxprs.evaluate(jaxpr, args, _run, (primitives.JIT, *primitives.CUSTOM_RULES))))


def _run(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    primitive, moved = equation.primitive, next((value for value in inputs if isinstance(value, Moved)), None)
    if moved is not None:
        if primitive in FOR_EACH_AXIS or primitive in ONE_AXIS:
            outputs = jaxprs.bind(_renumbered(equation, moved), [_last(value, moved.axis) for value in inputs])
            return [Moved(output, moved.axis) for output in outputs]
        if (axis := _axis_after(equation, moved.axis)) is not None:
            shape = equation.outvars[0].aval.shape
            return [Moved(moved.array.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis]), axis)]
        if primitive is p.reduce_sum_p and _sums_only_space(equation, moved):
            return [moved.array.sum([axis - 1 for axis in equation.params["axes"]])]
    outputs = jaxprs.bind(equation, list(map(_in_place, inputs)))
    if is_channels_first(equation):  # XLA cancels this against the convolution's own transpose.
        return [Moved(_last(outputs[0], axis := _channel_axis(equation)), axis)]
    return outputs


def _channel_axis(convolution: JaxprEqn) -> int:
    result = convolution.params["dimension_numbers"].out_spec
    return result[1] - len(result)


def _renumbered(equation: JaxprEqn, moved: Moved) -> JaxprEqn:
    order, params = list(range(moved.array.ndim)), dict(equation.params)
    order.append(order.pop(moved.axis))
    for name in FOR_EACH_AXIS.get(equation.primitive, ()):
        params[name] = params[name] and tuple(params[name][axis] for axis in order)
    if name := ONE_AXIS.get(equation.primitive, ""):
        params[name] = order.index(params[name])
    return equation.replace(params=params)


def _axis_after(equation: JaxprEqn, axis: int) -> int | None:
    """If the equation regroups only the axes before the channels, as vmap does around a convolution."""
    if equation.primitive not in (p.reshape_p, p.squeeze_p, p.broadcast_in_dim_p):
        return None
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    reorders = equation.primitive is p.reshape_p and equation.params["dimensions"] is not None
    return axis if before.size == after.size and before.shape[axis:] == after.shape[axis:] and not reorders else None


def _sums_only_space(equation: JaxprEqn, moved: Moved) -> bool:
    rank = moved.array.ndim
    return sorted(equation.params["axes"]) == list(range(rank + moved.axis + 1, rank)) and moved.array.dtype == "f"


def _last(value: Any, axis: int) -> Any:
    if isinstance(value, Moved) and value.axis == axis:
        return value.array
    value = _in_place(value)
    return jnp.moveaxis(value, axis, -1) if np.ndim(value) else value


def _in_place(value: Any) -> Any:
    return jnp.moveaxis(value.array, -1, value.axis) if isinstance(value, Moved) else value
