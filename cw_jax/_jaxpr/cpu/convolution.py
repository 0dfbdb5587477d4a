"""Any convolution, brought to channels-last layout and computed in the form that suits its shape."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cw_jax._jaxpr.cpu.storing import stored
from cw_jax._jaxpr.cpu.windows import interleaved, offsets, pad_space, shifted, taps
from cw_jax._jaxpr.cpu.winograd import winograd

FEW_CHANNELS = 4  # XLA's kernels vectorise over channels, and idle on so few.
NARROW = 16  # Output channels that fill only half of those vectors.
LARGEST_KERNEL = 49  # Each position of the kernel is unrolled.
WINOGRAD_CHANNELS = 16  # With fewer, its transforms cost more than its products save.
WIDE = 128  # Channels at which the products outweigh moving the inputs about.


def convolution(x: jax.Array, kernel: jax.Array, *, layout_only: bool = False, **params: Any) -> jax.Array:
    """`conv_general_dilated`, taking the primitive's parameters."""
    (batch, feature, *space), (outputs, inputs, *kernel_space), result = params["dimension_numbers"]
    x = x.transpose(batch, *space, feature)
    if math.prod(kernel.shape[axis] for axis in kernel_space) == 1:  # XLA folds a matrix's transpose into the product.
        matrix = kernel.squeeze(kernel_space)
        kernel = jnp.expand_dims(matrix if inputs < outputs else matrix.T, range(len(space)))
    else:
        kernel = kernel.transpose(*kernel_space, inputs, outputs)
    # XLA's own depthwise convolution is so slow that even one pass repays another form.
    y = None if layout_only and params["feature_group_count"] == 1 else _special_form(x, kernel, params)
    if y is None:
        y = lax.conv_general_dilated_p.bind(x, kernel, **{**params, "dimension_numbers": _layout(x.ndim)})
    return y.transpose(np.argsort([result[0], *result[2:], result[1]]))


def _special_form(x: jax.Array, kernel: jax.Array, params: dict[str, Any]) -> jax.Array | None:
    strides, padding, dilation = params["window_strides"], params["padding"], params["lhs_dilation"]
    groups = params["feature_group_count"]
    ordinary = (
        x.dtype == kernel.dtype == np.float32
        and params["preferred_element_type"] in (None, np.float32)
        and params["batch_group_count"] == 1
        and set(params["rhs_dilation"]) == {1}
        and x.size > 0
        and x.ndim > 2
    )
    if ordinary and groups == 1 and set(dilation) == {1}:
        if set(strides) == {1} and _few_outputs(kernel):
            return _product_then_shift(x, kernel, padding)
        return _dense(pad_space(x, padding), kernel, strides)
    if ordinary and groups == 1 and set(strides) == {1}:
        if min(kernel.shape[-2:]) >= WIDE:
            return _phase_by_phase(x, kernel, padding, dilation, _dense)
        return _transposed(x, kernel, padding, dilation)
    if ordinary and groups == x.shape[-1] == kernel.shape[-1] and math.prod(kernel.shape[:-2]) <= LARGEST_KERNEL:
        if set(dilation) == {1}:
            return _depthwise(pad_space(x, padding), kernel, strides)
        if set(strides) == {1}:
            return _phase_by_phase(stored(x), kernel, padding, dilation, _elementwise)
    return None


def _layout(rank: int) -> lax.ConvDimensionNumbers:
    activations = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(activations, (rank - 1, rank - 2, *range(rank - 2)), activations)


def _dense(x: jax.Array, kernel: jax.Array, strides: Sequence[int]) -> jax.Array:
    *window, inputs, outputs = kernel.shape
    unrolled, unstrided = math.prod(window) <= LARGEST_KERNEL, set(strides) == {1}
    if unrolled and inputs == 1:
        return _elementwise(x, kernel, strides)
    if math.prod(window) == 1 or (unrolled and inputs <= FEW_CHANNELS):
        return _one_product(x, kernel, strides)
    if unstrided and _few_outputs(kernel):
        return _product_then_shift(x, kernel, [(0, 0)] * len(window))
    pixels = math.prod([len(x), *(size - width + 1 for size, width in zip(x.shape[1:-1], window, strict=True))])
    # Transforming the kernel is repaid once the batch has as many pixels as channels.
    if window[0] == 3 and unstrided and unrolled and WINOGRAD_CHANNELS <= min(inputs, outputs) <= pixels:
        return winograd(x, kernel, _wide_product if outputs <= NARROW else _rows_end_to_end)
    if unstrided and outputs <= NARROW and x.shape[-2] > window[-1] > 1:
        return _two_columns_at_once(x, kernel)
    if unrolled and min(inputs, outputs) >= 2 * WIDE:
        return _one_product(x, kernel, strides)
    return _native(x, kernel, strides)


def _few_outputs(kernel: jax.Array) -> bool:
    *window, inputs, outputs = kernel.shape
    return 1 < math.prod(window) <= LARGEST_KERNEL and outputs <= FEW_CHANNELS < inputs


def _one_product(x: jax.Array, kernel: jax.Array, strides: Sequence[int]) -> jax.Array:
    return jnp.concatenate(taps(x, kernel.shape[:-2], strides), -1) @ kernel.reshape(-1, kernel.shape[-1])


def _wide_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """With a stride of 1. Each position of the kernel has outputs of its own, which are then shifted and summed."""
    *window, inputs, outputs = kernel.shape
    parts = jnp.split(x @ jnp.moveaxis(kernel, -2, 0).reshape(inputs, -1), math.prod(window), -1)
    window = [1, *window, 1]
    terms = (shifted(part, at, window, [1] * x.ndim) for part, at in zip(parts, offsets(window), strict=True))
    return functools.reduce(jnp.add, terms)


