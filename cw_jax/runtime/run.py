"""`cw.run`: an attack on any number of inputs, in chunks, on every core."""

import math
import os
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, Unpack

import jax
import numpy as np
from tqdm.auto import tqdm

from cw_jax.arguments import require_count
from cw_jax.attack import Attack, Options, advance, finish, no_rows, on_cpu, padded, prepare, start
from cw_jax.engine import Job, Row
from cw_jax.models.classifier import Classifier, Model
from cw_jax.norms import NAMES
from cw_jax.record import Record
from cw_jax.result import Result
from cw_jax.runtime.checks import check_inputs, check_model
from cw_jax.threat import Inputs

SLICE_SECONDS = 0.3  # Between returns to Python, for the progress bar and Ctrl-C.
BLOCKS_PER_CHUNK = 16  # Inputs waiting for a slot keep the slots busy while quick inputs finish.
CHUNK_VALUES = 2**24  # But no more of them than this many input values, over all lanes.


def run(
    attack: Attack,
    model: Model,
    x: Any,
    labels: Any = None,
    *,
    chunk_size: int | None = None,
    progress: bool = True,
    **options: Unpack[Options],
) -> Result:
    """Run an attack with its input checked, in chunks, on every core. The result holds NumPy arrays.

    Takes the arguments of the attack's own call, and:

    Args:
        chunk_size: The most inputs that one worker holds at a time. The default suits the model and the device.
        progress: Whether to show a progress bar.
    """
    if not isinstance(attack, Attack):
        raise TypeError(f"The first argument must be a built attack, such as cw.attacks.l2(); got {attack!r}.")
    limit = math.inf if chunk_size is None else require_count("chunk_size", chunk_size)
    x, labels, options = jax.device_get(x), jax.device_get(labels), _on_host(options)

    def most_slots(classifier: Classifier, count: int) -> int:
        return int(min(limit, _power_of_two(count / _workers(classifier))))

    job, inputs = prepare(attack, model, x, labels, options, most_slots)
    workers = _workers(job.setting.model)
    check_inputs(job, inputs)
    if len(inputs.x) == 0:
        return _in_callers_dtype(jax.device_get(no_rows(job, inputs)), inputs.x)

    size = _chunk_size(job, len(inputs.x), limit)
    count = min(math.ceil(len(inputs.x) / size / workers) * workers, math.ceil(len(inputs.x) / job.slots))
    edges = np.linspace(0, math.ceil(len(inputs.x) / job.slots), count + 1).round().astype(int) * job.slots
    chunks = [
        jax.tree.map(lambda leaf, rows=slice(*ends): leaf[rows], inputs) for ends in zip(edges, edges[1:], strict=False)
    ]
    with tqdm(
        total=len(inputs.x), unit="input", desc=f"{NAMES[attack.norm]} attack", disable=not progress, smoothing=0.05
    ) as bar:
        results = _Run(job, size, bar).all(chunks, workers)
    result = _in_callers_dtype(jax.tree.map(lambda *parts: np.concatenate(parts), *results), inputs.x)
    return result.with_record(Record.of(attack, job.setting.threat, inputs, job.setting.key))


class _Run:
    """Works through chunks on several threads. XLA gains little from threads within one small convolution."""

    def __init__(self, job: Job, size: int, bar: tqdm) -> None:
        self.job, self.size, self.bar = jax.device_put(job), size, bar
        self.stop, self.lock = threading.Event(), threading.Lock()

    def all(self, chunks: list[Inputs], workers: int) -> list[Result]:
        count = np.int32(len(chunks[0].x))
        first = start(self.job, padded(chunks[0], self.size), count)
        check_model(self.job, first, finish(self.job, first, count), int(count))
        with ThreadPoolExecutor(workers, initializer=_inherit_settings()) as pool:
            try:
                futures = [pool.submit(self.one, chunk, None if index else first) for index, chunk in enumerate(chunks)]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
                return [future.result() for future in futures]
            finally:
                self.stop.set()
                pool.shutdown(cancel_futures=True)

    def one(self, chunk: Inputs, rows: Row | None) -> Result:
        count = np.int32(len(chunk.x))
        rows = rows or start(self.job, padded(chunk, self.size), count)
        steps, waiting = 4, int(count)
        while waiting:
            if self.stop.is_set():
                raise InterruptedError
            began = time.perf_counter()
            rows = advance(self.job, rows, np.int32(steps))
            before, waiting = waiting, int(np.asarray(rows.running).sum())
            steps = int(np.clip(steps * SLICE_SECONDS / (time.perf_counter() - began), 1, min(16 * steps, 2**20)))
            with self.lock:
                self.bar.update(before - waiting)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:count], finish(self.job, rows, count))


def _inherit_settings() -> Any:
    """JAX's context managers are local to a thread."""
    contexts = [
        (context, context.value) for context in (jax.default_device, jax.enable_x64, jax.default_matmul_precision)
    ]
    return lambda: [context(value).__enter__() for context, value in contexts]


def _on_host(options: Options) -> Options:
    return {name: value if name == "key" else jax.device_get(value) for name, value in options.items()}  # type: ignore[return-value]


def _workers(classifier: Classifier) -> int:
    # A model that runs in a callback, as PyTorch's do, has threads of its own.
    if classifier.calls_back or not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _power_of_two(least: float) -> int:
    """Rounding sizes up lets calls with different input counts share compiled programs."""
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _chunk_size(job: Job, count: int, limit: float) -> int:
    values = job.slots * job.method.lanes(job.setting.model.classes) * job.setting.threat.low.size
    blocks = BLOCKS_PER_CHUNK if on_cpu() else min(BLOCKS_PER_CHUNK, _power_of_two(count / job.slots))
    return job.slots * int(max(1, min(blocks, CHUNK_VALUES // values, limit / job.slots)))


def _in_callers_dtype(result: Result, x: np.ndarray) -> Result:
    """Undo JAX's narrowing of 64-bit input, so that untouched values come back exactly."""
    if result.x.dtype == x.dtype:
        return result
    return result.replace(x=np.where(result.x == x.astype(result.x.dtype), x, result.x.astype(x.dtype)))
