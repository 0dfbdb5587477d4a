"""Where lanes run: how many at a time, and on which devices."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from cw_jax.models.classifier import Classifier

INPUTS, LANES = "cw_inputs", "cw_lanes"
CPU_CACHE_VALUES = 100_000  # The largest activation of all lanes together should stay in one core's cache.
CPU_MOST_LANES = 64
ACCELERATOR_BYTES = 2**34  # Assumed of a device that does not say.
BYTES_PER_ACTIVATION = 16  # A float32 value and its gradient, in half of the memory.
ACCELERATOR_MOST_LANES = 2048
SHARING_COST = 1.25  # Devices that share one input exchange their lanes at every step.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh, if there is one, has two axes. Devices along the second work on the same inputs and split the lanes."""

    slots: int = 1  # Inputs that one device steps together.
    capacity: int = 1  # The most lanes that pass through the model together there.
    mesh: Mesh | AbstractMesh | None = None

    @classmethod
    def fit(cls, model: Classifier, lanes: int, divisible: bool, count: int, devices: Any) -> "Layout":
        """For `count` inputs of `lanes` lanes each. `devices` is None, or a mesh of any shape."""
        mesh = None if devices is None else _arranged(devices, count, lanes if divisible else 1)
        layout = cls(1, best_lanes(model, mesh), mesh)
        return layout.filled(lanes, math.ceil(count / layout.shards))

    def filled(self, lanes: int, most_slots: int) -> "Layout":
        """With as many slots as fit, for inputs of `lanes` lanes each."""
        slots = self.capacity // math.ceil(lanes / self.sharers)
        return dataclasses.replace(self, slots=max(1, min(slots, most_slots)))

    @property
    def shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[INPUTS]

    @property
    def sharers(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[LANES]

    def deal(self, count: int, size: int) -> "Deal":
        """Hand `count` inputs round the shards in turn, each of which holds `size` rows."""
        dealt = np.arange(size * self.shards).reshape(size, self.shards).T
        counts = (dealt < count).sum(1, dtype=np.int32)
        return Deal(np.minimum(dealt.ravel(), count - 1), np.argsort(dealt.ravel())[:count], counts)

    def map_lanes(self, function: Callable[..., Any], *lanes: Any) -> Any:
        """`vmap` over one input's lanes, split between the devices that share it and then into groups that fit."""
        count = len(jax.tree.leaves(lanes)[0])
        groups = math.ceil(count / self.sharers / self.capacity)
        if groups == self.sharers == 1:
            return jax.vmap(function)(*lanes)
        size = math.ceil(count / self.sharers / groups)
        first = jax.lax.axis_index(LANES) * groups * size if self.sharers > 1 else 0
        own = jnp.minimum(first + jnp.arange(groups * size), count - 1).reshape(groups, size)
        outputs = jax.lax.map(lambda group: jax.vmap(function)(*group), jax.tree.map(lambda leaf: leaf[own], lanes))
        outputs = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), outputs)
        if self.sharers > 1:
            outputs = jax.lax.all_gather(outputs, LANES, tiled=True)
        return jax.tree.map(lambda leaf: leaf[:count], outputs)


@dataclasses.dataclass(frozen=True)
class Deal:
    sources: np.ndarray  # The input that each row holds. Padding repeats the last.
    places: np.ndarray  # The row that holds each input.
    counts: np.ndarray  # Of real rows, on each shard.

    def spread(self, inputs: Any) -> Any:
        return self._take(inputs, self.sources)

    def collect(self, rows: Any) -> Any:
        return self._take(rows, self.places)

    def _take(self, tree: Any, index: np.ndarray) -> Any:
        unchanged = np.array_equal(self.sources, np.arange(len(self.places)))
        return tree if unchanged else jax.tree.map(lambda leaf: leaf[index], tree)


def best_lanes(model: Classifier, mesh: Mesh | AbstractMesh | None) -> int:
    """The lanes that one device should pass through this model together."""
    device = first_device(mesh)
    if device.platform == "cpu":
        lanes = min(CPU_CACHE_VALUES // max(model.activations), CPU_MOST_LANES)
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", ACCELERATOR_BYTES)
        lanes = min(memory // BYTES_PER_ACTIVATION // sum(model.activations), ACCELERATOR_MOST_LANES)
    return 1 << max(lanes, 1).bit_length() - 1


def power_of_two(least: float) -> int:
    """Rounding sizes up lets calls of different sizes share compiled programs."""
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def first_device(mesh: Mesh | AbstractMesh | None) -> Any:
    if isinstance(mesh, Mesh):
        return mesh.local_devices[0]
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def _arranged(devices: Any, count: int, lanes: int) -> Mesh | AbstractMesh:
    if not isinstance(devices, Mesh | AbstractMesh):
        raise TypeError(f'mesh must be a mesh, such as jax.make_mesh((jax.device_count(),), ("d",)); got {devices!r}.')

    def time_taken(sharers: int) -> float:
        turns = math.ceil(max(count, 1) * sharers / devices.size) * math.ceil(lanes / sharers)
        return turns * (SHARING_COST if sharers > 1 else 1)

    sharers = min((n for n in range(1, devices.size + 1) if devices.size % n == 0), key=time_taken)
    shape, axes = (devices.size // sharers, sharers), ((INPUTS, LANES), (AxisType.Auto,) * 2)
    return Mesh(devices.devices.reshape(shape), *axes) if isinstance(devices, Mesh) else AbstractMesh(shape, *axes)
