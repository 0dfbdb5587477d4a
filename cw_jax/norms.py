"""The size of a change to one input: four built-in norms, and the class from which to make another."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.arithmetic import ratio

__all__ = ["Norm", "l0", "l1", "l2", "linf"]

Path = Callable[[jax.Array], jax.Array]

BUDGET_SLACK = 1e-5  # A distance of 8/255 may be a few roundings above the budget 8/255.
FEW_CHANNELS = 4  # Adding this many slices is far faster than a reduction over so short an axis.


class Norm(struct.PyTreeNode):
    """A measure of a change δ, which has the shape of one input.

    To make your own, give a subclass a `name` and a `distance`. Its fields are its settings, as in a dataclass.

    Example:
        >>> class ElasticNet(cw.Norm):
        ...     name = "elastic net"
        ...     beta: float = 0.5
        ...
        ...     def distance(self, delta):
        ...         return jnp.sqrt(jnp.sum(delta**2)) + self.beta * jnp.sum(jnp.abs(delta))
        >>> float(ElasticNet().distance(jnp.array([3.0, -4.0])))
        8.5
    """

    name: ClassVar[str] = ""
    counts_pixels: ClassVar[bool] = False  # If so, distances are whole numbers, and the least is 1.
    halvings: ClassVar[int] = 16  # Enough to find a point on `path`, before a last linear interpolation.

    def distance(self, delta: jax.Array) -> jax.Array:
        """The size of a change.

        Args:
            delta: The change to one input.

        Returns:
            A scalar, which is 0 for no change and positive for any other.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method distance(self, delta).")

    def proximal(self, delta: jax.Array, weight: jax.Array) -> jax.Array:
        """The proximal operator, with which `minimal` shrinks its steps. The default is a gradient step.

        Args:
            delta: The change to shrink.
            weight: How strongly to shrink it, from 0 upward.

        Returns:
            The z that minimises ½‖z − delta‖₂² + weight · distance(z).
        """
        shrunk = delta - weight * jax.grad(self.distance)(delta)
        return jnp.where(jnp.sign(shrunk) == jnp.sign(delta), shrunk, 0)

    def penalty(self, delta: jax.Array) -> jax.Array:
        """What the paper's descent adds to c·f.

        Args:
            delta: The change to one input.

        Returns:
            A scalar that grows with the distance. The default is its square.
        """
        return self.distance(delta) ** 2

    def shrinking_path(
        self, proposal: jax.Array, low: jax.Array, high: jax.Array, depth: jax.Array, noise: jax.Array
    ) -> Path:
        """The proximal operator inside a box: from at most exp(−depth) of `proposal` at 0, to all of it at 1."""
        proposal = jnp.where(jnp.clip(proposal, low, high) != 0, proposal, 0)
        unit = ratio(proposal, largest := linf.distance(proposal))
        typical = largest * ratio(jnp.sum(unit**2), self.distance(unit))
        return lambda t: jnp.clip(self.proximal(proposal, typical * (1 - t) / jnp.maximum(t, 1e-6)), low, high)

    def step_unit(self, delta: jax.Array, direction: jax.Array, movable: jax.Array) -> jax.Array:
        """The multiple of `direction` that is about as large as `delta`. `movable` is its part that the box allows."""
        return ratio(linf.distance(delta), linf.distance(movable))

    def with_channel_axis(self, axis: int | None) -> "Norm":
        return self


class L2(Norm):
    name = "l2"
    halvings = 5

    def distance(self, delta: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(delta**2))

    def penalty(self, delta: jax.Array) -> jax.Array:
        return jnp.sum(delta**2)

    def shrinking_path(
        self, proposal: jax.Array, low: jax.Array, high: jax.Array, depth: jax.Array, noise: jax.Array
    ) -> Path:
        return lambda t: jnp.clip(proposal * jnp.exp((t - 1) * depth), low, high)

    def step_unit(self, delta: jax.Array, direction: jax.Array, movable: jax.Array) -> jax.Array:
        return ratio(self.distance(delta), self.distance(movable))


class Linf(Norm):
    name = "linf"
    halvings = 8

    def distance(self, delta: jax.Array) -> jax.Array:
        return jnp.max(jnp.abs(delta))

    def shrinking_path(
        self, proposal: jax.Array, low: jax.Array, high: jax.Array, depth: jax.Array, noise: jax.Array
    ) -> Path:
        radius = self.distance(clipped := jnp.clip(proposal, low, high))
        return lambda t: jnp.clip(clipped, -radius * jnp.exp((t - 1) * depth), radius * jnp.exp((t - 1) * depth))

    def step_unit(self, delta: jax.Array, direction: jax.Array, movable: jax.Array) -> jax.Array:
        return ratio(self.distance(delta), jnp.sqrt(jnp.mean(direction**2)))


