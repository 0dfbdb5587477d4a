"""`cw.run`: an attack on any number of inputs, on every core and device."""

import os
from typing import Unpack

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from numpy.typing import ArrayLike

from cw_jax._jaxpr.context import chosen_device
from cw_jax.core.arguments import require_count
from cw_jax.core.result import Result
from cw_jax.execution import driver
from cw_jax.execution.attack import Attack
from cw_jax.execution.call import Call, Options
from cw_jax.execution.checks import check_inputs
from cw_jax.files.arrays import as_arrays
from cw_jax.files.dataset import Data
from cw_jax.models.batch import Model


def run(
    attack: Attack,
    model: Model,
    x: Data,
    labels: ArrayLike | None = None,
    *,
    chunk_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Unpack[Options],
) -> Result:
    """Run an attack with its input checked, in chunks, on every core and device.

    After Ctrl-C, the `KeyboardInterrupt` has the indices of the finished `rows`, and their `result`.

    Args:
        attack: From a builder such as `cw.attacks.minimal`.
        model: A callable from a batch to its logits.
        x: A batch of any rank. It may be a memory map larger than memory. Or data that brings its own labels:
            a DataLoader, any other stream of batches or examples, or the result of `cw.load_data`.
        labels: The classes to leave. With neither these nor `targets`, the model's own predictions.
        chunk_size: The most inputs that one core or device holds at a time. The default suits the model and the
            device. Either shrinks if memory runs out.
        checkpoint: A folder that keeps finished rows. The same call made again continues from it.
        progress: Whether to show a progress bar.
        **options: Those of the attack's own call, with `mesh` defaulting to all local devices.

    Returns:
        One row for each input, in NumPy arrays.

    Example:
        >>> result = cw.run(cw.attacks.minimal("l2", passes=100), lambda x: 2 * x, np.float32([[0.7, 0.3]]))
        >>> round(float(result.distance[0]), 2)
        0.28
    """
    limit = None if chunk_size is None else require_count("chunk_size", chunk_size)
    (x, labels, *_), options = as_arrays(model, x, labels, options)
    # The run places its own arrays, whatever mesh the caller's other work is set to.
    with jax.set_mesh(None):
        call = checked_call(attack, model, x, labels, options)
        mapped = isinstance(x, np.memmap)
        return driver.solve(call, strict=True, limit=limit, folder=checkpoint, progress=progress, mapped=mapped)


def checked_call(attack: Attack, model: Model, x: ArrayLike, labels: ArrayLike | None, options: Options) -> Call:
    if not isinstance(attack, Attack):
        raise TypeError(f"The first argument must be a built attack, such as cw.attacks.l2(); got {attack!r}.")
    call = Call.on_host(attack, model, x, labels, options)
    check_inputs(call.setting, call.inputs)
    if isinstance(call.mesh, AbstractMesh):
        raise TypeError("cw.run needs a mesh of real devices. An AbstractMesh suits only the direct call.")
    # A model that runs in a callback, as PyTorch's do, has a device of its own.
    placed = call.mesh is not None or chosen_device() is not None or call.setting.model.calls_back
    everywhere = Mesh(np.array(jax.local_devices()), "devices")
    return call if placed or everywhere.size == 1 else call._replace(mesh=everywhere)
