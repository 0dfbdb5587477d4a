"""Reading and writing an array a few rows at a time, since the data may be a memory map larger than memory."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

VALUES_AT_ONCE = 2**22
BYTES_IN_MEMORY = 2**29


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each block of rows, after the index of its first."""
    rows = _rows_at_once(array)
    return ((first, array[first : first + rows]) for first in range(0, len(array), rows))


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """One or more arrays with rows alike. If they are large, the result is a map of a nameless temporary file."""
    # The examples need room there too, and a stream may have no end.
    most, count = shutil.disk_usage(tempfile.gettempdir()).free // 2, 0
    with tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY) as file:
        for part in parts:
            file.write(part.tobytes())
            count += len(part)
            if file.tell() > max(most, BYTES_IN_MEMORY):
                raise ValueError(f"{count:,} inputs fill half the free space in {tempfile.gettempdir()}. Give fewer.")
        if file.tell() > BYTES_IN_MEMORY:
            file.flush()
            return np.memmap(file, part.dtype, "r+", shape=(count, *part.shape[1:]))
        file.seek(0)
        return np.frombuffer(bytearray(file.read()), part.dtype).reshape(count, *part.shape[1:])


def rows_of(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """`array[rows]`, which stays on disk if it is large."""
    if isinstance(rows, slice) or not isinstance(array, np.memmap) or len(rows) == 0:
        return array[rows]
    step = _rows_at_once(array)
    return joined(array[rows[first : first + step]] for first in range(0, len(rows), step))


def _rows_at_once(array: np.ndarray) -> int:
    return max(1, VALUES_AT_ONCE * len(array) // max(array.size, 1))
