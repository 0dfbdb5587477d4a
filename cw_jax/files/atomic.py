"""Writing a file so that it is either whole or untouched."""

import os
import uuid

from cw_jax.files import paths


def write(path: str | os.PathLike[str], content: bytes | str) -> None:
    path = paths.expand(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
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
