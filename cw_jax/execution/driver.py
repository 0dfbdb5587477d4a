"""The one driver for concrete arrays: chunks on every core, in slices of time short enough for a bar and Ctrl-C."""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from cw_jax import norms
from cw_jax._jaxpr import context
from cw_jax.core.arithmetic import take
from cw_jax.core.result import Result
from cw_jax.core.rows import Fault, Row
from cw_jax.core.threat import Inputs
from cw_jax.execution import checks, memory
from cw_jax.execution.buffer import ResultBuffer
from cw_jax.execution.call import Call
from cw_jax.execution.checkpoint import Behaviour, Checkpoint
from cw_jax.execution.chunking import Chunking
from cw_jax.execution.hosts import Hosts
from cw_jax.execution.layout import Assignment
from cw_jax.execution.programs import Programs, can_be_saved

SLICE_SECONDS = 1.0
# In a slice, if each is shorter than that. A call maps its memory anew, which for a large net costs a fifth of a step.
LEAST_STEPS = 8
SAVE_SECONDS = 20.0  # Between checkpoints within a chunk.
FIRST_INPUTS = 4  # The fewest on which the model is checked. A checkpoint remembers its behaviour on them.


def solve(
    call: Call,
    *,
    strict: bool,
    limit: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    progress: bool = False,
    mapped: bool = False,
) -> Result:
    """Attack every input. If not `strict`, a fault that a row can report as `Status.INVALID` is no error."""
    checks.warn_of_units(call.setting.threat, call.inputs.x)
    chunking, title = Chunking.fit(call, limit), f"{norms.title(call.norm.name)} attack"
    with (
        contextlib.nullcontext() if folder is None else Checkpoint(folder, call) as checkpoint,
        tqdm(total=len(call.inputs.x), unit="input", desc=title, disable=not progress, smoothing=0.05) as bar,
    ):
        buffer = ResultBuffer(call, checkpoint, mapped)
        while not buffer.finished.all():
            try:
                Driver(buffer, chunking, bar, strict).attack_missing_rows()
                continue
            except (RuntimeError, ValueError) as error:
                # Hosts have no way to agree on a smaller size once one of them has failed.
                if not memory.ran_out(error) or Hosts(chunking.layout.mesh).several:
                    raise
                chunking = chunking.halved()
            except KeyboardInterrupt as interrupt:
                vars(interrupt).update(rows=np.flatnonzero(buffer.finished), result=buffer.finished_part())
                interrupt.add_note(f"{buffer.finished.sum()} inputs had finished: see this error's .rows and .result.")
                raise
            gc.collect()  # The error and its frames refer to each other, and hold the failed attempt's arrays.
    return buffer.result


class Chunk(NamedTuple):
    """Some inputs on the device, after their clean pass."""

    indices: np.ndarray
    assignment: Assignment
    rows: Row


