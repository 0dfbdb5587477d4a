"""The nets and digits that ship with the package, and the files that hold them."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from cw_jax.zoo.nets import PaperNet

BUNDLED = Path(__file__).parent / "bundled"
NAMES = ("mnist", "mnist-distilled")
FORMAT_VERSION = 1


def load(name: str) -> PaperNet:
    """The bundled net of this name: "mnist", or "mnist-distilled" (temperature 100)."""
    if name not in NAMES:
        raise ValueError(f"No bundled net is called {name!r}. Choose from: {', '.join(NAMES)}.")
    graph, weights = nnx.split(nnx.eval_shape(lambda: PaperNet(rngs=nnx.Rngs(0))))
    with np.load(BUNDLED / f"{name}.npz") as file:
        return nnx.merge(graph, nnx.map_state(lambda path, _: nnx.Param(jnp.asarray(file[_name(path)])), weights))


def bundle(name: str, model: PaperNet) -> None:
    """Replace the bundled net of this name."""
    arrays = {_name(path): np.asarray(weight[...]) for path, weight in nnx.to_flat_state(nnx.state(model))}
    np.savez(BUNDLED / f"{name}.npz", allow_pickle=False, format_version=FORMAT_VERSION, **arrays)


def digits(count: int = 1000) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` MNIST test digits, as float32 NHWC images in [0, 1], and their labels."""
    with np.load(BUNDLED / "digits.npz") as file:
        images, labels = file["x"], file["labels"]
    if not 0 <= count <= len(images):
        raise ValueError(f"{len(images)} digits are bundled; asked for {count}.")
    return images[:count] / np.float32(255), labels[:count].astype(np.int32)


def _name(path: tuple) -> str:
    return "/".join(map(str, path))
