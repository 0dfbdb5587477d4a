"""Which batches of inputs are images, and where their channels are."""

import jax
import numpy as np
from numpy.typing import ArrayLike


def are_images(x: np.ndarray | jax.Array) -> bool:
    return x.ndim == 3 or (x.ndim == 4 and not {1, 3}.isdisjoint((x.shape[1], x.shape[-1])))


def channels_last(images: ArrayLike) -> np.ndarray:
    images = np.asarray(images, np.float32)
    if not are_images(images):
        raise ValueError(f"This needs a batch of grey or RGB images; got shape {images.shape}.")
    return np.moveaxis(images, 1, -1) if images.ndim == 4 and images.shape[-1] not in (1, 3) else images
