"""Results on disk: an .npz of plain arrays, with a JSON header. docs/reference.md gives the format."""

import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from PIL import Image

from cw_jax.files import atomic
from cw_jax.plots import channels_last
from cw_jax.record import Record
from cw_jax.result import Result

FORMAT_VERSION = 1
FIELDS = ("x", "success", "status", "distance", "prediction", "margin", "label", "passes")
RECORD_ARRAYS = ("low", "high", "levels", "confidence", "mask", "key")
RECORD_TEXT = ("attack", "channel_axis", "versions")


def save(path: str | os.PathLike[str], result: Result) -> None:
    """Write a result and its `record` to `path`, replacing any file there only once the new one is whole."""
    if not isinstance(result, Result):
        raise TypeError(f"save takes a path and then a Result; got {type(result).__name__}.")
    arrays = {name: np.asarray(getattr(result, name)) for name in FIELDS}
    header = {
        "format_version": FORMAT_VERSION,
        "norm": result.norm,
        "targeted": result.targeted,
        "dtype": arrays["x"].dtype.name,
    }
    if arrays["x"].dtype == jnp.bfloat16:
        arrays["x"] = arrays["x"].astype(np.float32)
    if record := result.record:
        header["record"] = {name: getattr(record, name) for name in RECORD_TEXT}
        arrays |= {name: np.asarray(value) for name in RECORD_ARRAYS if (value := getattr(record, name)) is not None}
    file = io.BytesIO()
    np.savez_compressed(file, allow_pickle=False, header=json.dumps(header), **arrays)
    atomic.write(path, file.getvalue())


def load(path: str | os.PathLike[str]) -> Result:
    """Read a result written by `save`."""
    try:
        with open(path, "rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            header = json.loads(str(file["header"]))
            if header["format_version"] > FORMAT_VERSION:
                raise NotImplementedError(
                    f"{path} has format version {header['format_version']}. Upgrade cw_jax to read it."
                )
            arrays = {name: file[name] for name in FIELDS}
            settings: dict[str, Any] = {name: file.get(name) for name in RECORD_ARRAYS}
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole cw_jax result: {error}") from error
    arrays["x"] = arrays["x"].astype(jnp.dtype(header["dtype"]))
    result = Result(**arrays, norm=header["norm"], targeted=header["targeted"])
    return result.with_record(Record(**header["record"], **settings)) if "record" in header else result


def save_images(folder: str | os.PathLike[str], result: Result) -> list[Path]:
    """Write each success as `<row>.png`, with the bounds mapped to 0 and 255. Existing files are never replaced.

    Only results that 8 bits hold exactly are taken, since rounding would undo any other.
    """
    x, record = np.asarray(result.x), result.record
    if x.dtype != np.uint8:
        if record is None or record.levels is None or np.any(255 % (np.asarray(record.levels) - 1)):
            raise ValueError("Rounding to 8 bits would undo these examples. Attack with levels=256, or uint8 input.")
        low, high = np.asarray(record.low), np.asarray(record.high)
        x = np.round((x.astype(np.float32) - low) * 255 / np.where(high > low, high - low, 1))
    images = channels_last(x).astype(np.uint8)
    paths = {row: Path(folder, f"{row:05}.png") for row in np.flatnonzero(result.success)}
    if taken := [path for path in paths.values() if path.exists()]:
        raise FileExistsError(f"{taken[0]} exists. Choose another folder.")
    for row, path in paths.items():
        file = io.BytesIO()
        Image.fromarray(images[row, ..., 0] if images.shape[3:] == (1,) else images[row]).save(file, "png")
        atomic.write(path, file.getvalue())
    return list(paths.values())