class Driver:
    def __init__(self, buffer: ResultBuffer, chunking: Chunking, bar: tqdm, strict: bool) -> None:
        self.buffer, self.chunking, self.bar, self.strict = buffer, chunking, bar, strict
        self.call, self.layout, self.hosts = buffer.call, chunking.layout, Hosts(chunking.layout.mesh)
        job, judge = self.hosts.replicate((chunking.job(self.call), self.call.judge(self.layout.slots)))
        self.programs = Programs(
            job, judge, self.layout, reuse_memory=True, saved=can_be_saved(job, judge, self.layout)
        )
        self.stop, self.lock, self.unrepeatable = threading.Event(), threading.Lock(), False

    def attack_missing_rows(self) -> None:
        # JAX's settings are local to a thread. Compiling is done in the pool too, or its cache would miss.
        with ThreadPoolExecutor(self.chunking.workers, initializer=context.settings_for_threads()) as pool:
            try:
                started, others = pool.submit(self._start).result()
                self.bar.reset()
                self.bar.update(int(self.buffer.finished.sum()))
                waiting = iter(others)
                tasks = [pool.submit(self._work, [] if n else started, waiting) for n in range(self.chunking.workers)]
                for task in as_completed(tasks):
                    task.result()
            finally:
                self.stop.set()

    def _start(self) -> tuple[list[Chunk], list[np.ndarray]]:
        """Compile, check the model and resume. Returns the chunks that have had their clean pass, and the others."""
        buffer, checkpoint, count = self.buffer, self.buffer.checkpoint, len(self.buffer.finished)
        fresh = self.hosts.least(not buffer.finished.any() and not (checkpoint and checkpoint.has_rows()))
        probes = np.arange(min(count, FIRST_INPUTS, self.chunking.size * self.layout.shards))
        chunks = self.chunking.split(np.arange(count)) if fresh else [probes]
        first = self._clean_pass(chunks[0], self.call.rows(chunks[0]), prepare=True)
        self._check(first)
        if checkpoint:
            behaviour = self.hosts.fetch(Behaviour(first.rows.clean.logits, first.rows.clean.gradient))
            for indices, result, same_release in checkpoint.read(
                take(behaviour, first.assignment.places[:FIRST_INPUTS])
            ):
                kept = slice(None) if same_release or self.hosts.several else self._still_hold(indices, result)
                buffer.fill(indices[kept], take(result, kept))
            buffer.finished = self.hosts.least(buffer.finished)
        return ([first], chunks[1:]) if fresh else ([], self.chunking.split(np.flatnonzero(~buffer.finished)))

    def _clean_pass(self, indices: np.ndarray, inputs: Inputs, prepare: bool = False) -> Chunk:
        assignment = self.layout.assign(len(indices), self.chunking.size)
        placed, counts = self.hosts.shard((take(inputs, assignment.sources), assignment.counts))
        if prepare:
            self.programs.prepare(placed, counts)
        return Chunk(indices, assignment, self.programs.clean_pass(placed, counts))

    def _check(self, chunk: Chunk) -> None:
        """A verdict on the first clean inputs finds a bad model before any search."""
        count = min(len(chunk.indices), max(FIRST_INPUTS, self.layout.slots))
        if self.call.keeps_history:  # With one, the rows suit the program that judges them at the end.
            blank = self.call.blank(len(chunk.assignment.sources)).history.distance  # type: ignore[union-attr]
            chunk = chunk._replace(rows=chunk.rows._replace(history=self.hosts.shard(blank)))
        faults = set(self._verdict(chunk, count)[1].tolist())
        self.unrepeatable = Fault.UNREPEATABLE in faults
        if self.strict:
            checks.check_faults(faults, self.call.setting)

    def _still_hold(self, indices: np.ndarray, result: Result) -> np.ndarray:
        """Which rows to keep from another release: a success must pass this one's clean pass as already met."""
        kept, setting = ~result.success, self.call.setting
        for part in self.chunking.split(np.flatnonzero(result.success)):
            inputs = self.call.rows(indices[part])
            label = setting.threat.goal.read_labels(result.label[part], len(part), setting.model.output_shape)
            chunk = self._clean_pass(part, inputs.replace(x=result.x[part].astype(inputs.x.dtype), label=label))
            kept[part] = self.hosts.fetch(chunk.rows.best.met)[chunk.assignment.places]
        return kept

    def _work(self, started: list[Chunk], waiting: Iterator[np.ndarray]) -> None:
        if started:
            self._attack(started.pop())
        for indices in waiting:
            self._attack(self._clean_pass(indices, self.call.rows(indices)))

    def _attack(self, chunk: Chunk) -> None:
        counts, rows = self.hosts.shard(chunk.assignment.counts), chunk.rows
        if self.unrepeatable:
            # Single rows can pass the verdict by luck.
            rows = rows._replace(running=rows.running & False, fault=rows.fault * 0 + Fault.UNREPEATABLE.value)
        chunk = chunk._replace(rows=self.programs.initialize(rows, counts))
        running, steps, unsaved = np.ones(len(chunk.indices), bool), 1, 0.0
        # Hosts stop together, since each needs the others to gather its finished rows.
        while running.any() and self.hosts.least(not self.stop.is_set()):
            began, before = time.perf_counter(), running.sum()
            limit = self.hosts.shard(np.full(self.layout.shards, steps, np.int32))
            chunk = chunk._replace(rows=self.programs.advance(chunk.rows, limit))
            running = self.hosts.fetch(chunk.rows.running)[chunk.assignment.places]
            seconds = self.hosts.least(time.perf_counter() - began)
            wanted = max(SLICE_SECONDS, LEAST_STEPS * min(seconds / steps, SLICE_SECONDS))
            steps, unsaved = int(np.clip(steps * wanted / seconds, 1, min(32 * steps, 2**20))), unsaved + seconds
            with self.lock:
                self.bar.update(int(before - running.sum()))
            if self.buffer.checkpoint and unsaved > SAVE_SECONDS:
                self._collect(chunk, running)
                unsaved = 0.0
        self._collect(chunk, running)
        if running.any():
            raise KeyboardInterrupt

    def _collect(self, chunk: Chunk, running: np.ndarray) -> None:
        """Add the newly finished rows to the buffer."""
        if (new := np.flatnonzero(~running & ~self.buffer.finished[chunk.indices])).size:
            # Slots are filled in order, so the rows beyond the last finished one need no verdict.
            self.buffer.add(chunk.indices[new], take(self._verdict(chunk, int(new[-1]) + 1)[0], new))

    def _verdict(self, chunk: Chunk, count: int) -> tuple[Result, np.ndarray]:
        """On the chunk's first `count` inputs."""
        counts = self.hosts.shard(self.layout.assign(count, self.chunking.size).counts)
        return take(self.hosts.fetch(self.programs.finish(chunk.rows, counts)), chunk.assignment.places[:count])
