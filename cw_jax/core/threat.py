"""The arguments of an attack call, brought into one form: the inputs, and what may be done to them."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from cw_jax._jaxpr.context import is_traced
from cw_jax.core.arguments import on_host, require_count
from cw_jax.core.features import Groups, describe_table
from cw_jax.core.table import Table
from cw_jax.goals import Goal

Bounds = tuple[ArrayLike, ArrayLike]

BRIGHTEST = 255  # In an 8-bit image.
COARSEST = 0.01  # Of a feature's range: the most that float32 may round a float64 input by.
LATTICE_TOLERANCE = 0.01  # Of one level: far above float rounding, far below any real offset.


class Inputs(struct.PyTreeNode):
    """What differs between rows. `label` is None where the goal is to leave the model's own prediction."""

    x: chex.Array
    label: chex.Array
    confidence: chex.Array
    mask: chex.Array
    context: tuple[Any, ...] = ()  # The model's arguments after x: none, or one pytree.
    start: chex.Array | None = None


class Sample(NamedTuple):
    """One input and its bounds. Any of them may be traced by the user's `jit`."""

    x: chex.Array
    low: chex.Array
    high: chex.Array
    context: tuple[Any, ...]


class Threat(struct.PyTreeNode):
    """What all rows share."""

    low: chex.Array
    high: chex.Array
    intervals: chex.Array  # One less than the number of levels, and None off a lattice or with a table.
    goal: Goal  # With no label or confidence.
    dtype: np.dtype = struct.field(pytree_node=False)
    narrowed: bool = struct.field(pytree_node=False)  # The user's x is float64, and JAX holds it as float32.
    table: Table | None = None

    @property
    def integer(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.integer))

    @property
    def work_dtype(self) -> np.dtype:
        return _work_dtype(self.dtype)

    @property
    def model_dtype(self) -> np.dtype:
        return self.work_dtype if self.integer else self.dtype

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """One input, as the model receives it."""
        return jax.ShapeDtypeStruct(self.low.shape, self.model_dtype)

    @property
    def has_valid_rows(self) -> bool:
        """Whether a table allows only some of the points in the box."""
        return self.table is not None and self.table.discrete

    @property
    def box(self) -> tuple[chex.Array, chex.Array]:
        return self.weighted(self.low), self.weighted(self.high)

    @property
    def lattice(self) -> "Threat | None":
        """These features' levels, wherever they are kept. Those that are continuous lie from 0 to 1 in it."""
        if self.table is None or not self.table.discrete:
            return None if self.intervals is None else self
        return self.replace(low=self.table.low, high=self.table.high, intervals=self.table.intervals.clip(1))

    def weighted(self, x: chex.Array) -> chex.Array:
        """In the units of the search."""
        return x if self.table is None else self.table.weights * x

    def outside(self, x: chex.Array) -> chex.Array:
        """Values that break the bounds. Like the next two, this works on NumPy arrays without touching JAX."""
        # A value on a bound may have been rounded outward where the bound was rounded inward.
        slack = float(jnp.finfo(self.model_dtype).eps) * abs(x) * (not self.integer)
        return ~((x + slack >= self.low) & (x - slack <= self.high) & (abs(x) < np.inf))

    def level(self, x: chex.Array) -> chex.Array:
        """Position on the lattice, counted from the low bound."""
        return (x - self.low) / ((self.high - self.low + (self.high == self.low)) / self.intervals)

    def off_lattice(self, x: chex.Array) -> chex.Array:
        spacing = float(jnp.finfo(self.model_dtype).eps) * (abs(x) + abs(self.low))
        tolerance = LATTICE_TOLERANCE + self.level(self.low + spacing) + 4e-7 * self.intervals
        has_levels = True if self.table is None else self.table.intervals > 0
        return ~(abs(self.level(x) - self.level(x).round()) <= tolerance) & has_levels

    def sample(self, x: chex.Array, context: tuple[Any, ...]) -> Sample:
        """One input that is inside the bounds."""
        xp = np if isinstance(x, np.ndarray) and not is_traced(self) else jnp
        first = xp.asarray(x[0] if len(x) else xp.zeros(x.shape[1:]), self.work_dtype)
        first = xp.clip(xp.nan_to_num(first), xp.asarray(self.low), xp.asarray(self.high))
        own = jax.tree.map(lambda rows: rows[0] if len(rows) else np.zeros(rows.shape[1:], rows.dtype), context)
        return Sample(first, self.low, self.high, own)

    def returned(self, point: jax.Array) -> jax.Array:
        """The point as the user gets it back."""
        # Without the barrier, XLA may drop a cast that is followed by a cast back.
        return jax.lax.optimization_barrier((jnp.round(point) if self.integer else point).astype(self.dtype))


def as_array(value: ArrayLike) -> chex.Array:
    """NumPy for host data, so that describing a call compiles nothing and copies no large array."""
    if isinstance(value, jax.Array | np.memmap):
        return value
    value = on_host(value) if hasattr(value, "detach") or hasattr(value, "columns") else value
    traced = isinstance(value, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if traced else np.asarray(value)


def as_batch(values: ArrayLike) -> chex.Array:
    x = as_array(values)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"x must hold floats or integers; got {x.dtype}.")
    if x.ndim == 0 or 0 in x.shape[1:]:
        raise ValueError(f"x must be a batch of inputs, with the batch axis first; got shape {x.shape}.")
    return x


