"""The nets and digits that ship with the package, and the files that hold a net."""

import io
import math
import os
import zipfile
import zlib
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from cw_jax.files import atomic, paths
from cw_jax.zoo.nets import PaperNet

BUNDLED = Path(__file__).parent / "bundled"
NAMES = ("mnist", "mnist-distilled")
FORMAT_VERSION = 1


def load(name: str | os.PathLike[str]) -> PaperNet:
    """Read a trained net.

    Args:
        name: The bundled net "mnist" or "mnist-distilled" (temperature 100), or a path that `save` wrote to.

    Returns:
        The net, which maps NHWC images in [0, 1] to logits.

    Example:
        >>> x, labels = cw.zoo.digits(2)
        >>> cw.zoo.load("mnist")(x).argmax(1).tolist()
        [7, 2]
    """
    path = BUNDLED / f"{name}.npz" if name in NAMES else paths.expand(name)
    if not path.is_file():
        raise ValueError(f"{str(name)!r} is neither a file nor a bundled net. Those are: {', '.join(NAMES)}.")
    try:
        with path.open("rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            if file["format_version"] > FORMAT_VERSION:
                raise NotImplementedError(f"{path} has format version {file['format_version']}. Upgrade cw_jax.")
            (channels, filters), (features, hidden) = file["conv1/kernel"].shape[2:], file["dense1/kernel"].shape
            side = 4 * math.isqrt(features // (2 * filters)) + 12
            net = nnx.eval_shape(lambda: PaperNet(side, channels, filters, hidden, rngs=nnx.Rngs(0)))
            graph, weights = nnx.split(net)
            weights = nnx.map_state(lambda path, _: nnx.Param(jax.device_put(file[_name(path)])), weights)
            return nnx.merge(graph, weights)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole cw_jax net: {error}") from error


def save(path: str | os.PathLike[str], model: PaperNet) -> None:
    """Write a net's weights, for `load`.

    Args:
        path: The .npz file to write. A file already there is replaced only once the new one is whole.
        model: The net.

    Example:
        >>> cw.zoo.save("net.npz", cw.zoo.load("mnist"))
        >>> type(cw.zoo.load("net.npz")).__name__
        'PaperNet'
    """
    if not isinstance(model, PaperNet):
        raise TypeError(f"save takes a path and then a PaperNet; got {type(model).__name__}.")
    arrays = {_name(path): np.asarray(weight[...]) for path, weight in nnx.to_flat_state(nnx.state(model))}
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    atomic.write(path, file.getvalue())


def digits(count: int = 1000) -> tuple[np.ndarray, np.ndarray]:
    """The first MNIST test digits.

    Args:
        count: How many, up to the 1,000 that are bundled.

    Returns:
        float32 NHWC images in [0, 1], and their int32 labels.

    Example:
        >>> x, labels = cw.zoo.digits(2)
        >>> x.shape, labels.tolist()
        ((2, 28, 28, 1), [7, 2])
    """
    with np.load(BUNDLED / "digits.npz") as file:
        images, labels = file["x"], file["labels"]
    if not 0 <= count <= len(images):
        raise ValueError(f"{len(images)} digits are bundled; asked for {count}.")
    return images[:count] / np.float32(255), labels[:count].astype(np.int32)


def _name(path: tuple[object, ...]) -> str:
    return "/".join(map(str, path))
