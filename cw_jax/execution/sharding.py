"""Meeting the user's own placement of arrays, in the direct call."""

import contextlib
from collections.abc import Iterator

import chex
import jax
from jax.sharding import NamedSharding, PartitionSpec

from cw_jax.core.result import Result


@contextlib.contextmanager
def automatic(x: object) -> Iterator[None]:
    """Work on the device that holds `x`, whatever mesh the caller's other work is set to."""
    devices = x.devices() if isinstance(x, jax.Array) and x.committed else ()
    with jax.set_mesh(None), jax.default_device(*devices) if len(devices) == 1 else contextlib.nullcontext():
        yield


def placed_like(x: object, result: Result) -> Result:
    """In JAX arrays, with their rows where those of `x` are. What JAX would narrow to 32 bits stays in NumPy."""
    whole = rows = x.sharding if isinstance(x, jax.Array) and x.committed else None
    if isinstance(whole, NamedSharding):
        rows = NamedSharding(whole.mesh, PartitionSpec(*whole.spec[:1]))
    fits = jax.dtypes.canonicalize_dtype(result.x.dtype) == result.x.dtype
    examples: chex.Array = jax.device_put(result.x, whole) if fits else result.x
    return jax.device_put(result.replace(x=None), rows).replace(x=examples, record=result.record)
