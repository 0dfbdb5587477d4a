"""The arguments of an attack call, brought into one form: the inputs, and what may be done to them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cw_jax.core.arguments import require_count

LATTICE_TOLERANCE = 0.01  # Of one level: far above float rounding, far below any real offset.


class Inputs(struct.PyTreeNode):
    """What differs between rows. `label` is None where the goal is to leave the model's own prediction."""

    x: Any
    label: Any
    confidence: Any
    mask: Any


class Threat(struct.PyTreeNode):
    """What all rows share. `intervals` is one less than the number of levels, and None off a lattice."""

    low: Any
    high: Any
    intervals: Any
    targeted: bool = struct.field(pytree_node=False)
    channel_axis: int | None = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)

    @property
    def work_dtype(self) -> np.dtype:
        return _work_dtype(self.dtype)

    @property
    def model_dtype(self) -> np.dtype:
        return self.dtype if jnp.issubdtype(self.dtype, jnp.floating) else self.work_dtype

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """One input, as the model receives it."""
        return jax.ShapeDtypeStruct(self.low.shape, self.model_dtype)

    def outside(self, x: Any) -> Any:
        """Values that break the bounds. Like the next two, this works on NumPy arrays without touching JAX."""
        # A value on a bound may have been rounded outward where the bound was rounded inward.
        slack = float(jnp.finfo(self.model_dtype).eps) * abs(x) * (self.dtype == self.model_dtype)
        return ~((x + slack >= self.low) & (x - slack <= self.high) & (abs(x) < np.inf))

    def level(self, x: Any) -> Any:
        """Position on the lattice, counted from the low bound."""
        return (x - self.low) * self.intervals / (self.high - self.low + (self.high == self.low))

    def off_lattice(self, x: Any) -> Any:
        spacing = float(jnp.finfo(self.model_dtype).eps) * (abs(x) + abs(self.low))
        tolerance = LATTICE_TOLERANCE + self.level(self.low + spacing) + 4e-7 * self.intervals
        return ~(abs(self.level(x) - self.level(x).round()) <= tolerance)


def as_array(value: Any) -> Any:
    """NumPy for host data, so that describing a call compiles nothing and copies no large array."""
    if isinstance(value, jax.Array):
        return value
    traced = isinstance(value, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if traced else np.asarray(value)


def as_batch(x: Any) -> Any:
    x = as_array(x)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"x must hold floats or integers; got {x.dtype}.")
    if x.ndim == 0 or 0 in x.shape[1:]:
        raise ValueError(f"x must be a batch of inputs, with the batch axis first; got shape {x.shape}.")
    return x


def describe_threat(x: Any, bounds: Any, levels: Any, targeted: bool, channel_axis: Any, norm: str) -> Threat:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    if bounds is None:
        bounds = (0, 255) if dtype == np.uint8 else (0, 1)
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high); got {bounds!r}.")
    low, high = (_broadcast("bounds", bound, x.shape[1:], "one input") for bound in bounds)
    low, high = _representable(low, high, dtype)
    intervals = None
    if levels is not None:
        intervals = as_array(require_count("levels", levels, least=2) - 1).astype(low.dtype)
    elif jnp.issubdtype(dtype, jnp.integer):
        intervals = high - low + (high == low)
    return Threat(low, high, intervals, targeted, _channel_axis(channel_axis, x.shape, norm), dtype)


def describe_inputs(x: Any, labels: Any, confidence: Any, mask: Any, threat: Threat, classes: int) -> Inputs:
    if labels is not None:
        labels = _class_indices("targets" if threat.targeted else "labels", as_array(labels), len(x), classes)
    confidence = _broadcast("confidence", confidence, (len(x),), "the number of inputs").astype(threat.work_dtype)
    if mask is not None:
        mask = _broadcast("mask", as_array(mask).astype(bool), x.shape, "x")
    return Inputs(x, labels, confidence, mask)


def _work_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _broadcast(name: str, value: Any, shape: tuple[int, ...], against: str) -> Any:
    value = as_array(value)
    if value.dtype.kind in "OSU":
        raise TypeError(f"{name} must hold numbers; got {value!r}.")
    if value.ndim > len(shape) or any(
        got not in (1, size) for got, size in zip(value.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {value.shape}, which does not broadcast against {against}, {shape}.")
    return value.__array_namespace__().broadcast_to(value, shape)


def _representable(low: Any, high: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """The bounds rounded inward to values of the input's dtype, so that no result can fall outside them."""
    xp, work = jnp if isinstance(low, jax.Array) or isinstance(high, jax.Array) else np, _work_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        # Beyond this, float32 cannot hold every integer and the points between them.
        least, most = max(np.iinfo(dtype).min, -(2**23)), min(np.iinfo(dtype).max, 2**23)
        return xp.clip(xp.ceil(low.astype(work)), least, most), xp.clip(xp.floor(high.astype(work)), least, most)

    def inward(bound: Any, sign: int) -> Any:
        nearest = bound.astype(dtype)
        beyond = (low < high) & (sign * nearest.astype(work) < sign * bound)
        return xp.where(beyond, xp.nextafter(nearest, xp.asarray(sign * np.inf, dtype)), nearest).astype(work)

    return inward(low, 1), inward(high, -1)


def _class_indices(name: str, labels: Any, count: int, classes: int) -> Any:
    """Integer classes, with -1 for a row that names none."""
    xp = labels.__array_namespace__()
    if labels.dtype.kind in "OSU":
        raise TypeError(f"{name} must be class indices or one-hot rows; got {labels.dtype} values.")
    if labels.shape == (count, classes):
        one_hot = ((labels == 1).sum(1) == 1) & ((labels == 0).sum(1) == classes - 1)
        return xp.where(one_hot, labels.argmax(1), -1).astype(np.int32)
    if labels.shape not in ((), (count,), (count, 1)):
        raise ValueError(
            f"{name} has shape {labels.shape}; for {count} inputs and {classes} classes it must be "
            f"({count},), one-hot ({count}, {classes}), or a single class."
        )
    labels = xp.broadcast_to(labels.reshape(-1), (count,)).astype(np.float32)
    return xp.where((labels == labels.round()) & (abs(labels) < 2**24), labels, -1).astype(np.int32)


def _channel_axis(axis: Any, shape: tuple[int, ...], norm: str) -> int | None:
    """The axis within one input."""
    if axis is None or (axis == "auto" and (norm != "l0" or len(shape) < 4)):
        return None
    if axis == "auto":
        if shape[1] == shape[-1] == 1:
            return None
        if (shape[1] <= 4) == (shape[-1] <= 4):
            raise ValueError(
                f"Cannot tell which axis of shape {shape} holds channels. Pass channel_axis=1, -1 or None."
            )
        axis = 1 if shape[1] <= 4 else -1
    if not isinstance(axis, int | np.integer) or not 0 < abs(int(axis)) < len(shape):
        raise ValueError(f'channel_axis must be "auto", None or an axis of {shape} other than the batch; got {axis!r}.')
    return int(axis) % len(shape) - 1
