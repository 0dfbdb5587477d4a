"""Inputs that come a batch or an example at a time: a DataLoader, a data set of another library, or any iterable."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from cw_jax.core.arguments import on_host

INPUT_KEYS = ("x", "pixel_values", "image", "images", "img", "input", "inputs", "features")
LABEL_KEYS = ("y", "label", "labels", "target", "fine_label")
ENDLESS = -1  # TensorFlow's cardinality of a repeated data set.

Batch = tuple[np.ndarray, np.ndarray | None]


def is_stream(data: object) -> bool:
    """Anything that NumPy would not take as one array."""
    if isinstance(data, list | tuple):
        return bool(data) and (_is_pair(data) or _is_pair(data[0]) or isinstance(data[0], Mapping))
    iterable = isinstance(data, Iterable) or _holds_examples(data)
    return iterable and not hasattr(data, "__array__") and not isinstance(data, str | bytes | range | memoryview)


def batches(data: Any) -> Iterator[Batch]:
    """With inputs of one shape and type, and labels for all or for none."""
    if hasattr(data, "cardinality") and data.cardinality() == ENDLESS:
        raise ValueError("This data set repeats for ever. Take a part of it, with .take(count).")
    if isinstance(data, Mapping) and data.keys().isdisjoint(INPUT_KEYS):
        raise TypeError(f"x is a mapping of {', '.join(map(repr, data))}. Give one of those, such as the test split.")
    examples, first = _holds_examples(data), None
    if isinstance(data, Mapping) or _is_pair(data):
        data = [data]
    elif not isinstance(data, Iterable):
        data = map(data.__getitem__, range(len(data)))
    for number, item in enumerate(data):
        x, labels = _read(item)
        if examples or labels is not None and labels.shape[:1] != x.shape[:1]:
            x, labels = x[None], None if labels is None else labels[None]
        form = f"{x.dtype} inputs of shape {x.shape[1:]}{', with no labels' * (labels is None)}"
        if form != (first := first or form):
            raise ValueError(f"Item {number} of the data has {form}, but the first has {first}. Make them all alike.")
        yield x, labels
    if first is None:
        raise ValueError("The data gave no inputs. An iterator can be used only once.")


def _holds_examples(data: object) -> bool:
    """PyTorch's and Hugging Face's data sets, which can be indexed, are never batched."""
    return hasattr(data, "__getitem__") and any(kind.__name__ == "Dataset" for kind in type(data).__mro__)


def _is_pair(item: Any) -> bool:
    """Of inputs and their labels, which have fewer axes or another length."""
    if not isinstance(item, list | tuple) or len(item) < 2 or isinstance(item[0], list | tuple | Mapping):
        return False
    return _is_picture(item[0]) or np.shape(item[0]) not in ((), np.shape(item[1]))


def _is_picture(value: object) -> bool:
    """One of Pillow's, which is slow to import."""
    return hasattr(value, "getbands")


def _read(item: Any) -> Batch:
    x: Any
    if isinstance(item, Mapping):
        x, labels = (next((item[key] for key in keys if key in item), None) for keys in (INPUT_KEYS, LABEL_KEYS))
        if x is None:
            raise ValueError(f"The data's items hold {', '.join(item)}. One must be named {', '.join(INPUT_KEYS)}.")
    else:
        x, labels, *_ = itertools.chain(item if isinstance(item, list | tuple) else [item], [None])
    if _is_picture(x):
        from cw_jax.files.images import to_picture

        x = np.atleast_3d(np.asarray(to_picture(x).image))
    return np.asarray(on_host(x)), None if labels is None else np.asarray(on_host(labels))
