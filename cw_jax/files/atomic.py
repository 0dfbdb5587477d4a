"""Writing a file so that it is either whole or untouched."""

import os
import uuid
from pathlib import Path


def write(path: str | os.PathLike[str], content: bytes | str) -> None:
    path = Path(path)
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
