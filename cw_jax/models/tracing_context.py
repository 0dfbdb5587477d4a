"""What a model from another framework must know while JAX traces it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Tracing(NamedTuple):
    # One input, without a batch axis, inside the bounds. None outside an attack, or under the user's `jit`.
    sample: np.ndarray | None = None
    # A search may run a translation of the model. The verdict, and the user's own calls, run the original.
    for_search: bool = False
    # The trace that the library began, if that is the outermost. One of the user's may be cached with its weights.
    own_trace: object = None
    context: tuple[object, ...] = ()  # That of `sample`, if the model takes one.


_current = contextvars.ContextVar[Tracing]("tracing")


def current() -> Tracing:
    return _current.get(Tracing())


@contextlib.contextmanager
def during(tracing: Tracing) -> Iterator[None]:
    token = _current.set(tracing)
    try:
        yield
    finally:
        _current.reset(token)
