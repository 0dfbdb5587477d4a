"""Reading an array a few rows at a time, since the data may be a memory map larger than memory."""

from collections.abc import Iterator

import numpy as np

VALUES_AT_ONCE = 2**22


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each block of rows, after the index of its first."""
    rows = max(1, VALUES_AT_ONCE * len(array) // max(array.size, 1))
    return ((first, array[first : first + rows]) for first in range(0, len(array), rows))