class L1(Norm):
    name = "l1"
    halvings = 14

    def distance(self, delta: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(delta))

    def shrinking_path(
        self, proposal: jax.Array, low: jax.Array, high: jax.Array, depth: jax.Array, noise: jax.Array
    ) -> Path:
        top = jnp.max(jnp.abs(proposal), where=jnp.clip(proposal, low, high) != 0, initial=0)
        return lambda t: jnp.clip(proposal - jnp.clip(proposal, (t - 1) * top, (1 - t) * top), low, high)


class L0(Norm):
    """The number of pixels changed. Values along `channel_axis` are one pixel."""

    name = "l0"
    counts_pixels = True
    halvings = 14

    channel_axis: int | None = struct.field(pytree_node=False, default=None)

    def distance(self, delta: jax.Array) -> jax.Array:
        return jnp.sum(self.changed(delta), dtype=delta.dtype)

    def penalty(self, delta: jax.Array) -> jax.Array:
        return l2.penalty(delta)

    def changed(self, delta: jax.Array) -> jax.Array:
        return self.per_pixel(jnp.abs(delta)) > 0

    def per_pixel(self, values: jax.Array) -> jax.Array:
        """Sum over the channels, keeping the axis so that the result broadcasts against the input."""
        if self.channel_axis is None:
            return values
        if (channels := values.shape[self.channel_axis]) > FEW_CHANNELS:
            return values.sum(self.channel_axis, keepdims=True)
        return functools.reduce(jnp.add, jnp.split(values, channels, self.channel_axis))

    def shrinking_path(
        self, proposal: jax.Array, low: jax.Array, high: jax.Array, depth: jax.Array, noise: jax.Array
    ) -> Path:
        clipped = jnp.clip(proposal, low, high)
        # How much nearer the proposal a pixel gets by being kept. The noise breaks ties.
        worth = self.per_pixel(clipped * (2 * proposal - clipped) * (1 + 0.01 * noise))
        top = jnp.max(worth)
        return lambda t: jnp.where(worth > (1 - t) ** 2 * top, clipped, 0)

    def with_channel_axis(self, axis: int | None) -> "L0":
        return self.replace(channel_axis=axis)


l2 = L2()
"""The Euclidean length of the change. Each built-in norm can also be given by its name, such as "l2"."""

linf = Linf()
"""The largest change to any one value."""

l1 = L1()
"""The sum of the sizes of all changes."""

l0 = L0()
"""The number of pixels changed."""

BUILT_IN: dict[str, Norm] = {norm.name: norm for norm in (l2, linf, l1, l0)}
NAMES = {"l2": "L2", "linf": "Linf", "l1": "L1", "l0": "L0"}


def fits(distance: jax.Array, budget: float | jax.Array) -> jax.Array:
    return distance <= budget * (1 + BUDGET_SLACK)


def title(name: str) -> str:
    """For printed text, which not every terminal can show beyond ASCII."""
    return NAMES.get(name, name)


def typeset(name: str) -> str:
    """For pictures and web pages."""
    return "L∞" if name == linf.name else title(name)


def is_built_in(norm: object) -> bool:
    return type(norm) in (L2, Linf, L1, L0)


def as_argument(norm: Norm) -> "str | Norm":
    """The norm as a user gives it: a built-in one by its name."""
    return norm.name if is_built_in(norm) else norm


def resolve(norm: "str | Norm") -> Norm:
    """The norm that a user's argument stands for."""
    if not isinstance(norm, Norm):
        if not (isinstance(norm, str) and norm in BUILT_IN):
            raise ValueError(f"norm must be one of {', '.join(map(repr, BUILT_IN))}, or a cw.Norm; got {norm!r}.")
        return BUILT_IN[norm]
    # The name becomes that of a file in a report.
    plain = norm.name.replace(" ", "").replace("-", "").replace("_", "").isalnum()
    if not is_built_in(norm) and (not plain or norm.name.lower() in BUILT_IN):
        raise ValueError(
            f"{type(norm).__name__} needs a name of its own, of letters, digits, spaces, - and _; got {norm.name!r}."
        )
    return norm
