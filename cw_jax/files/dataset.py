"""Labelled inputs in memory."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

DEFAULT_SPLIT = "test"
MOST_VALUES = 2**30  # As float32 with their adversarial copies, about 8 GiB for each norm.


class Dataset(NamedTuple):
    """Inputs as stored (images are uint8 NHWC), their class indices, and names for classes and rows where known."""

    x: np.ndarray
    labels: np.ndarray
    class_names: list[str] | None = None
    names: list[str] | None = None


class Rows(Dataset):
    """From a table. The names of its columns are no item of the tuple, which users may unpack."""

    feature_names: list[str] | None = None


def feature_names_of(data: object) -> list[str] | None:
    """Of a DataFrame, or of a table from `load_data`."""
    names = getattr(data, "columns", None) if hasattr(data, "select_dtypes") else getattr(data, "feature_names", None)
    return None if names is None else list(map(str, names))


Data = ArrayLike | Dataset | Iterable[Any]


def require_room(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise ValueError(f"Inputs of shape {shape} exceed the limit of {MOST_VALUES:,} values. Load fewer, with count.")
