"""A folder of finished rows. Each file is a saved result that also says which rows it holds, and of which run.

A row's result does not depend on its batch-mates, so attacking the missing rows completes the same run.
"""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple, Self

import chex
import jax
import numpy as np

from cw_jax._jaxpr.tracing import Traced
from cw_jax.core.record import describe, describe_plainly, versions
from cw_jax.core.result import Result
from cw_jax.execution.call import Call
from cw_jax.files import atomic, paths, results
from cw_jax.files.blocks import blocks
from cw_jax.goals import Goal
from cw_jax.models.black_box import sample_answers

LOGIT_TOLERANCE, GRADIENT_TOLERANCE = 1e-2, 0.2  # Relative; wide enough for the rounding of another chunk size.


class Shared(str):
    """A folder for many runs on one model, in which each finds its own checkpoint by its data and settings."""

    @classmethod
    def of(cls, folder: str | os.PathLike[str] | None) -> "Shared | None":
        return None if folder is None else cls(os.fspath(folder))


class Behaviour(NamedTuple):
    """Of the model on the first inputs. It identifies a model whose weights JAX cannot see, such as PyTorch's."""

    logits: chex.Array
    gradients: chex.Array


class Checkpoint:
    """A context in which this process alone writes to the folder."""

    def __init__(self, folder: str | os.PathLike[str], call: Call) -> None:
        self.folder, self.call, setting, threat = paths.expand(folder), call, call.setting, call.setting.threat
        # Released checkpoints hold these digests, so the last two must stay as they are for a call that is the same.
        self.digests = {
            "model": _digest(repr(setting.model.draws), *_contents(setting.model), *sample_answers(call.model)),
            "data": _digest(call.inputs.x, call.inputs.label, *jax.tree.leaves(call.inputs.context)),
            "settings": _digest(
                describe(call.attack),
                *_contents((call.method, call.norm)),
                *jax.tree.leaves([call.attack, threat.low, threat.high, threat.intervals]),
                repr((threat.goal.targeted, call.channel_axis)),
                call.inputs.confidence,
                call.inputs.mask,
                jax.random.key_data(setting.key),
                *([] if type(threat.goal) is Goal else [str(threat.goal), *_contents(threat.goal)]),
                *jax.tree.leaves([threat.table, call.inputs.start]),
                *["history"] * call.keeps_history,
            ),
        }
        if isinstance(folder, Shared):
            self.folder /= f"run-{_digest(self.digests['data'], self.digests['settings'])[:16]}"
        self.behaviour, self.failed = Behaviour(None, None), False

    def __enter__(self) -> Self:
        import filelock

        atomic.require_writable(self.folder)
        # Hosts of one run may share the folder.
        self.lock = filelock.FileLock(self.folder / f"run-{jax.process_index()}.lock", blocking=False)
        try:
            self.lock.acquire()
        except filelock.Timeout:
            raise ValueError(f"Another run is using the checkpoint in {self.folder}. Choose another folder.") from None
        return self

    def __exit__(self, *error: object) -> None:
        self.lock.release()
        with contextlib.suppress(OSError):
            os.unlink(self.lock.lock_file)

    def has_rows(self) -> bool:
        return any(self.folder.glob("rows-*.npz"))

    def read(self, behaviour: Behaviour) -> Iterator[tuple[np.ndarray, Result, bool]]:
        """The indices and result in each file, and whether it can be trusted to be of this model and release."""
        self.behaviour = behaviour
        for path in sorted(self.folder.glob("rows-*.npz")):
            try:
                result, saved = results.read(path, "rows", *self.digests, *Behaviour._fields)
            except ValueError:
                continue  # Cut short by a crash or a copy. Its rows are attacked again.
            same_release = result.record is not None and result.record.versions == versions()
            # Another release traces the model in another way, so there only its behaviour can be compared.
            compared = [name for name in self.digests if same_release or name != "model"]
            others = [name for name in compared if saved[name] != self.digests[name]]
            if not others and not (
                _close(saved["logits"], behaviour.logits, LOGIT_TOLERANCE)
                and _close(saved["gradients"], behaviour.gradients, GRADIENT_TOLERANCE)
            ):
                others = ["model"]
            if others:
                raise ValueError(
                    f"The checkpoint in {self.folder} is of another run: it differs in its {' and '.join(others)}. "
                    "A new version of JAX can cause this too. Choose another folder, or delete this one to start again."
                )
            # A black box can change in ways that neither check sees, so its successes are always tried again.
            yield saved["rows"], result, same_release and self.call.setting.model.feedback == "gradients"

    def write(self, rows: np.ndarray, result: Result) -> None:
        """A write that fails loses nothing but the chance to resume, so the run goes on."""
        path, result = self.folder / f"rows-{rows[0]:09}-{len(rows)}.npz", result.replace(record=self.call.record(rows))
        try:
            results.write(path, result, rows=rows, **self.digests, **self.behaviour._asdict())
        except OSError as error:
            if not self.failed:
                warnings.warn(f"The run goes on, but its checkpoint cannot be written: {error}", stacklevel=1)
            self.failed = True


def _contents(tree: chex.ArrayTree) -> Iterator[chex.Array]:
    """The numbers and operations of each traced function, in a form that is the same in every process."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced)):
        if isinstance(node, Traced):
            yield from node.numbers
            yield describe_plainly(node.program.fingerprint).encode()


def _digest(*parts: chex.Array) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if jax.dtypes.issubdtype(getattr(part, "dtype", int), jax.dtypes.prng_key):
            part = jax.random.key_data(part)
        array = np.atleast_1d(np.asarray("" if part is None else part))
        digest.update(repr((array.shape, array.dtype)).encode())
        for _, block in blocks(array):
            digest.update(block.tobytes())
    return digest.hexdigest()


def _close(saved: np.ndarray, now: np.ndarray, tolerance: float) -> bool:
    count = min(len(saved), len(now))
    saved, now = (np.where(np.isfinite(values), values, 0)[:count].astype(float) for values in (saved, now))
    return saved.shape == now.shape and bool(np.linalg.norm(saved - now) <= tolerance * np.linalg.norm(saved))