def _rows_end_to_end(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """With a stride of 1. XLA's kernel takes one row at a time, and is slow on short ones."""
    *others, width, inputs, outputs = kernel.shape
    if width == 1 or math.prod(others) > 1:
        return _dense(x, kernel, [1] * (x.ndim - 2))
    row = pad_space(x.reshape(1, 1, -1, inputs), [(0, 0), (0, width - 1)])
    y = _native(row, kernel.reshape(1, width, inputs, outputs), (1, 1))
    return y.reshape(*x.shape[:-1], outputs)[..., : x.shape[-2] - width + 1, :]


def _native(x: jax.Array, kernel: jax.Array, strides: Sequence[int]) -> jax.Array:
    return lax.conv_general_dilated(x, kernel, strides, "VALID", dimension_numbers=_layout(x.ndim))


def _two_columns_at_once(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Fill XLA's vectors by computing neighbouring outputs as twice the channels."""
    columns, others = x.shape[-2] - kernel.shape[-3] + 1, [(0, 0)] * (x.ndim - 3)
    pair = jnp.concatenate([jnp.pad(kernel, [*others, (left, 1 - left), (0, 0), (0, 0)]) for left in (0, 1)], -1)
    y = _native(pad_space(x, [*others, (0, columns % 2)]), pair, [1] * len(others) + [2])
    return y.reshape(*y.shape[:-2], -1, kernel.shape[-1])[..., :columns, :]


def _elementwise(x: jax.Array, kernel: jax.Array, strides: Sequence[int]) -> jax.Array:
    """Each output channel reads one input channel."""
    weights = kernel.reshape(-1, kernel.shape[-1])
    return functools.reduce(jnp.add, map(jnp.multiply, taps(x, kernel.shape[:-2], strides), weights))


def _depthwise(x: jax.Array, kernel: jax.Array, strides: Sequence[int]) -> jax.Array:
    """XLA would compute the input again for each position of the kernel, and the output for each of its uses."""
    return stored(_elementwise(stored(x), kernel, strides))


def _product_then_shift(x: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """One matrix product for all positions of the kernel, then a sum of its shifted planes."""
    *window, inputs, outputs = kernel.shape
    planes = jnp.moveaxis(kernel, -2, -1).reshape(-1, inputs) @ x.reshape(-1, inputs).T
    planes = planes.reshape(-1, outputs, *x.shape[:-1])
    planes = lax.pad(planes, np.float32(0), [(0, 0, 0)] * 3 + [(low, high, 0) for low, high in padding])
    window = [1, 1, *window]
    terms = (shifted(plane, at, window, [1] * x.ndim) for plane, at in zip(planes, offsets(window), strict=True))
    return jnp.moveaxis(functools.reduce(jnp.add, terms), 0, -1)


def _transposed(
    x: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> jax.Array:
    """The gradient of a strided convolution, without multiplying by the zeros between its inputs.

    Outputs at the same position modulo the dilation use the same kernel entries. One dense convolution
    computes all those phases as channels, which are then interleaved.
    """
    rank, (inputs, outputs) = len(dilation), kernel.shape[-2:]
    kernel_padding, input_padding, split, crop = [], [], [], [slice(None)]
    for size, width, (low, high), gap in zip(x.shape[1:-1], kernel.shape[:-2], padding, dilation, strict=True):
        length = (size - 1) * gap + 1 + low + high - width + 1
        reach, slack = -(-width // gap), -width % gap
        lead, shift = min(((-1 - low - shift) % gap, shift) for shift in range(slack + 1))
        blocks, before = -(-(length + lead) // gap), (low + shift) // gap
        kernel_padding.append((shift, slack - shift))
        input_padding.append((before, blocks + reach - 1 - size - before))
        split += [reach, gap]
        crop.append(slice(lead, lead + length))
    phase_axes = list(range(1, 2 * rank, 2))
    phases = jnp.flip(jnp.pad(kernel, [*kernel_padding, (0, 0), (0, 0)]).reshape(*split, inputs, outputs), phase_axes)
    phases = phases.transpose(*range(0, 2 * rank + 1, 2), *phase_axes, 2 * rank + 1).reshape(*split[::2], inputs, -1)
    y = _dense(stored(pad_space(x, input_padding)), phases, [1] * rank)
    lengths = [blocks * gap for blocks, gap in zip(y.shape[1:-1], dilation, strict=True)]
    interleaved = (axis for space in range(1, rank + 1) for axis in (space, space + rank))
    y = y.reshape(*y.shape[:-1], *dilation, outputs).transpose(0, *interleaved, 2 * rank + 1)
    return y.reshape(len(x), *lengths, outputs)[tuple(crop)]


def _phase_by_phase(
    x: jax.Array,
    kernel: jax.Array,
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    convolve: Callable[[jax.Array, jax.Array, Sequence[int]], jax.Array],
) -> jax.Array:
    """As `_transposed`, but with a convolution for each phase, so that no kernel is filled up with zeros."""
    sizes, gaps, (low, high) = np.array(x.shape[1:-1]), np.array(dilation), np.transpose(padding)
    lengths = (sizes - 1) * gaps + 2 + low + high - kernel.shape[:-2]
    blocks, phases = -(-lengths // gaps), []
    for phase in offsets(dilation):
        before, first = np.divmod(low - phase, gaps)
        part = kernel[tuple(map(slice, first, kernel.shape, dilation))]
        edges = np.stack([before, blocks + part.shape[:-2] - 1 - sizes - before], 1).tolist()
        shape = (len(x), *blocks, kernel.shape[-1])
        phases.append(convolve(pad_space(x, edges), part, [1] * len(gaps)) if part.size else jnp.zeros(shape, x.dtype))
    return interleaved(phases, [1, *dilation])[:, *map(slice, lengths)]
