"""Passing one input's lanes, such as its restarts and values of c, through the model."""

import dataclasses
import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from cw_jax.core.arithmetic import take

AXIS = "cw_lanes"


@dataclasses.dataclass(frozen=True)
class Lanes:
    capacity: int  # The most that pass through the model together on one device.
    devices: int = 1  # That work on the same input, along the mesh axis `AXIS`.

    def map(self, function: Callable[..., chex.ArrayTree], *lanes: chex.ArrayTree) -> chex.ArrayTree:
        """`vmap`, split between the devices and then into groups that fit."""
        count = len(jax.tree.leaves(lanes)[0])
        groups = math.ceil(count / self.devices / self.capacity)
        if groups == self.devices == 1:
            return jax.vmap(function)(*lanes)
        size = math.ceil(count / self.devices / groups)
        first = jax.lax.axis_index(AXIS) * groups * size if self.devices > 1 else 0
        own = jnp.minimum(first + jnp.arange(groups * size), count - 1).reshape(groups, size)
        outputs = jax.lax.map(lambda group: jax.vmap(function)(*group), take(lanes, own))
        outputs = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), outputs)
        if self.devices > 1:
            outputs = jax.lax.all_gather(outputs, AXIS, tiled=True)
        return take(outputs, slice(count))
