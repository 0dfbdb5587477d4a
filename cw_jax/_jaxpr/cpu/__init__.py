"""Faster convolutions and pooling gradients on the CPU, for models that know nothing of it.

XLA does not bring convolutions inside a loop into the layout its fast kernels need, which makes the backward
pass of a plain Flax model over ten times slower than PyTorch's. `tuned` swaps those operations in the trace.
"""

import functools
from collections.abc import Callable

import jax
from jax.extend.core import primitives

from cw_jax._jaxpr import jaxprs
from cw_jax._jaxpr.cpu import channels_last
from cw_jax._jaxpr.cpu.convolution import convolution
from cw_jax._jaxpr.cpu.pooling import max_pool_gradient
from cw_jax._jaxpr.cpu.storing import joined_gradients
from cw_jax._jaxpr.replacing import called, replaced

FASTEST_TO_RUN = {
    primitives.conv_general_dilated_p: convolution,
    primitives.select_and_scatter_add_p: max_pool_gradient,
}
FASTEST_TO_COMPILE = {
    **FASTEST_TO_RUN,
    primitives.conv_general_dilated_p: functools.partial(convolution, layout_only=True),
}


def tuned[Output](function: Callable[[], Output], *, hot: bool = True, brief: bool = False) -> Output:
    """The value of `function()`, computed faster when lowered for a CPU and unchanged on accelerators.

    Code that is not `hot` runs too seldom to repay the compile time of the fastest forms. A `brief` loop repays all but
    those of convolutions.
    """
    plain, output = jax.make_jaxpr(function, return_shape=True)()
    moved = plain
    if hot and any(map(channels_last.is_channels_first, jaxprs.equations(plain))):
        moved = jax.make_jaxpr(lambda: channels_last.evaluate(plain, []))()
    fast = replaced(moved, FASTEST_TO_RUN if hot and not brief else FASTEST_TO_COMPILE)
    if fast is plain:
        return jax.tree.structure(output).unflatten(called(plain, plain.consts))
    if hot:
        fast = replaced(fast, {primitives.add_jaxvals_p: joined_gradients})
    if brief:  # It is run where it is traced, so the other platforms' form would only cost time.
        return jax.tree.structure(output).unflatten(called(fast, moved.consts))
    values = jax.lax.platform_dependent(
        cpu=lambda: called(fast, moved.consts), default=lambda: called(plain, plain.consts)
    )
    return jax.tree.structure(output).unflatten(values)