def describe_threat(
    x: chex.Array, bounds: Bounds | None, levels: Any, one_hot: Groups | None, weights: ArrayLike | None, goal: Goal
) -> Threat:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    if bounds is None:
        bounds = (0, BRIGHTEST) if dtype == np.uint8 else (0, 1)
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high); got {bounds!r}.")
    low, high = (_broadcast("bounds", bound, x.shape[1:], "one input") for bound in bounds)
    if (narrowed := x.dtype == np.float64 != dtype) and not is_traced((low, high)):
        _require_resolution(np.asarray(low, np.float64), np.asarray(high, np.float64))
    low, high = representable(low, high, dtype)
    if one_hot is not None or weights is not None or np.ndim(levels):
        levels = _broadcast("levels", 0 if levels is None else levels, x.shape[1:], "one input")
        weights = None if weights is None else _broadcast("weights", weights, x.shape[1:], "one input")
        low, high, table = describe_table(low, high, jnp.issubdtype(dtype, jnp.integer), levels, one_hot, weights)
        return Threat(low, high, None, goal, dtype, narrowed, table)
    intervals = None
    if levels is not None:
        intervals = as_array(require_count("levels", levels, least=2) - 1).astype(low.dtype)
    elif jnp.issubdtype(dtype, jnp.integer):
        intervals = high - low + (high == low)
    return Threat(low, high, intervals, goal, dtype, narrowed)


def describe_inputs(
    x: chex.Array, confidence: ArrayLike, mask: ArrayLike | None, context: Any, start: Any, threat: Threat
) -> Inputs:
    """With no labels, which can be read only once the model is known."""
    confidence = _broadcast("confidence", confidence, (len(x),), "the number of inputs").astype(threat.work_dtype)
    if mask is not None:
        mask = _broadcast("mask", as_array(mask).astype(bool), x.shape, "x")
    if start is not None and ((start := as_array(start)).shape != x.shape or start.dtype.kind in "OSU"):
        raise ValueError(f"start must hold numbers in the shape of x, {x.shape}; got {start.dtype} of {start.shape}.")

    def rows(leaf: Any) -> chex.Array:
        if (leaf := as_array(leaf)).shape[:1] != (len(x),) or leaf.dtype.kind in "OSU":
            raise ValueError(
                f"Each array in context must hold numbers, with a row for each of the {len(x)} inputs; got "
                f"{leaf.dtype} of shape {leaf.shape}."
            )
        return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))

    context = () if context is None else (jax.tree.map(rows, context, is_leaf=_is_list_of_numbers),)
    return Inputs(x, None, confidence, mask, context, start)


def _is_list_of_numbers(node: object) -> bool:
    return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))


def _require_resolution(low: np.ndarray, high: np.ndarray) -> None:
    nearest_zero = np.abs(np.clip(0, low, high))
    if (coarse := (high > low) & (nearest_zero * np.finfo(np.float32).eps > COARSEST * (high - low))).any():
        raise ValueError(
            f"JAX holds these float64 inputs as float32, which is too coarse for so narrow a range near "
            f'{low[coarse][0]:g}. Subtract the offset, or call jax.config.update("jax_enable_x64", True).'
        )


def _work_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _broadcast(name: str, value: chex.Array, shape: tuple[int, ...], against: str) -> chex.Array:
    value = as_array(value)
    if value.dtype.kind in "OSU":
        raise TypeError(f"{name} must hold numbers; got {value!r}.")
    if value.ndim > len(shape) or any(
        got not in (1, size) for got, size in zip(value.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {value.shape}, which does not broadcast against {against}, {shape}.")
    return value.__array_namespace__().broadcast_to(value, shape)


def representable(low: chex.Array, high: chex.Array, dtype: np.dtype) -> tuple[chex.Array, chex.Array]:
    """The bounds rounded inward to values of the input's dtype, so that no result can fall outside them."""
    xp, work = jnp if isinstance(low, jax.Array) or isinstance(high, jax.Array) else np, _work_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        # Beyond this, float32 cannot hold every integer and the points between them.
        least, most = max(np.iinfo(dtype).min, -(2**23)), min(np.iinfo(dtype).max, 2**23)
        return xp.clip(xp.ceil(low.astype(work)), least, most), xp.clip(xp.floor(high.astype(work)), least, most)

    def inward(bound: chex.Array, sign: int) -> chex.Array:
        nearest = bound.astype(dtype)
        beyond = (low < high) & (sign * nearest.astype(work) < sign * bound)
        return xp.where(beyond, xp.nextafter(nearest, xp.asarray(sign * np.inf, dtype)), nearest).astype(work)

    return inward(low, 1), inward(high, -1)


def find_channel_axis(axis: int | str | None, shape: tuple[int, ...], needed: bool) -> int | None:
    """The axis within one input, given the user's argument and the shape of the batch."""
    if axis is None or (axis == "auto" and (not needed or len(shape) < 4)):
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
