"""Writing a file so that it is either whole or untouched."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from cw_jax.files import paths


def write(path: str | os.PathLike[str], content: bytes | str) -> None:
    with _replacing(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def write_arrays(path: str | os.PathLike[str], **arrays: Any) -> None:
    """As an .npz file, a piece at a time."""
    with _replacing(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    path = paths.expand(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(folder: str | os.PathLike[str]) -> None:
    """Create the folder and try a write, since permissions do not show a full disk or a read-only mount."""
    probe = paths.expand(folder) / f".{uuid.uuid4().hex}.probe"
    try:
        write(probe, b"probe")
        probe.unlink()
    except OSError as error:
        raise type(error)(f"Cannot write to the folder {probe.parent}: {error.strerror}.") from error
