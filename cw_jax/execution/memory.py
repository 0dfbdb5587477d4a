"""Telling that memory ran out, which each library reports in its own words."""

import contextlib
import re
from collections.abc import Iterator

OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory|can't allocate memory|Unable to allocate|bad_alloc", re.I)
TOO_LARGE = "The device's memory cannot hold the model's gradient for even one input."


def ran_out(error: Exception) -> bool:
    return bool(OUT_OF_MEMORY.search(str(error)))


@contextlib.contextmanager
def on_one_input() -> Iterator[None]:
    """For work that cannot be split any further."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if ran_out(error):
            raise MemoryError(TOO_LARGE) from error
        raise
