"""Adversarial examples as PNG files."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from cw_jax.core.result import Result
from cw_jax.files import atomic
from cw_jax.files.image_batches import channels_last
from cw_jax.files.paths import expand


def save_images(folder: str | os.PathLike[str], result: Result) -> list[Path]:
    """Write each success as `<row>.png`, with the bounds mapped to 0 and 255. Existing files are never replaced.

    Args:
        folder: Where to write. It is created if needed.
        result: Of an attack on grey or RGB images. 8 bits must hold it exactly, since rounding could undo an
            example: attack with `levels=256`, or uint8 input.

    Returns:
        The paths of the files written.

    Example:
        >>> model, (x, labels) = cw.zoo.load("mnist"), cw.zoo.digits(2)
        >>> result = cw.run(cw.attacks.minimal("l2", passes=100), model, x, labels, levels=256)
        >>> [path.name for path in cw.save_images("examples", result)]
        ['00000.png', '00001.png']
    """
    x, record = np.asarray(result.x), result.record
    if x.dtype != np.uint8:
        if record is None or record.levels is None or not np.isin(record.levels, (2, 4, 6, 16, 18, 52, 86, 256)).all():
            raise ValueError("Rounding to 8 bits would undo these examples. Attack with levels=256, or uint8 input.")
        low, high = np.asarray(record.low), np.asarray(record.high)
        x = np.round((x.astype(np.float32) - low) * 255 / np.where(high > low, high - low, 1))
    images = channels_last(x).astype(np.uint8)
    paths = {row: expand(folder) / f"{row:05}.png" for row in np.flatnonzero(result.success)}
    if taken := [path for path in paths.values() if path.exists()]:
        raise FileExistsError(f"{taken[0]} exists. Choose another folder.")
    for row, path in paths.items():
        file = io.BytesIO()
        Image.fromarray(images[row, ..., 0] if images.shape[3:] == (1,) else images[row]).save(file, "png")
        atomic.write(path, file.getvalue())
    return list(paths.values())
