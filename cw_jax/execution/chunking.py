"""How a call's inputs are divided between cores, devices and time."""

import dataclasses
import math

import jax
import numpy as np

from cw_jax.core.layout import Deal, Layout, first_device, power_of_two
from cw_jax.core.problem import Setting
from cw_jax.core.threat import Inputs
from cw_jax.execution.threads import cores

BLOCKS_PER_CHUNK = 32  # Inputs waiting for a slot keep the slots busy while quick inputs finish.
CHUNK_VALUES = 2**24  # But no more of them than this many input values, over all lanes.


@dataclasses.dataclass(frozen=True)
class Chunking:
    """Each of `workers` threads holds one chunk, which has `blocks` times the layout's slots on each shard."""

    layout: Layout
    blocks: int
    workers: int

    @classmethod
    def fit(cls, setting: Setting, lanes: int, count: int, limit: int | None = None) -> "Chunking":
        """For `count` inputs of `lanes` lanes each, with at most `limit` of them in one core or device."""
        layout = setting.layout
        on_cpu = first_device(layout.mesh).platform == "cpu"
        # XLA gains little from threads within one small convolution, so each core gets inputs of its own.
        # A model that runs in a callback, as PyTorch's do, has its own threads.
        workers = cores() if on_cpu and layout.mesh is None and not setting.model.calls_back else 1
        share = power_of_two(count / layout.shards / workers)
        spare_slots = layout.filled(lanes, 2 * share).slots > share
        layout = layout.filled(lanes, min(share, limit or share))
        slots = layout.slots
        # On a CPU, empty blocks cost nothing, and one size serves every input count with the same programs.
        blocks = BLOCKS_PER_CHUNK if on_cpu else min(BLOCKS_PER_CHUNK, power_of_two(share / slots))
        blocks = min(blocks, CHUNK_VALUES // (slots * lanes * setting.threat.low.size))
        # A lone slot is never idle, and with slots to spare no input waits. One block compiles faster.
        blocks = 1 if slots == 1 or spare_slots else blocks if limit is None else min(blocks, limit // slots)
        layout = dataclasses.replace(layout, capacity=min(layout.capacity, math.ceil(lanes / layout.sharers)))
        return cls(layout, max(1, blocks), workers)

    @property
    def size(self) -> int:
        """Rows on one shard."""
        return self.blocks * self.layout.slots

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Chunks of near-equal length, as many for each worker."""
        turns = math.ceil(len(rows) / (self.size * self.layout.shards * self.workers))
        count = min(turns * self.workers, math.ceil(len(rows) / (self.layout.slots * self.layout.shards)))
        return np.array_split(rows, count) if count else []

    def take(self, inputs: Inputs, chunk: np.ndarray) -> tuple[Deal, Inputs]:
        """These inputs, padded to the chunk's size."""
        deal = self.layout.deal(len(chunk), self.size)
        return deal, jax.tree.map(lambda leaf: leaf[chunk[deal.sources]], inputs)

    def halved(self) -> "Chunking":
        """The same with about half the memory."""
        layout = self.layout
        if layout.slots > 1:
            return dataclasses.replace(self, layout=dataclasses.replace(layout, slots=layout.slots // 2))
        if layout.capacity == self.blocks == self.workers == 1:
            raise MemoryError("The device's memory cannot hold the model's gradient for even one input.")
        smaller = dataclasses.replace(layout, capacity=math.ceil(layout.capacity / 2))
        return Chunking(smaller, 1, 1)
