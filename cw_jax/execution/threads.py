"""Threads that see JAX as their caller does."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax

CONTEXTS = (
    jax.default_device,
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.threefry_partitionable,
    jax.debug_nans,
    jax.debug_infs,
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pool(workers: int) -> ThreadPoolExecutor:
    """JAX's context managers are local to a thread. Compile in the pool too: any other context makes a cache miss."""
    settings = [(context, context.value) for context in CONTEXTS]
    return ThreadPoolExecutor(workers, initializer=lambda: [context(value).__enter__() for context, value in settings])
