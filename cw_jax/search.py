"""Searches for c, the weight of the objective against the distance. Each is written for one input."""

from typing import Protocol

import chex
import jax
import jax.numpy as jnp
from flax import struct
from numpy.typing import ArrayLike

from cw_jax.core.arguments import require_count, require_range

__all__ = ["Search", "bisection", "fixed", "parallel"]


class Search(Protocol):
    """Proposes a vector of c, one value per lane, for each of `rounds` descents.

    Any object with `rounds`, `init` and `update` is a search. It need not be a subclass.
    """

    @property
    def rounds(self) -> int:
        """The number of descents."""

    def init(self, guess: jax.Array) -> tuple[jax.Array, chex.ArrayTree]:
        """Start on one input.

        Args:
            guess: The attack's estimate of a good c.

        Returns:
            The first values of c, and a state: any pytree of arrays, or None.

        Example:
            >>> c, state = cw.search.bisection().init(jnp.float32(3))
            >>> c.tolist()
            [3.0]
        """

    def update(self, state: chex.ArrayTree, c: jax.Array, succeeded: jax.Array) -> tuple[jax.Array, chex.ArrayTree]:
        """Choose the values for the next round.

        Args:
            state: From `init`, or from the last update.
            c: The values that were just tried.
            succeeded: Which of them fooled the model.

        Returns:
            The next values of c, as many as before, and the next state.

        Example:
            >>> search = cw.search.bisection(factor=10.0)
            >>> c, state = search.init(jnp.float32(3))
            >>> c, state = search.update(state, c, jnp.array([False]))
            >>> round(float(c[0]))
            30
        """


class Fixed(struct.PyTreeNode):
    c: ArrayLike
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

    def init(self, guess: jax.Array) -> tuple[jax.Array, chex.ArrayTree]:
        centre = guess if self.first is None else self.first
        c = centre * self.factor ** (jnp.arange(self.width, dtype=guess.dtype) - (self.width - 1) / 2)
        return c, (jnp.zeros_like(guess), jnp.full_like(guess, jnp.inf))

    def update(self, state: chex.ArrayTree, c: jax.Array, succeeded: jax.Array) -> tuple[jax.Array, chex.ArrayTree]:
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


def fixed(c: ArrayLike, rounds: int = 1) -> Search:
    """Use the same c in every round.

    Args:
        c: A positive number, or several, each for a lane of its own.
        rounds: The number of descents.

    Returns:
        The search.

    Example:
        >>> c, state = cw.search.fixed([0.5, 2.0]).init(jnp.float32(3))
        >>> c.tolist()
        [0.5, 2.0]
    """
    require_range("c", c, 0)
    return Fixed(c, require_count("rounds", rounds))


def bisection(rounds: int = 6, *, first: float | None = None, factor: float = 4.0, geometric: bool = True) -> Search:
    """One c per round: move by `factor` until success and failure are both seen, then bisect.

    Args:
        rounds: The number of descents.
        first: The first c. By default, the attack's estimate for each input.
        factor: Above 1. It multiplies c after a failure, and divides it after a success.
        geometric: Whether the midpoint is geometric. If not, it is arithmetic, and a success with no failure
            before it halves c.

    Returns:
        The search.

    Example:
        >>> search = cw.search.bisection(factor=4.0)
        >>> c, state = search.init(jnp.float32(1))
        >>> for _ in range(4):
        ...     print(round(float(c[0])))
        ...     c, state = search.update(state, c, succeeded=c > 5)
        1
        4
        16
        8
    """
    return _bracket(rounds, first, factor, 1, geometric)


def parallel(width: int = 8, rounds: int = 2, *, first: float | None = None, factor: float = 2.0) -> Search:
    """Several values of c per round: at first `factor` apart around `first`, then spread over the bracket.

    Args:
        width: The number of values in one round, each in a lane of its own.
        rounds: The number of descents in each lane.
        first: The centre of the first values. By default, the attack's estimate for each input.
        factor: Above 1. The ratio between neighbouring values, until success and failure are both seen.

    Returns:
        The search.

    Example:
        >>> c, state = cw.search.parallel(width=3).init(jnp.float32(1))
        >>> [round(value, 3) for value in c.tolist()]
        [0.5, 1.0, 2.0]
    """
    return _bracket(rounds, first, factor, require_count("width", width), True)


def _bracket(rounds: int, first: float | None, factor: float, width: int, geometric: bool) -> Search:
    if first is not None:
        require_range("first", first, 0)
    require_range("factor", factor, 1)
    return Bracket(require_count("rounds", rounds), first, factor, width, geometric)
