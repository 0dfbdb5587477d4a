"""Features that differ: in what a change to each costs, in their levels, and in one-hot groups.

The search then runs on weights · x, where every norm is the plain one, and each point that it tries is a valid row.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cw_jax.core.arithmetic import ratio

NO_GROUP = -1


class Table(struct.PyTreeNode):
    """Its arrays have the shape of one input."""

    weights: chex.Array
    low: chex.Array  # The bounds of the features that have levels, and 0 and 1 for the others.
    high: chex.Array
    intervals: chex.Array  # One less than the number of levels, and 0 for a continuous feature.
    group: chex.Array
    groups: int = struct.field(pytree_node=False)
    weighted: bool = struct.field(pytree_node=False)
    discrete: bool = struct.field(pytree_node=False)  # Some feature has levels.

    def laid_out(self, arrange: Callable[[jax.Array], jax.Array]) -> "Table":
        return jax.tree.map(lambda leaf: arrange(jnp.asarray(leaf)), self)

    @property
    def spacing(self) -> jax.Array:
        """Between a feature's levels, in the search's units. It is 0 if there are none."""
        return ratio(self.weights * (self.high - self.low), self.intervals)

    @property
    def members(self) -> chex.Array:
        """For each group, a mask of its features."""
        return self.group == np.arange(self.groups).reshape(-1, *[1] * self.group.ndim)

    def over_group(self, reduce: Callable[..., jax.Array], values: jax.Array, initial: float) -> jax.Array:
        """For each feature, the sum or maximum of the values in its group. It is 0 outside the groups."""
        axes = tuple(range(1, values.ndim + 1))
        reduced = reduce(jnp.where(self.members, values, initial), axes, keepdims=True)
        return jnp.where(self.members, reduced, 0).sum(0)

    def not_one_hot(self, x: chex.Array) -> chex.Array:
        """For a batch, in NumPy or JAX: which groups of each row do not hold exactly one 1."""
        return (x.reshape(len(x), 1, -1).round() * self.members.reshape(self.groups, -1)).sum(2) != 1

    def given(self, point: jax.Array, x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        """A valid point of the search in the user's units, with the gradient of the moves that keep a row valid."""
        origin = jnp.round(ratio(x - self.low, self.high - self.low) * self.intervals)
        moves = jnp.round(ratio(point - self.weights * x, self.spacing))
        level = self.low + (self.high - self.low) * (origin + moves) / jnp.maximum(self.intervals, 1)
        unmoved = jnp.where(self.intervals > 0, moves == 0, point == self.weights * x)
        row = jnp.where(unmoved, x, jnp.clip(jnp.where(self.intervals > 0, level, point / self.weights), low, high))
        change = (point - jax.lax.stop_gradient(point)) / self.weights
        if self.groups:
            change -= ratio(self.over_group(jnp.sum, change, 0), self.over_group(jnp.sum, jnp.ones_like(x), 0) + 1e-9)
        return jax.lax.stop_gradient(row) + change


class Changes(NamedTuple):
    """The valid changes to one row, in the search's units. `low` and `high` bound them."""

    table: Table
    x: jax.Array
    low: jax.Array
    high: jax.Array

    def nearest(self, delta: jax.Array) -> jax.Array:
        """A group goes to its largest feature. On a tie it leaves its own, so that raising one feature is enough."""
        return self.rounded(delta, jnp.full_like(delta, 0.5))

    def rounded(self, delta: jax.Array, chance: jax.Array) -> jax.Array:
        """Each feature goes up a level, and each group switches, if its share of the way there is at least `chance`."""
        table, spacing = self.table, self.table.spacing
        levels = jnp.ceil(ratio(delta, spacing) - chance)
        levels = jnp.clip(levels, jnp.round(ratio(self.low, spacing)), jnp.round(ratio(self.high, spacing)))
        rounded = jnp.where(table.intervals > 0, levels * spacing, delta)
        if not table.groups:
            return rounded
        switch = self._switch(delta)
        share = table.over_group(jnp.sum, switch * delta / table.weights, 0) / 2
        rises = table.over_group(jnp.max, jnp.where(switch > 0, delta, 0), 0) > 0
        switches = rises & (share >= table.over_group(jnp.sum, self._own * chance, 0))
        return jnp.where(table.group == NO_GROUP, rounded, switches * switch * table.weights)

    def along_switches(self, delta: jax.Array) -> jax.Array:
        """The nearest change in which each group only moves toward one other feature."""
        table = self.table
        if not table.groups:
            return delta
        step = self._switch(delta) * table.weights
        share = ratio(table.over_group(jnp.sum, step * delta, 0), table.over_group(jnp.sum, step**2, 0))
        return jnp.where(table.group == NO_GROUP, delta, jnp.maximum(share, 0) * step)

    @property
    def _own(self) -> jax.Array:
        return (self.table.group != NO_GROUP) & (self.x > self.table.weights / 2)

    def _switch(self, delta: jax.Array) -> jax.Array:
        """−1 at each group's own feature and 1 at the other that gains most, where the box allows both."""
        table, half = self.table, self.table.weights / 2
        leaves = table.over_group(jnp.sum, self._own & (self.low < -half), 0) > 0
        allowed = leaves & ~self._own & (self.high > half)
        gain = jnp.where(allowed, delta / table.weights, -jnp.inf)
        leading = allowed & (gain == table.over_group(jnp.max, gain, -jnp.inf))
        place = leading * jnp.arange(delta.size, 0, -1).reshape(delta.shape)
        first = leading & (place == table.over_group(jnp.max, place, 0))
        return first.astype(delta.dtype) - self._own * table.over_group(jnp.sum, first, 0)
