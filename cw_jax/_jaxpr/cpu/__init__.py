"""Faster convolutions and pooling gradients on the CPU, for models that know nothing of it.

XLA does not bring convolutions inside a loop into the layout its fast kernels need, which makes the backward
pass of a plain Flax model over ten times slower than PyTorch's. `tuned` swaps those operations in the trace.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, primitives

from cw_jax._jaxpr import jaxprs
from cw_jax._jaxpr.cpu import channels_last
from cw_jax._jaxpr.cpu.convolution import convolution
from cw_jax._jaxpr.cpu.pooling import max_pool_gradient
from cw_jax._jaxpr.cpu.storing import joined_gradients

REPLACEMENTS_KEPT = 512
FASTEST_TO_RUN = {
    primitives.conv_general_dilated_p: convolution,
    primitives.select_and_scatter_add_p: max_pool_gradient,
}
FASTEST_TO_COMPILE = {
    **FASTEST_TO_RUN,
    primitives.conv_general_dilated_p: functools.partial(convolution, layout_only=True),
}


def tuned[Output](function: Callable[[], Output], *, hot: bool = True) -> Output:
    """The value of `function()`, computed faster when lowered for a CPU and unchanged on accelerators.

    Code that is not `hot` runs too seldom to repay the compile time of the fastest forms.
    """
    plain, output = jax.make_jaxpr(function, return_shape=True)()
    moved = plain
    if hot and any(map(channels_last.is_channels_first, jaxprs.equations(plain))):
        moved = jax.make_jaxpr(lambda: channels_last.evaluate(plain, []))()
    fast = jaxprs.edited(moved, functools.partial(_replace, FASTEST_TO_RUN if hot else FASTEST_TO_COMPILE))

    def call(jaxpr: Any, consts: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxprs.opened(jaxpr), consts)

    if fast is plain:
        return jax.tree.structure(output).unflatten(call(plain, plain.consts))
    if hot:
        fast = jaxprs.edited(fast, functools.partial(_replace, {primitives.add_jaxvals_p: joined_gradients}))
    values = jax.lax.platform_dependent(cpu=lambda: call(fast, moved.consts), default=lambda: call(plain, plain.consts))
    return jax.tree.structure(output).unflatten(values)


def _replace(replacements: dict[Primitive, Any], equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive not in replacements:
        return equation
    shapes = tuple(jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars)
    replacement = _jitted(replacements[equation.primitive], tuple(equation.params.items()))
    (call,) = jax.make_jaxpr(replacement)(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@functools.lru_cache(maxsize=REPLACEMENTS_KEPT)
def _jitted(function: Callable[..., jax.Array], params: tuple[tuple[str, Any], ...]) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(function, **dict(params)))
