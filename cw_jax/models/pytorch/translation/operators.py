"""Core ATen operators in JAX, with ATen's own arguments. `Graph` casts each result to the type that PyTorch gave."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cw_jax.models.pytorch.translation import layers

Rule = Callable[..., Any]

SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh exp expm1 floor fmod isinf isnan log log10 log1p
log2 logical_and logical_not logical_or logical_xor bitwise_and bitwise_not bitwise_or bitwise_xor maximum minimum
reciprocal remainder sign sin sinh sqrt tan tanh trunc where""".split()  # noqa: SIM905


def _reduction(function: Rule) -> Rule:
    def reduce(x: jax.Array, dim: Any = None, keepdim: bool = False, dtype: object = None) -> jax.Array:
        return function(x, dim if isinstance(dim, int) else tuple(dim or range(x.ndim)), keepdims=keepdim)

    return reduce


def _with_index(function: Rule, index: Rule) -> Rule:
    return lambda x, dim, keepdim=False: (function(x, dim, keepdims=keepdim), index(x, dim, keepdims=keepdim))


def _at(x: jax.Array, dim: int, index: object) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _indices(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _clamp(x: jax.Array, min: Any = None, max: Any = None) -> jax.Array:
    return jnp.clip(x, min, max)


def _divide(x: jax.Array, y: jax.Array, rounding_mode: str | None = None) -> jax.Array:
    quotient = jnp.true_divide(x, y)
    return {"floor": jnp.floor, "trunc": jnp.trunc}[rounding_mode](quotient) if rounding_mode else quotient


def _elu(x: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> jax.Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _gather(x: jax.Array, dim: int, index: jax.Array, sparse_grad: bool = False) -> jax.Array:
    covered = tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))
    return jnp.take_along_axis(x[covered], index, dim)


def _gelu(x: jax.Array, approximate: str = "none") -> jax.Array:
    """JAX's exact form takes erfc, which on a CPU is much slower than the erf that PyTorch takes."""
    return jax.nn.gelu(x) if approximate == "tanh" else x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5))


def _index_put(x: jax.Array, indices: list[Any], values: jax.Array, accumulate: bool = False) -> jax.Array:
    place = jnp.asarray(x).at[_indices(indices)]
    return place.add(values) if accumulate else place.set(values)


def _sort(x: jax.Array, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[jax.Array, jax.Array]:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top(x: jax.Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[jax.Array]:
    return [lax.slice_in_dim(part, 0, k, axis=dim % x.ndim) for part in _sort(x, dim, largest)]


def _strided(x: jax.Array, size: list[int], stride: list[int], storage_offset: int | None = None) -> jax.Array:
    """Only where it changes nothing but axes of length 1. Anything else depends on PyTorch's layout in memory."""
    if storage_offset or [n for n in size if n > 1] != [n for n in x.shape if n > 1]:
        raise NotImplementedError("as_strided")
    return x.reshape(size)


def _variance(x: jax.Array, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> jax.Array:
    return _reduction(functools.partial(jnp.var, correction=1 if correction is None else correction))(x, dim, keepdim)


# By the operator's name, or by its name and overload where the overloads differ.
RULES: dict[str, Rule] = {
    **{name: getattr(jnp, name) for name in SAME_NAME},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "neg", "pow", "getitem")},
    **{name: _reduction(getattr(jnp, name)) for name in ("amax", "amin", "any", "max", "mean", "min", "prod", "sum")},
    **dict.fromkeys(("alias", "clone", "_to_copy"), lambda x, **_: x),
    **layers.RULES,
    "_log_softmax": lambda x, dim, half_to_float: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, half_to_float: jax.nn.softmax(x, dim),
    "add": lambda x, y, alpha=1: jnp.add(x, y if alpha == 1 else alpha * y),
    "addmm": lambda bias, x, y, beta=1, alpha=1: beta * bias + alpha * jnp.matmul(x, y),
    "argmax": lambda x, dim=None, keepdim=False: jnp.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda x, dim=None, keepdim=False: jnp.argmin(x, dim, keepdims=keepdim),
    "as_strided": _strided,
    "bmm": jnp.matmul,
    "cat": lambda parts, dim=0: jnp.concatenate([part for part in parts if part.size], dim),
    "clamp": _clamp,
    "copy": lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape),
    "cumsum": lambda x, dim, dtype=None: jnp.cumsum(x, dim),
    "detach": lax.stop_gradient,
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: jnp.diagonal(x, offset, dim1, dim2),
    "div": _divide,
    "elu": _elu,
    "embedding": lambda weight, indices, *_: jnp.asarray(weight)[indices],
    "erf": lax.erf,
    "expand": lambda x, size, **_: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, [max(n, 1) for n in size])),
    "flip": lambda x, dims: jnp.flip(x, tuple(dims)),
    "full_like": lambda x, value, **_: jnp.full(x.shape, value),
    "gather": _gather,
    "gelu": _gelu,
    "hardtanh": lambda x, low=-1, high=1: jnp.clip(x, low, high),
    "index": lambda x, indices: jnp.asarray(x)[_indices(indices)],
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, index, dim),
    "leaky_relu": lambda x, negative_slope=0.01: jnp.where(x > 0, x, negative_slope * x),
    "linear": lambda x, weight, bias=None: jnp.matmul(x, weight.T) if bias is None else jnp.matmul(x, weight.T) + bias,
    "max.dim": _with_index(jnp.max, jnp.argmax),
    "min.dim": _with_index(jnp.min, jnp.argmin),
    "mm": jnp.matmul,
    "permute": jnp.transpose,
    "relu": jax.nn.relu,
    "repeat": jnp.tile,
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "rsqrt": lax.rsqrt,
    "select": lambda x, dim, index: x[_at(x, dim, index)],
    "select_scatter": lambda x, part, dim, index: jnp.asarray(x).at[_at(x, dim, index)].set(part),
    "sigmoid": jax.nn.sigmoid,
    "slice": lambda x, dim=0, start=None, end=None, step=1: x[_at(x, dim, slice(start, end, step))],
    "slice_scatter": lambda x, part, dim=0, start=None, end=None, step=1: (
        jnp.asarray(x).at[_at(x, dim, slice(start, end, step))].set(part)
    ),
    "sort": _sort,
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(x, np.cumsum(sizes)[:-1], dim),
    "squeeze": lambda x, dims: jnp.squeeze(x, [dim for dim in np.ravel(dims).tolist() if x.shape[dim] == 1]),
    "sub": lambda x, y, alpha=1: jnp.subtract(x, y if alpha == 1 else alpha * y),
    "topk": _top,
    "unsqueeze": jnp.expand_dims,
    "var": _variance,
    "view": jnp.reshape,
}


def rule_for(target: Rule) -> Rule | None:
    """`target` is an overload, such as `torch.ops.aten.max.dim`, or `operator.getitem`."""
    if getattr(target, "namespace", "aten") != "aten":
        return None
    return RULES.get(target.__name__) or RULES.get(target.__name__.partition(".")[0])
