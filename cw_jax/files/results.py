"""Results on disk: an .npz of plain arrays, with a JSON header. docs/reference.md gives the format."""

import io
import json
import os
import zipfile
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from cw_jax.core.record import Record
from cw_jax.core.result import Result
from cw_jax.files import atomic

FORMAT_VERSION = 1
FIELDS = ("x", "success", "status", "distance", "prediction", "margin", "label", "passes")
RECORD_ARRAYS = ("low", "high", "levels", "confidence", "mask", "key")
RECORD_TEXT = ("attack", "channel_axis", "versions")


def save(path: str | os.PathLike[str], result: Result) -> None:
    """Write a result and its `record` to `path`, replacing any file there only once the new one is whole."""
    if not isinstance(result, Result):
        raise TypeError(f"save takes a path and then a Result; got {type(result).__name__}.")
    write(path, result)


def load(path: str | os.PathLike[str]) -> Result:
    """Read a result written by `save`."""
    return read(path)[0]


def write(path: str | os.PathLike[str], result: Result, **extras: Any) -> None:
    arrays = {name: np.asarray(getattr(result, name)) for name in FIELDS} | extras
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


def read(path: str | os.PathLike[str], *extras: str) -> tuple[Result, dict[str, np.ndarray]]:
    try:
        with open(path, "rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            header = json.loads(str(file["header"]))
            if header["format_version"] > FORMAT_VERSION:
                raise NotImplementedError(
                    f"{path} has format version {header['format_version']}. Upgrade cw_jax to read it."
                )
            arrays = {name: file[name] for name in FIELDS}
            others = {name: file[name] for name in extras}
            settings: dict[str, Any] = {name: file.get(name) for name in RECORD_ARRAYS}
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole cw_jax result: {error}") from error
    arrays["x"] = arrays["x"].astype(jnp.dtype(header["dtype"]))
    result = Result(**arrays, norm=header["norm"], targeted=header["targeted"])
    return result.with_record(Record(**header["record"], **settings)) if "record" in header else result, others
