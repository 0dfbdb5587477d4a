"""Whatever a call is given as its data, as arrays in the form that the model takes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from cw_jax.core.features import with_indices
from cw_jax.core.threat import BRIGHTEST
from cw_jax.files import streams
from cw_jax.files.blocks import blocks, joined
from cw_jax.files.dataset import Dataset, feature_names_of
from cw_jax.models.frameworks import takes_channels_first


def as_arrays(model: object, x: Any, labels: Any, options: Any) -> tuple[Dataset, Any]:
    """The data, and the options to attack it with. An array is left as it is."""
    if isinstance(options.get("one_hot"), list | tuple) and (columns := feature_names_of(x)):
        options = options | {"one_hot": with_indices(options["one_hot"], columns)}
    if not isinstance(x, Dataset) and not streams.is_stream(x):
        return Dataset(x, labels), options
    data, found = (x, [x.labels]) if isinstance(x, Dataset) else (Dataset(x, labels), [])
    if isinstance(x, Dataset):
        parts: Iterator[np.ndarray] = (block for _, block in blocks(x.x))
    else:
        parts = _inputs(streams.batches(x), found)
    first = next(parts, data.x)
    parts = itertools.chain([first], parts)
    if first.dtype == np.uint8 and (isinstance(x, Dataset) or first.ndim > 2):
        if takes_channels_first(model) and _is_nhwc(first):
            parts = (np.moveaxis(part, -1, 1) for part in parts)
        bounds = (0, 1) if options.get("bounds") is None else options["bounds"]
        low, high = (np.asarray(bound, np.float32) for bound in bounds)
        inputs = joined(low + (high - low) * part.astype(np.float32) / BRIGHTEST for part in parts)
        options = {"levels": BRIGHTEST + 1} | options
    else:
        inputs = x.x if isinstance(x, Dataset) else joined(parts)
    if labels is None and found and options.get("targets") is None:
        labels = np.concatenate(found)
    return data._replace(x=inputs, labels=labels), options


def _inputs(batches: Iterator[streams.Batch], found: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The labels are added to `found`."""
    for x, labels in batches:
        found += [] if labels is None else [labels]
        yield x


def _is_nhwc(images: np.ndarray) -> bool:
    return images.ndim == 4 and images.shape[-1] in (1, 3) and images.shape[1] not in (1, 3)
