"""A folder of compiled programs, which any number of processes share. Whatever goes wrong here only costs time."""

import contextlib
import hashlib
import os
import zlib
from pathlib import Path

import platformdirs

from cw_jax.files import atomic, paths

FOLDER, SIZE = "CW_JAX_CACHE_DIR", "CW_JAX_CACHE_MB"
DEFAULT_MB = 1000
SUFFIX = ".cw-program"
CHECKSUM_BYTES = hashlib.sha256().digest_size


def size_limit() -> float:
    """In bytes. At 0 the cache is off."""
    text = os.environ.get(SIZE, "").strip() or DEFAULT_MB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e6
    raise ValueError(f"{SIZE} must be a number of megabytes, or 0 for no cache; got {text!r}.")


def folder() -> Path:
    return paths.expand(os.environ.get(FOLDER) or platformdirs.user_cache_path("cw_jax") / "programs")


def made_folder() -> Path:
    # A program is code, so no other user may put one here.
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder()


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError, zlib.error):
        content = (path := _path(key)).read_bytes()
        if content[:CHECKSUM_BYTES] == _checksum(key, packed := content[CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):  # A folder that is read-only still serves.
                os.utime(path)
            return zlib.decompress(packed)
    return None


def write(key: str, content: bytes) -> None:
    packed = zlib.compress(content, level=1)
    with contextlib.suppress(OSError):
        made_folder()
        if len(packed) + CHECKSUM_BYTES <= size_limit():
            atomic.write(_path(key), _checksum(key, packed) + packed)
        _drop_least_used()


def _drop_least_used() -> None:
    entries, room = [], size_limit()
    for path in folder().glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another process has dropped it.
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


def _path(key: str) -> Path:
    return folder() / (key + SUFFIX)


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()
