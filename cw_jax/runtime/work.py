"""Working through a run's chunks, in slices of time short enough for a progress bar and Ctrl-C."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from cw_jax import programs
from cw_jax.engine import Row
from cw_jax.layout import Deal
from cw_jax.runtime.checks import check_model
from cw_jax.runtime.chunking import Chunking
from cw_jax.runtime.ledger import Ledger

SLICE_SECONDS = 1.0
SAVE_SECONDS = 20.0  # Between checkpoints within a chunk.
PROBES = 4  # Inputs on which a checkpoint remembers the model's behaviour.


class Work:
    def __init__(self, ledger: Ledger, chunking: Chunking, bar: tqdm) -> None:
        self.ledger, self.chunking, self.bar = ledger, chunking, bar
        self.call, self.hosts = ledger.call, chunking.hosts
        self.job = self.hosts.replicate(self.call.job(chunking.layout))
        self.stop, self.checked, self.lock = threading.Event(), threading.Event(), threading.Lock()

    def do(self) -> None:
        """Attack every row that the ledger lacks."""
        first = np.arange(min(len(self.call.inputs.x), max(PROBES, self.chunking.layout.slots)))
        first = first[: self.chunking.size * self.chunking.layout.shards]
        deal, rows = self._start(first)
        clean = deal.collect(self.hosts.fetch(rows.clean))
        self.ledger.resume(clean.logits[:PROBES], clean.gradient[:PROBES], self.hosts.least)
        self.bar.reset()
        self.bar.update(int(self.ledger.finished.sum()))
        chunks = self.chunking.split(np.flatnonzero(~self.ledger.finished))
        with ThreadPoolExecutor(self.chunking.workers, initializer=_inherit_settings()) as pool:
            try:
                # The search compiles while the check does, except on a mesh, whose programs must keep one order.
                futures = [pool.submit(self._attack, chunk) for chunk in chunks]
                unattacked = self.hosts.fetch(programs.finish(self.job, rows, self.hosts.shard(deal.counts)))
                check_model(self.call.setting, clean, deal.collect(unattacked))
                self.checked.set()
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                self.stop.set()
                pool.shutdown(cancel_futures=True)

    def _start(self, chunk: np.ndarray) -> tuple[Deal, Row]:
        deal = self.chunking.layout.deal(len(chunk), self.chunking.size)
        inputs = jax.tree.map(lambda leaf: leaf[chunk[deal.sources]], self.call.inputs)
        return deal, programs.start(self.job, *self.hosts.shard((inputs, deal.counts)))

    def _attack(self, chunk: np.ndarray) -> None:
        if self.chunking.layout.mesh is not None and not self._await_check():
            return
        deal, rows = self._start(chunk)
        running, steps, unsaved = np.ones(len(chunk), bool), 1, 0.0
        while running.any() and not self.stop.is_set():
            began, before = time.perf_counter(), running.sum()
            rows = programs.advance(self.job, rows, self.hosts.shard(np.full(len(deal.counts), steps, np.int32)))
            running = deal.collect(self.hosts.fetch(rows.running))
            seconds = self.hosts.least(time.perf_counter() - began)
            if not self._await_check():
                return
            steps, unsaved = int(np.clip(steps * SLICE_SECONDS / seconds, 1, min(32 * steps, 2**20))), unsaved + seconds
            with self.lock:
                self.bar.update(int(before - running.sum()))
            if self.ledger.checkpoint and unsaved > SAVE_SECONDS:
                self._harvest(chunk, deal, rows, running)
                unsaved = 0.0
        # One host that stops early cannot gather from the others.
        if not (self.hosts.several and running.any()):
            self._harvest(chunk, deal, rows, running)

    def _await_check(self) -> bool:
        while not self.checked.wait(0.01):
            if self.stop.is_set():
                return False
        return True

    def _harvest(self, chunk: np.ndarray, deal: Deal, rows: Row, running: np.ndarray) -> None:
        """Enter the newly finished rows in the ledger."""
        if (new := ~running & ~self.ledger.finished[chunk]).any():
            # Slots are filled in order, so the rows beyond the last finished one need no verdict.
            counts = self.chunking.layout.deal(np.flatnonzero(new)[-1] + 1, self.chunking.size).counts
            result = self.hosts.fetch(programs.finish(self.job, rows, self.hosts.shard(counts)))
            self.ledger.enter(chunk[new], jax.tree.map(lambda leaf: leaf[deal.places[new]], result))


def _inherit_settings() -> Callable[[], Any]:
    """JAX's context managers are local to a thread."""
    contexts = [
        (context, context.value) for context in (jax.default_device, jax.enable_x64, jax.default_matmul_precision)
    ]
    return lambda: [context(value).__enter__() for context, value in contexts]
