"""A step of the search in fewer kernels, on a GPU or TPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import primitives

from cw_jax._jaxpr import masking
from cw_jax._jaxpr.cpu.pooling import max_pool_gradient
from cw_jax._jaxpr.replacing import called, replaced

MASKED: dict[Any, Any] = {
    primitives.gather_p: masking.gather,
    primitives.scatter_p: functools.partial(masking.scatter, adds=False),
    primitives.scatter_add_p: functools.partial(masking.scatter, adds=True),
}
# XLA's own form for a GPU is atomic additions, whose order changes from run to run.
ON_GPU = {primitives.select_and_scatter_add_p: functools.partial(max_pool_gradient, store=jax.lax.optimization_barrier)}


def tuned[Output](function: Callable[[], Output], platform: str) -> Output:
    """The value of `function()`."""
    plain, output = jax.make_jaxpr(function, return_shape=True)()
    fast = replaced(plain, MASKED | ON_GPU if platform == "gpu" else MASKED)
    return jax.tree.structure(output).unflatten(called(fast, plain.consts))
