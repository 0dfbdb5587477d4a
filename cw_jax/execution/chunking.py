"""How a call's inputs are divided between cores, devices and time."""

import dataclasses
import math
import os

import numpy as np

from cw_jax.core.arithmetic import power_of_two
from cw_jax.core.engine import Job
from cw_jax.core.lanes import Lanes
from cw_jax.execution.call import Call
from cw_jax.execution.layout import Layout, arranged, best_lanes
from cw_jax.execution.memory import TOO_LARGE

BLOCKS_PER_CHUNK = 32  # Inputs waiting for a slot keep the slots busy while quick inputs finish.
NARROWING = 4
WIDENING = 4  # For a lone stream on several cores. XLA's own threads gain only on larger batches.
CHUNK_VALUES = 2**24  # But no more of them than this many input values, over all lanes.
CPU_CHUNK_VALUES = 2**22
SMALL_MODEL_VALUES = 2**20  # In all the lanes of one input.
FEW_INPUTS = 8  # For each core.
BRIEF_VALUES = 3e8  # In all passes of one core. Beyond that, a faster program repays its compiling in a few calls.
ASSUMED_PASSES = 1000  # Of an attack that does not say.
FEW_SLOTS, MOST_SPARE_SLOTS = 8, 16  # A small call has this many times fewer slots than a large one, up to this many.
BURST = 8
SHORT_STEP_VALUES = 2**27  # In all lanes. Beside a longer step, a wait for the host costs less than a burst's idle end.


@dataclasses.dataclass(frozen=True)
class Chunking:
    """Each of `workers` threads holds one chunk, which has `blocks` times the layout's slots on each shard."""

    layout: Layout
    lanes: Lanes
    blocks: int
    workers: int
    burst: int = 1
    is_brief: bool = False

    @classmethod
    def fit(cls, call: Call, limit: int | None = None, *, whole: bool = False) -> "Chunking":
        """With at most `limit` inputs in one core or device, or else with the `whole` call in one chunk."""
        model, count, lanes = call.setting.model, len(call.inputs.x), call.method.lanes()
        mesh = call.mesh and arranged(call.mesh, count, lanes if call.method.maps_lanes else 1)
        layout, on_cpu = Layout(1, mesh), call.setting.platform == "cpu"
        capacity, own_lanes = best_lanes(model, mesh), math.ceil(lanes / layout.devices_per_input)
        grouping, most_slots = Lanes(min(capacity, own_lanes), layout.devices_per_input), max(1, capacity // own_lanes)
        most_blocks = BLOCKS_PER_CHUNK
        if call.method.is_uneven and on_cpu and model.feedback == "gradients":
            # The last input to finish leaves the other slots idle, and on a CPU they cost as much as busy ones.
            narrowed = min(most_slots, max(2, most_slots // NARROWING))
            most_slots, most_blocks = narrowed, BLOCKS_PER_CHUNK * most_slots // narrowed
        if whole:
            most_slots *= WIDENING if on_cpu and mesh is None and cores() > 1 and not model.calls_back else 1
            slots = math.ceil((share := math.ceil(count / layout.shards)) / math.ceil(share / most_slots))
            return cls(Layout(slots, mesh), grouping, math.ceil(share / slots), 1, _burst(call, slots * own_lanes))

        # XLA gains little from threads within one small convolution, so each core gets inputs of its own.
        # A model that runs in a callback, as PyTorch's do, has its own threads.
        workers = cores() if on_cpu and mesh is None and not model.calls_back else 1
        share = power_of_two(count / layout.shards / workers)
        # A few inputs of a small model take less time to attack than to compile for, so all such counts get one size.
        is_small = not model.calls_back and model.kept_for_gradient * lanes <= SMALL_MODEL_VALUES
        is_brief = is_small and on_cpu and count <= _few_inputs(call) * max(layout.shards * workers, 2)
        few = min(max(1, most_slots // FEW_SLOTS), MOST_SPARE_SLOTS) if is_small else 1
        slots = min(most_slots, few if is_brief else max(share, few), limit or most_slots)
        values = slots * lanes * call.setting.threat.low.size
        # On a CPU, small empty blocks cost nothing, and one size serves every input count with the same programs.
        is_free = on_cpu and most_blocks * values <= CPU_CHUNK_VALUES
        blocks = most_blocks if is_free else min(most_blocks, power_of_two(share / slots))
        blocks = min(blocks, (CPU_CHUNK_VALUES if on_cpu else CHUNK_VALUES) // values)
        # A lone slot is never idle, and with slots to spare no input waits. One block compiles faster.
        is_roomy = is_brief or most_slots > share
        blocks = 1 if slots == 1 or is_roomy else blocks if limit is None else min(blocks, limit // slots)
        return cls(Layout(slots, mesh), grouping, max(1, blocks), workers, _burst(call, slots * own_lanes), is_brief)

    def job(self, call: Call) -> Job:
        return Job(call.setting, call.norm, call.method, self.lanes, call.keeps_history, self.burst, self.is_brief)

    @property
    def size(self) -> int:
        """Rows on one shard."""
        return self.blocks * self.layout.slots

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Chunks of near-equal length, as many for each worker."""
        turns = math.ceil(len(rows) / (self.size * self.layout.shards * self.workers))
        count = min(turns * self.workers, math.ceil(len(rows) / (self.layout.slots * self.layout.shards)))
        return np.array_split(rows, count) if count else []

    def halved(self) -> "Chunking":
        """The same with about half the memory."""
        layout, lanes = self.layout, self.lanes
        if layout.slots > 1:
            return dataclasses.replace(self, layout=Layout(layout.slots // 2, layout.mesh))
        if lanes.capacity == self.blocks == self.workers == 1:
            raise MemoryError(TOO_LARGE)
        return Chunking(layout, Lanes(math.ceil(lanes.capacity / 2), lanes.devices), 1, 1)


def _few_inputs(call: Call) -> float:
    """The most for one core that take less time to attack than to compile for."""
    passes = (call.attack.most_passes() or ASSUMED_PASSES) * call.method.lanes()
    return min(FEW_INPUTS, BRIEF_VALUES / passes / max(call.setting.model.kept_for_gradient, 1))


def _burst(call: Call, lanes: int) -> int:
    """How many steps to take for each wait for the host."""
    model, passes = call.setting.model, call.attack.most_passes()
    if call.setting.platform == "cpu" or model.calls_back or lanes * model.kept_for_gradient > SHORT_STEP_VALUES:
        return 1
    if passes is None or (steps := passes // model.draws.per_pass) >= BURST**2:
        return BURST
    # A short search, as in training, must not run on to the end of a burst.
    return max(length for length in range(1, BURST + 1) if steps % length == 0)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
