"""Threads that see JAX as their caller does."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """JAX's context managers are local to a thread, and a thread that differs in one compiles everything anew."""
    contexts = (jax.default_device, jax.enable_x64, jax.default_matmul_precision)
    settings = [(context, context.value) for context in contexts]

    def inherit() -> None:
        jax.set_mesh(None)
        for context, value in settings:
            context(value).__enter__()

    with jax.set_mesh(None), ThreadPoolExecutor(workers, initializer=inherit) as executor:
        try:
            yield executor
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
