"""`cw.run`: an attack on any number of inputs, on every core and device."""

import os
import re
from typing import Any, Unpack

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from tqdm.auto import tqdm

from cw_jax.core.arguments import require_count
from cw_jax.core.result import Result
from cw_jax.execution.attack import Attack, Call, Options
from cw_jax.execution.checkpoint import Checkpoint
from cw_jax.execution.checks import check_inputs
from cw_jax.execution.chunking import Chunking
from cw_jax.execution.hosts import Hosts
from cw_jax.execution.ledger import Ledger
from cw_jax.execution.work import Work
from cw_jax.models.classifier import Model
from cw_jax.norms import NAMES

OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


def run(
    attack: Attack,
    model: Model,
    x: Any,
    labels: Any = None,
    *,
    chunk_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Unpack[Options],
) -> Result:
    """Run an attack with its input checked, in chunks, on every core and device. The result holds NumPy arrays.

    After Ctrl-C, the `KeyboardInterrupt` has the indices of the finished `rows`, and their `result`.
    Takes the arguments of the attack's own call, with `mesh` defaulting to all local devices, and:

    Args:
        chunk_size: The most inputs that one core or device holds at a time. The default suits the model and the
            device. Either shrinks if memory runs out.
        checkpoint: A folder that keeps finished rows. The same call made again continues from it.
        progress: Whether to show a progress bar.
    """
    if not isinstance(attack, Attack):
        raise TypeError(f"The first argument must be a built attack, such as cw.attacks.l2(); got {attack!r}.")
    limit = None if chunk_size is None else require_count("chunk_size", chunk_size)
    # The run places its own arrays, whatever mesh the caller's other work is set to.
    with jax.set_mesh(None):
        call = Call.on_host(attack, model, x, labels, options)
        check_inputs(call.setting, call.inputs)
        chunking = call.chunking(_devices(call, options.get("mesh")), limit)
        saved = None if checkpoint is None else Checkpoint(checkpoint, call)
        return _complete(Ledger(call, saved, mapped=isinstance(x, np.memmap)), chunking, progress)


def _devices(call: Call, mesh: Any) -> Any:
    if isinstance(mesh, AbstractMesh):
        raise TypeError("cw.run needs a mesh of real devices. An AbstractMesh suits only the direct call.")
    # A model that runs in a callback, as PyTorch's do, has a device of its own.
    placed = mesh is not None or jax.default_device.value is not None or call.setting.model.calls_back
    return mesh if placed or jax.local_device_count() == 1 else Mesh(np.array(jax.local_devices()), "devices")


def _complete(ledger: Ledger, chunking: Chunking, progress: bool) -> Result:
    title = f"{NAMES[ledger.call.attack.norm]} attack"
    with tqdm(total=len(ledger.finished), unit="input", desc=title, disable=not progress, smoothing=0.05) as bar:
        while not ledger.finished.all():
            try:
                Work(ledger, chunking, bar).do()
            except jax.errors.JaxRuntimeError as error:
                # Hosts have no way to agree on a smaller size once one of them has failed.
                if not OUT_OF_MEMORY.search(str(error)) or Hosts(chunking.layout.mesh).several:
                    raise
                chunking = chunking.halved()
            except KeyboardInterrupt as interrupt:
                vars(interrupt).update(rows=np.flatnonzero(ledger.finished), result=ledger.finished_part())
                interrupt.add_note(f"{ledger.finished.sum()} inputs had finished: see this error's .rows and .result.")
                raise
    return ledger.result
