"""The state of JAX around a call: transformations in progress, settings, and options for its compiler."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

THREAD_LOCAL = (
    jax.default_device,
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.threefry_partitionable,
    jax.debug_nans,
    jax.debug_infs,
)


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def type_of(leaf: Any) -> tuple[Any, ...]:
    """Of an array, a number, or a stand-in for one."""
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return kind.shape, kind.dtype, kind.weak_type


def trace_state() -> object:
    """Equal for two calls only within one trace."""
    return get_opaque_trace_state()


def under_trace() -> bool:
    """Whether this runs inside the user's `jit`, `vmap` or `grad`."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != get_opaque_trace_state())


def outside_traces() -> contextlib.AbstractContextManager[None]:
    """JAX computes at once here, even while it traces the caller."""
    return jax.core.eval_context()


def jit_is_disabled() -> bool:
    return bool(jax.config.values["jax_disable_jit"])


def chosen_device() -> "jax.Device | str | None":  # type: ignore[name-defined]
    return jax.default_device.value


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Float32 products stay float32 on GPUs and TPUs too, unless the user has chosen a precision."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def settings_for_threads() -> Callable[[], object]:
    """A function that gives another thread the settings of this one."""
    settings = [(context, context.value) for context in THREAD_LOCAL]
    return lambda: [context(value).__enter__() for context, value in settings]


def settings() -> str:
    """All of JAX's, as this thread sees them."""
    return repr(sorted(jax.config.values.items()))


def compiler_options(platform: str, hot: bool = True) -> dict[str, int | bool]:
    """Code that is not `hot` runs too briefly to repay all of the compiler's work."""
    if platform != "cpu":
        return {}
    lighter = not hot and not jax.config.values["jax_disable_most_optimizations"]
    # XLA leaves AVX-512 off unless asked.
    return {"xla_cpu_prefer_vector_width": 512} | ({"xla_backend_optimization_level": 1} if lighter else {})
