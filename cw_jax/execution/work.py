"""Working through a run's chunks, in slices of time short enough for a progress bar and Ctrl-C."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import as_completed

import jax
import numpy as np
from tqdm.auto import tqdm

from cw_jax.core.engine import Row
from cw_jax.core.layout import Deal
from cw_jax.core.threat import Inputs
from cw_jax.execution import programs, threads
from cw_jax.execution.checks import check_model
from cw_jax.execution.chunking import Chunking
from cw_jax.execution.hosts import Hosts
from cw_jax.execution.ledger import Ledger

SLICE_SECONDS = 1.0
SAVE_SECONDS = 20.0  # Between checkpoints within a chunk.
PROBES = 4  # Inputs on which a checkpoint remembers the model's behaviour.


class Work:
    def __init__(self, ledger: Ledger, chunking: Chunking, bar: tqdm) -> None:
        self.ledger, self.chunking, self.bar = ledger, chunking, bar
        self.call, self.hosts = ledger.call, Hosts(chunking.layout.mesh)
        self.job = self.hosts.replicate(self.call.job(chunking.layout))
        self.stop, self.lock = threading.Event(), threading.Lock()

    def do(self) -> None:
        """Attack every row that the ledger lacks."""
        with threads.pool(self.chunking.workers) as pool:
            self.ledger.resume(*pool.submit(self._check).result(), self.hosts.least)
            self.bar.reset()
            self.bar.update(int(self.ledger.finished.sum()))
            waiting = iter(self.chunking.split(np.flatnonzero(~self.ledger.finished)))
            try:
                for future in as_completed([pool.submit(self._drain, waiting) for _ in range(self.chunking.workers)]):
                    future.result()
            finally:
                self.stop.set()

    def _check(self) -> tuple[np.ndarray, np.ndarray]:
        """Compile, and try the model on the first inputs. Returns the logits and gradients of a few."""
        layout = self.chunking.layout
        count = min(len(self.call.inputs.x), max(PROBES, layout.slots), self.chunking.size * layout.shards)
        deal, inputs, counts = self._place(np.arange(count))
        programs.prepare(self.job, inputs, counts)
        rows = programs.pose(self.job, inputs, counts)
        clean, unattacked = deal.collect(self.hosts.fetch((rows.clean, programs.finish(self.job, rows, counts))))
        check_model(self.call.setting, clean, unattacked)
        return clean.logits[:PROBES], clean.gradient[:PROBES]

    def _place(self, chunk: np.ndarray) -> tuple[Deal, Inputs, jax.Array]:
        deal, inputs = self.chunking.take(self.call.inputs, chunk)
        return deal, self.hosts.shard(inputs), self.hosts.shard(deal.counts)

    def _drain(self, waiting: Iterator[np.ndarray]) -> None:
        for chunk in waiting:
            self._attack(chunk)

    def _attack(self, chunk: np.ndarray) -> None:
        deal, inputs, counts = self._place(chunk)
        rows = programs.start(self.job, inputs, counts)
        running, steps, unsaved = np.ones(len(chunk), bool), 1, 0.0
        # Hosts stop together, since each needs the others to gather its finished rows.
        while running.any() and self.hosts.least(not self.stop.is_set()):
            began, before = time.perf_counter(), running.sum()
            rows = programs.advance(self.job, rows, self.hosts.shard(np.full(len(deal.counts), steps, np.int32)))
            running = deal.collect(self.hosts.fetch(rows.running))
            seconds = self.hosts.least(time.perf_counter() - began)
            steps, unsaved = int(np.clip(steps * SLICE_SECONDS / seconds, 1, min(32 * steps, 2**20))), unsaved + seconds
            with self.lock:
                self.bar.update(int(before - running.sum()))
            if self.ledger.checkpoint and unsaved > SAVE_SECONDS:
                self._harvest(chunk, deal, rows, running)
                unsaved = 0.0
        self._harvest(chunk, deal, rows, running)
        if running.any():
            raise KeyboardInterrupt

    def _harvest(self, chunk: np.ndarray, deal: Deal, rows: Row, running: np.ndarray) -> None:
        """Enter the newly finished rows in the ledger."""
        if (new := ~running & ~self.ledger.finished[chunk]).any():
            # Slots are filled in order, so the rows beyond the last finished one need no verdict.
            counts = self.chunking.layout.deal(np.flatnonzero(new)[-1] + 1, self.chunking.size).counts
            result = self.hosts.fetch(programs.finish(self.job, rows, self.hosts.shard(counts)))
            self.ledger.enter(chunk[new], jax.tree.map(lambda leaf: leaf[deal.places[new]], result))
