"""The nets that the experiments attack. Each is trained on first use and kept. Run this to train them ahead."""

import argparse
import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import cw_jax as cw
from cw_jax.zoo.training import PAPER_SGD


def _as_matrices(weights):
    """Muon takes a kernel as a matrix from all its inputs to its outputs, and leaves biases to Adam."""
    axes = optax.contrib.MuonDimensionNumbers
    return jax.tree.map(lambda w: axes(tuple(range(w.ndim - 1)), w.ndim - 1) if w.ndim > 1 else None, weights)


# In a few epochs, Muon reaches the accuracy that the paper's SGD does in 50.
muon = functools.partial(optax.contrib.muon, consistent_rms=0.2, muon_weight_dimension_numbers=_as_matrices)


@dataclasses.dataclass(frozen=True)
class Recipe:
    data: str
    epochs: int
    temperature: float | None = None
    half: int | None = None  # Of the training set.
    mirrored: bool = False  # Train on each image's mirror image too.
    optimizer: optax.GradientTransformation = muon(7e-3)


RECIPES = {
    "cifar10": Recipe("cifar10", 3, mirrored=True, optimizer=muon(3e-3, weight_decay=0.1, adam_learning_rate=5e-4)),
    "cifar10-distilled": Recipe("cifar10", 4, temperature=100),
    # κ is in logits, whose scale depends on the optimizer, so these two keep the paper's.
    "mnist-first-half": Recipe("mnist", 20, half=0, optimizer=PAPER_SGD),
    "mnist-second-half": Recipe("mnist", 5, half=1, optimizer=PAPER_SGD),
    "mnist-second-half-distilled": Recipe("mnist", 3, half=1, temperature=100),
    **{f"mnist-T{value}": Recipe("mnist", 2, temperature=value) for value in (1, *range(5, 101, 5))},
}


@dataclasses.dataclass
class Nets:
    """With `stand_ins`, nothing is trained: the bundled plain or distilled net takes each one's place."""

    data: Path | None
    folder: Path
    stand_ins: bool = False

    def load(self, name):
        if name not in RECIPES:
            return cw.zoo.load(name)
        if self.stand_ins:
            return cw.zoo.load("mnist" if RECIPES[name].temperature in (None, 1) else "mnist-distilled")
        path = self.folder / f"{name}.npz"
        if not path.exists():
            cw.zoo.save(path, self._train(RECIPES[name]))
        return cw.zoo.load(path)

    def test_set(self, name, count):
        """Images in [0, 1], and their labels."""
        if name.startswith("mnist"):
            return cw.zoo.digits(count)
        x, labels = self._read("cifar10", "test", count)
        return x / np.float32(255), labels

    def _read(self, data, split, count=None):
        return cw.load_data(self.data / f"{data}.npz" if self.data else data, split=split, count=count)[:2]

    def _train(self, recipe):
        rngs, settings = nnx.Rngs(recipe.half or 0), {"epochs": recipe.epochs, "optimizer": recipe.optimizer}
        x, labels = self._read(recipe.data, "train")
        net = (cw.zoo.PaperNet if recipe.data == "mnist" else cw.zoo.PaperNet.cifar10)(rngs=rngs)
        if recipe.half is not None:
            x, labels = (np.array_split(array, 2)[recipe.half] for array in (x, labels))
        if recipe.mirrored:
            x, labels = np.concatenate([x, x[:, :, ::-1]]), np.tile(labels, 2)
        if recipe.temperature is None:
            return cw.zoo.train(net, x, labels, **settings)
        return cw.zoo.distill(net, x, labels, recipe.temperature, **settings)


def add_arguments(parser):
    parser.add_argument("--data", type=Path, help="a folder with mnist.npz and cifar10.npz (default: from TFDS)")
    parser.add_argument("--nets", type=Path, default=Path("results/nets"), help="where trained nets are kept")


def main():
    parser = argparse.ArgumentParser(prog="python -m experiments.paper.nets", description=__doc__)
    parser.add_argument("names", nargs="+", choices=RECIPES)
    add_arguments(parser)
    arguments = parser.parse_args()
    nets = Nets(arguments.data, arguments.nets)
    for name in arguments.names:
        x, labels = nets.test_set(name, 1000 if name.startswith("mnist") else None)
        print(f"{name}: {cw.zoo.accuracy(nets.load(name), x, labels):.2%} of {len(x)} test images", flush=True)


if __name__ == "__main__":
    main()
