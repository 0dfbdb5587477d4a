"""A compiled program that can be saved and loaded. JAX's own way is a pickle, or a setting for the whole process."""

import json
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

from cw_jax._jaxpr import portable

ASKED_JAX_CACHE, FOUND_IN_JAX_CACHE = (
    "/jax/compilation_cache/compile_requests_use_cache",
    "/jax/compilation_cache/cache_hits",
)

_compiling = threading.local()
jax.monitoring.register_event_listener(lambda event, **_: getattr(_compiling, "events", set()).add(event))


class Interface(NamedTuple):
    """Arguments and outputs are plain arrays, with no weak types."""

    used: list[int]  # The arguments that XLA takes. With `keep_unused`, JAX would never free the program.
    output: Any  # The shapes, with their shardings.
    lowered: Any = None  # It owns the callbacks, if there are any.

    @classmethod
    def of(cls, lowered: jax.stages.Lowered, output: Any) -> Self:
        used = sorted(lowered._lowering.compile_args["kept_var_idx"])
        return cls(used, output, lowered if _callbacks(lowered) else None)

    def encoded(self, known: PyTreeDef) -> bytes:
        """On one line. Raises `NotPortable`."""
        shapes, structure = jax.tree.flatten(self.output)
        if self.lowered or any(_is_key(shape) and shape.dtype != jax.random.key_dtype() for shape in shapes):
            raise portable.NotPortable("a callback, or a key of another kind than the default")
        arrays = [(shape.shape, None if _is_key(shape) else shape.dtype.name) for shape in shapes]
        return json.dumps([self.used, portable.encoded(structure, known), arrays]).encode()

    @classmethod
    def decoded(cls, text: bytes, known: PyTreeDef, sharding: Sharding) -> Self:
        used, structure, arrays = json.loads(text)
        shapes = (
            jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype) if dtype else jax.random.key_dtype(), sharding=sharding)
            for shape, dtype in arrays
        )
        return cls(used, portable.decoded(structure, known).unflatten(shapes))


class Executable(NamedTuple):
    loaded: Any
    interface: Interface
    is_fresh: bool = False  # On a CPU, a program that was itself loaded is saved without its code.

    @classmethod
    def compiled(cls, lowered: jax.stages.Lowered, interface: Interface) -> Self:
        events = _compiling.events = set[str]()
        loaded = lowered.compile().runtime_executable()
        is_known = ASKED_JAX_CACHE in events or not jax.config.values["jax_compilation_cache_dir"]
        return cls(loaded, interface, is_known and FOUND_IN_JAX_CACHE not in events)

    @classmethod
    def load(cls, code: bytes, interface: Interface, sharding: Sharding) -> Self:
        devices = xla_client.DeviceList(tuple(_devices(sharding)))
        callbacks = [_callbacks(interface.lowered)] if interface.lowered else []
        return cls(devices[0].client.deserialize_executable(code, devices, None, *callbacks), interface)

    def code(self) -> bytes:
        return self.loaded.serialize()

    def __call__(self, leaves: Sequence[jax.Array]) -> Any:
        used = (leaves[index] for index in self.interface.used)
        arrays = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in used]
        shards = self.loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()
        shapes, structure = jax.tree.flatten(self.interface.output)
        return structure.unflatten(map(_joined, shapes, shards))


def outputs(traced: jax.stages.Traced, sharding: Sharding) -> Any:
    return jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype, sharding=sharding), traced.out_info)


def is_plain(traced: jax.stages.Traced) -> bool:
    """Whether it runs with no help from JAX, as prints, checks for NaN and constants passed as arguments need."""
    settings = jax.config.values
    helped = ("jax_debug_nans", "jax_debug_infs", "jax_use_simplified_jaxpr_constants", "jax_enable_pgle")
    return not traced.jaxpr.effects and not any(map(settings.get, helped))


def has_default_layout(leaf: Any) -> bool:
    """An executable would read any other as if it were the default."""
    if not getattr(leaf, "committed", False) or _is_key(leaf):
        return True
    device, shape = next(iter(leaf.sharding.addressable_devices)), leaf.sharding.shard_shape(leaf.shape)
    return bool(leaf._pjrt_layout == device.client.get_default_layout(leaf.dtype, shape, device))


def hardware(sharding: Sharding) -> tuple[Any, ...]:
    """The devices and their drivers. For a CPU, this has the instructions that it knows."""
    devices = _devices(sharding)
    topology = xla_client.get_topology_for_devices(devices).fingerprint()
    return topology, devices[0].client.platform_version, [(device.id, device.device_kind) for device in devices]


def _callbacks(lowered: jax.stages.Lowered) -> list[Any]:
    return list(lowered._lowering.compile_args["host_callbacks"])


def _devices(sharding: Sharding) -> list[Any]:
    return list(sharding.mesh.devices.flat if hasattr(sharding, "mesh") else sharding.device_set)


def _joined(shape: jax.ShapeDtypeStruct, shards: list[jax.Array]) -> jax.Array:
    array = shards[0]
    if hasattr(shape.sharding, "mesh"):
        whole = (*shape.shape, *array.shape[shape.ndim :])
        array = jax.make_array_from_single_device_arrays(whole, shape.sharding, shards)
    return jax.random.wrap_key_data(array, dtype=shape.dtype) if _is_key(shape) else array


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype)
