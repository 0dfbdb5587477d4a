"""Faster convolutions and pooling gradients on the CPU, for models that know nothing of it.

XLA does not bring convolutions inside a loop into the layout its fast kernels need, which makes the backward
pass of a plain Flax model over ten times slower than PyTorch's. `tuned` swaps those operations in the trace.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn

from cw_jax._jaxpr import jaxprs
from cw_jax._jaxpr.cpu.convolution import convolution
from cw_jax._jaxpr.cpu.pooling import max_pool_gradient
from cw_jax._jaxpr.cpu.storing import joined_gradients

Output = TypeVar("Output")

FASTEST_TO_RUN = {"conv_general_dilated": convolution, "select_and_scatter_add": max_pool_gradient}
FASTEST_TO_COMPILE = {**FASTEST_TO_RUN, "conv_general_dilated": functools.partial(convolution, layout_only=True)}


def tuned(function: Callable[[], Output], *, hot: bool = True) -> Output:
    """The value of `function()`, computed faster when lowered for a CPU and unchanged on accelerators.

    Code that is not `hot` runs too seldom to repay the compile time of the fastest forms.
    """
    plain, output = jax.make_jaxpr(function, return_shape=True)()
    fast = jaxprs.edited(plain, functools.partial(_replace, FASTEST_TO_RUN if hot else FASTEST_TO_COMPILE))

    def call(jaxpr: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxprs.opened(jaxpr), plain.consts)

    if fast is plain:
        return jax.tree.structure(output).unflatten(call(plain))
    if hot:
        fast = jaxprs.edited(fast, functools.partial(_replace, {"add_any": joined_gradients}))
    values = jax.lax.platform_dependent(cpu=lambda: call(fast), default=lambda: call(plain))
    return jax.tree.structure(output).unflatten(values)


def _replace(replacements: dict[str, Any], equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name not in replacements:
        return equation
    shapes = tuple(jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars)
    replacement = _jitted(replacements[equation.primitive.name], tuple(equation.params.items()))
    (call,) = jax.make_jaxpr(replacement)(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@functools.cache
def _jitted(function: Callable[..., jax.Array], params: tuple[tuple[str, Any], ...]) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(function, **dict(params)))
