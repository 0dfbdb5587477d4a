"""The classifiers to attack, each as a plain Flax module and as a PyTorch module with the same weights."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx

from cw_jax import zoo
from experiments.benchmark import flax_nets, torch_nets

BUNDLED = ("mnist", "mnist-distilled")


@dataclasses.dataclass
class Subject:
    name: str
    flax: nnx.Module
    torch: torch.nn.Module
    x: np.ndarray
    labels: np.ndarray

    def predictions(self, x):
        return np.asarray(_classify(self.flax, x))

    def correct(self, count, start=0):
        """The subject with only the first `count` correctly classified inputs from index `start` on."""
        x, labels = self.x[start : start + 2 * count + 8], self.labels[start : start + 2 * count + 8]
        rows = np.flatnonzero(self.predictions(x) == labels)[:count]
        return dataclasses.replace(self, x=x[rows], labels=labels[rows])


@jax.jit
def _classify(net, x):
    return net(x).argmax(-1)


def load(name, models: Path | None, data: Path | None):
    """A bundled net, or `models/name/weights.npz` in PyTorch's layout. CIFAR-10 comes from `data/cifar10.npz`."""
    if name in BUNDLED:
        net = zoo.load(name)
        return Subject(name, net, torch_nets.paper(flax_nets.paper_weights(net), 0.5), *zoo.digits())
    with np.load(models / name / "weights.npz") as file:
        weights = [file[key] for key in file.files if not key.endswith("num_batches_tracked")]
    if name == "cifar_resnet20":
        with np.load(data / "cifar10.npz") as file:
            x, labels = file["x_test"][:2000] / np.float32(255), file["y_test"][:2000].astype(np.int32)
        return Subject(name, flax_nets.resnet(weights), torch_nets.resnet(weights), x, labels)
    if name == "mnist_wk17a":
        return Subject(name, flax_nets.wong(weights), torch_nets.wong(weights), *zoo.digits())
    shift = 0.5 if "keras" in name else 0.0
    return Subject(name, flax_nets.paper(weights, shift), torch_nets.paper(weights, shift), *zoo.digits())
