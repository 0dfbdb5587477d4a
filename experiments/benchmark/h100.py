"""XLA's GPU compiler, run for an H100 on a machine that has none. It needs the extra `h100`."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import jax
from jax.experimental import topologies

from cw_jax.execution import call, layout

# From NVIDIA's specification of the H100 SXM.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}


@functools.cache
def device():
    """Call it under JAX_PLATFORMS=cpu, or JAX would look for a real GPU."""
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    target = f"""gpu_device_info {{{fields}}} platform_name: "CUDA" dnn_version_info {{major: 9 minor: 12}}
        device_description_str: "NVIDIA H100 80GB HBM3" """
    jax.devices()  # This registers the plugin.
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices[0]


@contextlib.contextmanager
def shaping_programs():
    """Attacks take the form and batch size that they have on an H100. They still run on this machine's device."""
    stats = {"bytes_limit": DEVICE["device_memory_size"] * 3 // 4}
    gpu = SimpleNamespace(platform="gpu", device_kind="H100", memory_stats=lambda: stats)
    with (
        mock.patch.object(call, "first_device", lambda _: gpu),
        mock.patch.object(layout, "first_device", lambda _: gpu),
    ):
        yield


def compiled(function, *args, **options):
    """`function` of arguments shaped like these."""
    sharding = jax.sharding.SingleDeviceSharding(device())
    shapes = jax.tree.map(lambda shape: shape.update(sharding=sharding), jax.eval_shape(lambda *args: args, *args))
    return jax.jit(function, **options).lower(*shapes).compile()
