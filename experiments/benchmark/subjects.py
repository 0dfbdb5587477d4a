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
    rows: np.ndarray | None = None  # The inputs' places in the test set.

    def predictions(self, x):
        return np.asarray(_classify(self.flax, x))

    def correct(self, count, start=0):
        """The subject with only the first `count` correctly classified inputs from index `start` on."""
        x, labels = self.x[start : start + 2 * count + 8], self.labels[start : start + 2 * count + 8]
        rows = np.flatnonzero(self.predictions(x) == labels)[:count]
        return self.take(start + rows)

    def take(self, rows):
        return dataclasses.replace(self, x=self.x[rows], labels=self.labels[rows], rows=rows)


@jax.jit
def _classify(net, x):
    return net(x).argmax(-1)


def load(name, models: Path | None, data: Path | None):
    """A bundled net, or `models/name/weights.npz` in PyTorch's layout. CIFAR-10 comes from `data/cifar10.npz`."""
    if name in BUNDLED:
        net = zoo.load(name)
        return Subject(name, net, torch_nets.paper(flax_nets.paper_weights(net), 0.5), *zoo.digits())
    with np.load(models / name / "weights.npz") as file:
        weights = {key: file[key] for key in file.files if not key.endswith("num_batches_tracked")}
    options = {key: weights.pop(key).ravel() for key in ("mean", "std") if key in weights}
    if options:  # A flat list: w00, b00, w01, ...
        weights = dict(sorted(weights.items(), key=lambda item: (item[0][1:], item[0][0] == "b")))
    if "resnet" in name:
        kind, options = "resnet", options | {"folded": bool(options)}
    elif "smallcnn" in name or "keras" in name:
        kind, options = "paper", {"shift": 0.5 if "keras" in name else 0.0}
    else:
        kind = "wong"
    nets = (getattr(library, kind)(list(weights.values()), **options) for library in (flax_nets, torch_nets))
    return Subject(name, *nets, *(test_set(data, "cifar10") if "cifar" in name else zoo.digits()))


def test_set(data: Path, name):
    with np.load(data / f"{name}.npz") as file:
        return file["x_test"] / np.float32(255), file["y_test"].astype(np.int32)
