"""The ATen operators that are whole layers: convolutions, pooling, resampling, normalisation and recurrence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

Sizes = Sequence[int]
Cell = Callable[[list[jax.Array], jax.Array, jax.Array], list[jax.Array]]


def convolution(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> jax.Array:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation, extra = (_each(sizes, rank) for sizes in (stride, padding, dilation, output_padding))
    spacing = [1] * rank
    if transposed:
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = weight.reshape(-1, *weight.shape[2:])[:, :, *[slice(None, None, -1)] * rank]
        padding = [gap * (size - 1) - pad for gap, size, pad in zip(dilation, kernel, padding, strict=True)]
        stride, spacing = spacing, stride
    edges = [(pad, pad + more) for pad, more in zip(padding, extra, strict=True)]
    y = lax.conv_general_dilated(x, weight, stride, edges, spacing, dilation, feature_group_count=groups)
    return y if bias is None else y + _per_channel(bias, y)


def max_pool(
    rank: int, x: jax.Array, kernel: Sizes, stride: Sizes = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[jax.Array]:
    """Without the indices."""
    if np.any(np.array(dilation) > 1):
        raise NotImplementedError("dilated pooling")
    return (lax.reduce_window(x, -np.inf, lax.max, *_windows(rank, x, kernel, stride, padding, ceil)),)


def average_pool(
    rank: int, x: jax.Array, kernel: Sizes, stride: Sizes = (), padding: Any = 0, ceil: bool = False, *counting: Any
) -> jax.Array:
    # PyTorch knows best what it divides each window by.
    pool = functools.partial(getattr(torch.ops.aten, f"avg_pool{rank}d"), _ones(x, rank), kernel, stride, padding, ceil)
    scale = (pool(*counting) / pool(True, 1)).numpy().astype(x.dtype)[0, 0]
    return lax.reduce_window(x, 0.0, lax.add, *_windows(rank, x, kernel, stride, padding, ceil)) * scale


def resampled(name: str, rank: int, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    """For an operator that is linear along each axis. Its matrix for one is what it makes of the unit vectors."""
    ones = _ones(x, rank)
    for axis in range(-rank, 0):
        size = ones.shape[axis]
        units = torch.eye(size, dtype=ones.dtype).reshape(size, 1, *(size if n == axis else 1 for n in range(-rank, 0)))
        images = getattr(torch.ops.aten, name)(units * ones, *args, **kwargs)
        matrix = images[:, 0, *(slice(None) if n == axis else 0 for n in range(-rank, 0))].numpy().astype(x.dtype)
        x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0)), -1, axis)
    return x


def padded(mode: str, x: jax.Array, padding: Sizes, value: float = 0) -> jax.Array:
    edges = [(0, 0)] * (x.ndim - len(padding) // 2) + list(zip(padding[-2::-2], padding[::-2], strict=True))
    if mode == "constant":
        return lax.pad(x, np.array(value, x.dtype), [(low, high, 0) for low, high in edges])
    return jnp.pad(x, edges, mode)


def batch_norm(
    x: jax.Array, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> tuple[jax.Array]:
    scale = (1 if weight is None else weight) / (variance + eps) ** 0.5
    return (x * _per_channel(scale, x) + _per_channel((0 if bias is None else bias) - mean * scale, x),)


def instance_norm(
    x: jax.Array, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> tuple[jax.Array]:
    """It arrives as batch norm without statistics."""
    return (_affine(_standardised(x, (0, *range(2, x.ndim)), eps), _per_channel(weight, x), _per_channel(bias, x)),)


def layer_norm(x: jax.Array, shape: Sizes, weight: Any, bias: Any, eps: float) -> tuple[jax.Array]:
    return (_affine(_standardised(x, tuple(range(-len(shape), 0)), eps), weight, bias),)


def group_norm(
    x: jax.Array, weight: Any, bias: Any, count: int, channels: int, pixels: int, groups: int, eps: float
) -> tuple[jax.Array]:
    y = _standardised(x.reshape(count, groups, -1), (2,), eps).reshape(x.shape)
    return (_affine(y, _per_channel(weight, x), _per_channel(bias, x)),)


def recurrent(
    cell: Cell,
    x: jax.Array,
    hidden: Any,
    parameters: list[Any],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[jax.Array]:
    """The outputs, then the last states. Each direction of each layer is a `scan`."""
    firsts, directions = hidden if isinstance(hidden, Sequence) else [hidden], 1 + bidirectional
    each, lasts = len(parameters) // (layers * directions), []

    def run(x: jax.Array, index: int) -> jax.Array:
        from_input, from_state, *others = parameters[index * each : (index + 1) * each]
        input_bias, state_bias, *projection = others if has_biases else [np.float32(0)] * 2 + others

        def step(state: list[jax.Array], given: jax.Array) -> tuple[list[jax.Array], jax.Array]:
            output, *memory = cell(state, given, state[0] @ from_state.T + state_bias)
            output = output @ projection[0].T if projection else output
            return [output, *memory], output

        first = [jnp.asarray(part[index], x.dtype) for part in firsts]
        last, outputs = lax.scan(step, first, x @ from_input.T + input_bias, reverse=index % directions == 1)
        lasts.append(last)
        return outputs

    x = jnp.swapaxes(x, 0, int(batch_first))
    for layer in range(layers):
        x = jnp.concatenate([run(x, layer * directions + direction) for direction in range(directions)], -1)
    return [jnp.swapaxes(x, 0, int(batch_first)), *map(jnp.stack, zip(*lasts, strict=True))]


def _lstm_cell(state: list[jax.Array], given: jax.Array, recalled: jax.Array) -> list[jax.Array]:
    write, keep, candidate, read = jnp.split(given + recalled, 4, -1)
    memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    return [jax.nn.sigmoid(read) * jnp.tanh(memory), memory]


def _gru_cell(state: list[jax.Array], given: jax.Array, recalled: jax.Array) -> list[jax.Array]:
    (*_, new), (*_, old) = jnp.split(given, 3, -1), jnp.split(recalled, 3, -1)
    reset, update, _ = jnp.split(jax.nn.sigmoid(given + recalled), 3, -1)
    return [(1 - update) * jnp.tanh(new + reset * old) + update * state[0]]


def _each(sizes: int | Sizes, rank: int) -> list[int]:
    return np.broadcast_to(sizes, rank).tolist()


def _windows(rank: int, x: jax.Array, kernel: Sizes, stride: Sizes, padding: Any, ceil: bool) -> tuple[Any, Any, Any]:
    kernel, stride, edges = _each(kernel, rank), _each(stride or kernel, rank), []
    for size, width, step, pad in zip(x.shape[-rank:], kernel, stride, _each(padding, rank), strict=True):
        more = -(size + 2 * pad - width) % step * ceil
        # A window must start inside the input or its leading padding.
        edges.append((pad, pad + more * (pad + more < width)))
    ones = [1] * (x.ndim - rank)
    return [*ones, *kernel], [*ones, *stride], [(0, 0)] * len(ones) + edges


def _ones(x: jax.Array, rank: int) -> torch.Tensor:
    return torch.from_numpy(np.ones((1, 1, *x.shape[-rank:]), x.dtype))


def _per_channel(values: Any, x: jax.Array) -> Any:
    return None if values is None else values.reshape(1, -1, *[1] * (x.ndim - 2))


def _standardised(x: jax.Array, axes: tuple[int, ...], eps: float) -> jax.Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _affine(x: jax.Array, weight: Any, bias: Any) -> jax.Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


RESAMPLING = {
    1: ("upsample_linear1d", "upsample_nearest1d"),
    2: ("_adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d")
    + ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    3: ("_adaptive_avg_pool3d", "upsample_nearest3d", "upsample_trilinear3d"),
}
RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(resampled, name, rank) for rank, names in RESAMPLING.items() for name in names},
    **{f"max_pool{rank}d_with_indices": functools.partial(max_pool, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": functools.partial(average_pool, rank) for rank in (2, 3)},
    **{f"reflection_pad{rank}d": functools.partial(padded, "reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": functools.partial(padded, "edge") for rank in (1, 2, 3)},
    "_native_batch_norm_legit.no_stats": instance_norm,
    "_native_batch_norm_legit_no_training": batch_norm,
    "constant_pad_nd": functools.partial(padded, "constant"),
    "convolution": convolution,
    "gru": functools.partial(recurrent, _gru_cell),
    "lstm": functools.partial(recurrent, _lstm_cell),
    "native_group_norm": group_norm,
    "native_layer_norm": layer_norm,
}
