"""Arithmetic on bounded values, in logarithms, so that a probability that rounds to 0 or 1 still has a slope."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cw_jax._jaxpr.marks import constant

LOG_ZERO = -1e30  # With -inf, gradients would be NaN.
NEGLIGIBLE = 2e-3  # The largest constant that is taken to be only a guard against log(0).


class Bounded(NamedTuple):
    """The value low + exp(above), which is also high − exp(below). The bounds are known while tracing."""

    low: np.ndarray
    high: np.ndarray
    above: jax.Array
    below: jax.Array  # Means nothing where `high` is infinite.

    @classmethod
    def fixed(cls, value: np.ndarray) -> "Bounded":
        nothing = jnp.full(value.shape, LOG_ZERO, jnp.float32)
        return cls(value.astype(float), value.astype(float), nothing, nothing)

    @classmethod
    def positive(cls, logarithm: jax.Array) -> "Bounded":
        return cls(np.zeros(logarithm.shape), np.full(logarithm.shape, np.inf), logarithm, jnp.zeros_like(logarithm))

    @classmethod
    def share(cls, part: jax.Array, rest: jax.Array) -> "Bounded":
        """part / (part + rest), from their logarithms."""
        odds = part - rest
        return cls(np.zeros(odds.shape), np.ones(odds.shape), jax.nn.log_sigmoid(odds), jax.nn.log_sigmoid(-odds))

    def plus(self, other: "Bounded") -> "Bounded":
        above, below = jnp.logaddexp(self.above, other.above), jnp.logaddexp(self.below, other.below)
        return Bounded(self.low + other.low, self.high + other.high, above, below)

    def times(self, factor: np.ndarray | float) -> "Bounded":
        factor = np.asarray(factor, float)
        low, high = np.sort([factor * np.where(factor == 0, 0, end) for end in (self.low, self.high)], 0)
        above, below = jnp.where(factor < 0, self.below, self.above), jnp.where(factor < 0, self.above, self.below)
        return Bounded(low, high, above + (size := _log(np.abs(factor)).astype(above.dtype)), below + size)

    def summed(self, axes: tuple[int, ...]) -> "Bounded":
        above, below = jax.nn.logsumexp(self.above, axes), jax.nn.logsumexp(self.below, axes)
        return Bounded(self.low.sum(axes), self.high.sum(axes), above, below)

    def logarithm(self) -> jax.Array | None:
        """None if the value can be negative."""
        if (self.low < -NEGLIGIBLE).any():
            return None
        return jnp.logaddexp(self.above, _log(self.low).astype(self.above.dtype))

    def spans(self, total: float) -> bool:
        """Whether the value runs from 0 to `total`."""
        return bool(np.abs([self.low, self.high - total]).max() <= NEGLIGIBLE * total)


def others(logarithms: jax.Array, axis: int) -> jax.Array:
    """For each entry, the logarithm of the sum of all the others along an axis."""
    places = jax.lax.broadcasted_iota(int, logarithms.shape, axis)
    largest = places == jnp.argmax(constant(logarithms), axis, keepdims=True)
    total, smaller = jax.nn.logsumexp(logarithms, axis, keepdims=True), jnp.where(largest, LOG_ZERO, logarithms)
    # Only taking the largest from the total could cancel.
    remainder = total + jnp.log1p(-jnp.exp(smaller - total))
    return jnp.where(largest, jax.nn.logsumexp(smaller, axis, keepdims=True), remainder)


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(values, out=np.full(values.shape, LOG_ZERO), where=values > 0)
