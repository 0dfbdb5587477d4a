"""Values that depend on the model's input, and what an interpreter knows of them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cw_jax._jaxpr.context import is_traced


class History(NamedTuple):
    """What lies between the input and a value, along the paths that a gradient can take."""

    steps: frozenset[str] = frozenset()
    past_weights: bool = False
    lending: bool = False  # It is part of the backward function of a `bpda`.
    gain: Any = 1.0  # The product of the scalar factors since the last weights. It may be traced.

    @classmethod
    def of(cls, items: Iterable[Any]) -> "History":
        histories = [item.history for item in items if isinstance(item, Varying)] or [cls()]
        steps, past_weights, lending, gains = zip(*histories, strict=True)
        return cls(frozenset().union(*steps), any(past_weights), any(lending), largest(*gains))


class Varying(NamedTuple):
    value: Any
    history: History = History()
    # Integers and booleans carry no gradient in JAX, so they travel with a float of about their value that does.
    relaxation: Any = None
    choice: Any = None  # For the result of an argmax: a soft weight for each index, along a new first axis.
    is_peak: bool = False  # The maximum that a softmax subtracts, whose gradient is rightly stopped.
    # For a comparison, its two sides. For a value clipped on one side, what was clipped, the limit and the primitive.
    sides: tuple[Any, ...] = ()


def plain(item: Any) -> Any:
    return item.value if isinstance(item, Varying) else item


def is_float(value: Any) -> bool:
    """Floats of 8 bits or fewer do not count: a gradient would be rounded away in them."""
    dtype = value.dtype if hasattr(value, "dtype") else jnp.result_type(value)
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and dtype.itemsize > 1


def is_varying_float(item: Any) -> bool:
    return isinstance(item, Varying) and is_float(item.value)


def is_relaxed(item: Any) -> bool:
    return isinstance(item, Varying) and item.relaxation is not None


def is_scalar(item: Any) -> bool:
    return not isinstance(item, Varying) and jnp.ndim(item) == 0


def largest(*numbers: Any) -> Any:
    """Known while tracing, if the numbers are."""
    return jax.lax.stop_gradient(jnp.array(numbers).max()) if is_traced(numbers) else max(numbers)
