"""The kinds of primitive that the library looks for. They are matched by identity, so a renamed one fails at import."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

JIT, REMAT = p.jit_p, p.remat_p
CUSTOM_RULES = (p.custom_jvp_call_p, p.custom_vjp_call_p)
PRODUCTS = (p.dot_general_p, p.conv_general_dilated_p)
SUMS = (p.reduce_sum_p, p.reduce_window_sum_p, p.cumsum_p)
RESHAPES = (p.reshape_p, p.squeeze_p, p.slice_p, p.broadcast_in_dim_p, p.convert_element_type_p)
JOINS = (p.concatenate_p, lax.stack_p)
# These only move values about. The slice picks the operands that hold them.
MOVES: dict[Primitive, slice] = {
    **dict.fromkeys((p.reshape_p, p.squeeze_p, p.slice_p, p.broadcast_in_dim_p, p.transpose_p, p.rev_p), slice(1)),
    **dict.fromkeys((p.copy_p, p.gather_p, p.dynamic_slice_p, lax.split_p, lax.unstack_p, lax.tile_p), slice(1)),
    **dict.fromkeys((*JOINS, p.pad_p), slice(None)),
    p.select_n_p: slice(1, None),
}
# What can squeeze a logit into [0, 1].
SQUASHING = (p.exp_p, p.exp2_p, p.logistic_p, p.tanh_p, p.erf_p, p.erfc_p, p.min_p, p.clamp_p)
LOGARITHMS = (p.log_p, p.log1p_p)


@functools.cache
def pure_callback() -> Primitive:
    return _last_primitive(lambda x: jax.pure_callback(np.asarray, x, x))


@functools.cache
def callbacks() -> tuple[Primitive, ...]:
    """JAX does not export these, so they are read from a trace."""
    others = (
        lambda x: io_callback(np.asarray, x, x),
        lambda x: jax.debug.callback(print, x),
        lambda x: jax.debug.print("{}", x),
    )
    return pure_callback(), *map(_last_primitive, others)


def _last_primitive(function: Callable[[jax.Array], object]) -> Primitive:
    return jax.make_jaxpr(function)(np.float32(0)).eqns[-1].primitive
