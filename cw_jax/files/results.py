"""Results on disk: an .npz of plain arrays, with a JSON header. docs/reference.md gives the format."""

import json
import os
import zipfile
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from cw_jax.core.history import History
from cw_jax.core.record import Record
from cw_jax.core.result import FIELDS, Result
from cw_jax.files import atomic, paths

FORMAT_VERSION = 3
RECORD_ARRAYS = ("low", "high", "levels", "confidence", "mask", "key", "weights", "one_hot")
RECORD_TEXT = (
    "attack",
    "channel_axis",
    "versions",
    "device",
    "precision",
    "substitutions",
    "framework",
    "goal",
    "advice",
)
HISTORY = tuple(f"history_{name}" for name in History._fields)


def save(path: str | os.PathLike[str], result: Result) -> None:
    """Write a result and its `record` to an .npz file.

    Args:
        path: Where to write. A file there is replaced only once the new one is whole.
        result: From any attack.

    Example:
        >>> result = cw.run(cw.attacks.minimal("l2", passes=100), lambda x: 2 * x, np.float32([[0.7, 0.3]]))
        >>> cw.save("result.npz", result)
    """
    if not isinstance(result, Result):
        raise TypeError(f"save takes a path and then a Result; got {type(result).__name__}.")
    write(path, result)


def write(path: str | os.PathLike[str], result: Result, **extras: Any) -> None:
    arrays = {name: np.asarray(getattr(result, name)) for name in FIELDS} | extras
    header = {
        "format_version": FORMAT_VERSION,
        "norm": result.norm,
        "targeted": result.targeted,
        "dtype": arrays["x"].dtype.name,
    }
    arrays["x"] = storable(arrays["x"])
    if result.history is not None:
        arrays |= dict(zip(HISTORY, result.history, strict=True))
    if record := result.record:
        header["record"] = {name: getattr(record, name) for name in RECORD_TEXT}
        arrays |= {name: np.asarray(value) for name in RECORD_ARRAYS if (value := getattr(record, name)) is not None}
    atomic.write_arrays(path, header=json.dumps(header), **arrays)


def storable(x: np.ndarray) -> np.ndarray:
    """NumPy's files have no bfloat16."""
    return x.astype(np.float32) if x.dtype == jnp.bfloat16 else x


def read(path: str | os.PathLike[str], *extras: str) -> tuple[Result, dict[str, np.ndarray]]:
    try:
        with open(paths.expand(path), "rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            header = json.loads(str(file["header"]))
            if header["format_version"] > FORMAT_VERSION:
                raise NotImplementedError(
                    f"{path} has format version {header['format_version']}. Upgrade cw_jax to read it."
                )
            arrays = dict(file)
            if header["format_version"] == 1:
                _upgrade_version_1(header, arrays)
            fields: dict[str, Any] = {name: arrays[name] for name in FIELDS}
            fields["history"] = History(*(arrays[name] for name in HISTORY)) if HISTORY[0] in arrays else None
            others = {name: arrays[name] for name in extras}
            settings: dict[str, Any] = {name: arrays.get(name) for name in RECORD_ARRAYS}
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole cw_jax result: {error}") from error
    fields["x"] = fields["x"].astype(jnp.dtype(header["dtype"]))
    record = Record(**header["record"], **settings) if "record" in header else None
    return Result(**fields, norm=header["norm"], targeted=header["targeted"], record=record), others


def _upgrade_version_1(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    arrays["allowance"] = np.full_like(arrays["distance"], np.nan)
    if "record" in header:
        header["record"] |= {"device": "unknown", "precision": "unknown", "substitutions": "", "advice": ""}
