"""Where inputs run: how many at a time, and on which devices."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from cw_jax._jaxpr.context import chosen_device
from cw_jax.core import lanes
from cw_jax.models.classifier import Classifier

AnyMesh = Mesh | AbstractMesh

INPUTS = "cw_inputs"
CPU_CACHE_VALUES = 100_000  # The largest activation of all lanes together should stay in one core's cache.
CPU_MOST_LANES = 64
CPU_LANES_FOR_WEIGHTS = 4  # If the weights outweigh the activations, this many lanes share each reading of them.
ACCELERATOR_BYTES = 2**34  # Assumed of a device that does not say.
USABLE_MEMORY = 0.75  # The rest is for weights, waiting inputs and the workspace of convolutions.
LIVE_LAYERS = 2  # Of the largest size, for the gradient on its way back.
SEARCH_COPIES = 36  # Of the input, in a method's state and its arithmetic.
HOSTED_BYTES_PER_ACTIVATION = 16  # PyTorch keeps every value. This is one and its gradient, in half of the memory.
ACCELERATOR_MOST_LANES = 2048
BLACK_BOX_VALUES, BLACK_BOX_MOST_LANES = 2**21, 1024  # Its cost for each call is high, so it gets large batches.
HOSTED_VALUES, HOSTED_LANES = 2**25, (4, 128)  # In all layers of a batch that PyTorch runs on a CPU.
SHARING_COST = 1.25  # Devices that share one input exchange their lanes at every step.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh, if there is one, has two axes. Devices along the second work on the same inputs and split the lanes."""

    slots: int  # Inputs that one device steps together.
    mesh: AnyMesh | None = None

    @property
    def shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[INPUTS]

    @property
    def devices_per_input(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[lanes.AXIS]

    def assign(self, count: int, size: int) -> "Assignment":
        """Give `count` inputs to the shards in turn, each of which holds `size` rows."""
        order = np.arange(size * self.shards).reshape(size, self.shards).T
        counts = (order < count).sum(1, dtype=np.int32)
        return Assignment(np.minimum(order.ravel(), count - 1), np.argsort(order.ravel())[:count], counts)


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Of inputs to the rows of all shards."""

    sources: np.ndarray  # The input that each row holds. Padding repeats the last.
    places: np.ndarray  # The row that holds each input.
    counts: np.ndarray  # Of real rows, on each shard.


def best_lanes(model: Classifier, mesh: AnyMesh | None) -> int:
    """The lanes that one device should pass through this model together."""
    device = first_device(mesh)
    if model.feedback != "gradients":
        count = min(BLACK_BOX_VALUES // model.activations[0], BLACK_BOX_MOST_LANES)
    elif model.hosted:
        count = min(_hosted_lanes(*module) for module in model.hosted)
    elif device.platform == "cpu":
        largest = max(model.activations)
        count = min(CPU_CACHE_VALUES // largest, CPU_MOST_LANES)
        count = max(count, min(model.weights // largest, CPU_LANES_FOR_WEIGHTS))
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", ACCELERATOR_BYTES)
        count = min(int(USABLE_MEMORY * memory) // lane_bytes(model), ACCELERATOR_MOST_LANES)
    return 1 << max(count, 1).bit_length() - 1


def lane_bytes(model: Classifier) -> int:
    """The memory that one lane takes on an accelerator, or up to twice that."""
    sizes = model.activations
    values = model.kept_for_gradient + LIVE_LAYERS * max(sizes) + SEARCH_COPIES * sizes[0]
    return values * max(model.single.argument_shapes[0].dtype.itemsize, 4)


def _hosted_lanes(device: str, activations: int) -> int:
    """For a PyTorch module, which runs on its own device whichever JAX has."""
    import torch

    if not device.startswith("cuda"):
        return int(np.clip(HOSTED_VALUES // max(activations, 1), *HOSTED_LANES))
    memory = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(memory // HOSTED_BYTES_PER_ACTIVATION // max(activations, 1), ACCELERATOR_MOST_LANES)


def first_device(mesh: AnyMesh | None) -> "jax.Device":  # type: ignore[name-defined]
    if isinstance(mesh, Mesh):
        return mesh.local_devices[0]
    chosen = chosen_device()
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def arranged(devices: AnyMesh, count: int, lanes_each: int) -> AnyMesh:
    """A user's mesh of any shape, as the two axes that finish `count` inputs soonest."""

    def time_taken(sharing: int) -> float:
        turns = math.ceil(max(count, 1) * sharing / devices.size) * math.ceil(lanes_each / sharing)
        return turns * (SHARING_COST if sharing > 1 else 1)

    sharing = min((n for n in range(1, devices.size + 1) if devices.size % n == 0), key=time_taken)
    shape, axes = (devices.size // sharing, sharing), ((INPUTS, lanes.AXIS), (AxisType.Auto,) * 2)
    return Mesh(devices.devices.reshape(shape), *axes) if isinstance(devices, Mesh) else AbstractMesh(shape, *axes)
