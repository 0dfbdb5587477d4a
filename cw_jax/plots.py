"""Pictures of results, as matplotlib figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cw_jax import norms
from cw_jax.core.result import Result

LONGEST_NAME = 16


def examples(x: Any, result: Result, *, count: int = 10, class_names: Sequence[str] | None = None) -> Figure:
    """The first `count` images (NHWC, NCHW or NHW), each above its change, amplified, and its adversarial example."""
    before, after = channels_last(x[:count]), channels_last(result.x[:count])
    if len(before) == 0:
        raise ValueError("There are no examples to draw.")
    darkest, brightest = min(before.min(), after.min()), max(before.max(), after.max())
    before, after = ((images - darkest) / (brightest - darkest or 1) for images in (before, after))

    def name(index: int) -> str:
        return str(int(index) if class_names is None else class_names[index])[:LONGEST_NAME]

    figure = Figure(figsize=(1.15 * len(before) + 0.5, 4.3), layout="constrained")
    grid = figure.subplots(3, len(before), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, column in enumerate(grid.T):
        change = after[row] - before[row]
        pictures = before[row], 0.5 + change / (2 * np.abs(change).max() or 1), after[row]
        titles = (
            "target " * result.targeted + name(result.label[row]),
            f"{norms.NAMES[result.norm]} {result.distance[row]:.3g}",
            f"→ {name(result.prediction[row])}" if result.success[row] else "not found",
        )
        for axes, picture, colours, title in zip(column, pictures, ("gray", "RdBu_r", "gray"), titles, strict=True):
            axes.imshow(picture, cmap=colours, vmin=0, vmax=1)
            axes.set_title(title, fontsize=9, parse_math=False)
    for axes, title in zip(grid[:, 0], ("original", "change", "result"), strict=True):
        axes.set_ylabel(title)
    return figure


def are_images(x: Any) -> bool:
    return x.ndim == 3 or (x.ndim == 4 and not {1, 3}.isdisjoint((x.shape[1], x.shape[-1])))


def channels_last(images: Any) -> np.ndarray:
    images = np.asarray(images, np.float32)
    if not are_images(images):
        raise ValueError(f"This needs a batch of grey or RGB images; got shape {images.shape}.")
    return np.moveaxis(images, 1, -1) if images.ndim == 4 and images.shape[-1] not in (1, 3) else images
