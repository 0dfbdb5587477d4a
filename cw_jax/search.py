"""Searches for c, the weight of the objective against the distance. Each is written for one input."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.arguments import require_count, require_range


class Search(Protocol):
    """Proposes a vector of c, one value per lane, for each of `rounds` descents."""

    @property
    def rounds(self) -> int: ...

    def init(self, guess: jax.Array) -> tuple[jax.Array, Any]:
        """The first values of c and any state, given the attack's estimate of a good c."""

    def update(self, state: Any, c: jax.Array, succeeded: jax.Array) -> tuple[jax.Array, Any]:
        """The next values of c and state, given which of the last values fooled the model."""


class Fixed(struct.PyTreeNode):
    c: Any
    rounds: int

    def init(self, guess: jax.Array) -> tuple[jax.Array, None]:
        return jnp.ravel(jnp.asarray(self.c, guess.dtype)), None

    def update(self, state: None, c: jax.Array, succeeded: jax.Array) -> tuple[jax.Array, None]:
        return c, state


class Bracket(struct.PyTreeNode):
    """Narrows the interval between the largest c that failed and the smallest that succeeded."""

    rounds: int
    first: float | None
    factor: float
    width: int = struct.field(pytree_node=False)
    geometric: bool = struct.field(pytree_node=False)

    def init(self, guess: jax.Array) -> tuple[jax.Array, Any]:
        centre = guess if self.first is None else self.first
        c = centre * self.factor ** (jnp.arange(self.width, dtype=guess.dtype) - (self.width - 1) / 2)
        return c, (jnp.zeros_like(guess), jnp.full_like(guess, jnp.inf))

    def update(self, state: Any, c: jax.Array, succeeded: jax.Array) -> tuple[jax.Array, Any]:
        high = jnp.min(c, where=succeeded, initial=state[1])
        low = jnp.max(c, where=~succeeded & (c < high), initial=state[0])
        lane = jnp.arange(1, self.width + 1, dtype=c.dtype)
        share = lane / (self.width + 1)
        if self.geometric:
            inside = jnp.where(low > 0, low * (high / low) ** share, high / self.factor ** lane[::-1])
        else:
            inside = low + (high - low) * share
        beyond = jnp.minimum(low * self.factor**lane, jnp.finfo(c.dtype).max ** 0.5)
        return jnp.where(jnp.isfinite(high), inside, beyond), (low, high)


def fixed(c: Any, rounds: int = 1) -> Search:
    """Use this c, or each of these values in a lane of its own."""
    require_range("c", c, 0)
    return Fixed(c, require_count("rounds", rounds))


def bisection(rounds: int = 6, *, first: float | None = None, factor: float = 4.0, geometric: bool = True) -> Search:
    """One c per round: move by `factor` until success and failure are both seen, then bisect.

    `first` defaults to the attack's estimate for each input. The midpoint is `geometric`, or else arithmetic.
    """
    return _bracket(rounds, first, factor, 1, geometric)


def parallel(width: int = 8, rounds: int = 2, *, first: float | None = None, factor: float = 2.0) -> Search:
    """`width` values of c per round, at first `factor` apart around `first`, then spread over the bracket."""
    return _bracket(rounds, first, factor, require_count("width", width), True)


def _bracket(rounds: int, first: float | None, factor: float, width: int, geometric: bool) -> Search:
    if first is not None:
        require_range("first", first, 0)
    require_range("factor", factor, 1)
    return Bracket(require_count("rounds", rounds), first, factor, width, geometric)
