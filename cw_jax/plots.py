"""Pictures of results, as matplotlib figures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cw_jax import norms
from cw_jax.result import Result


def examples(x: Any, result: Result, *, count: int = 10, bounds: tuple[float, float] | None = None) -> Figure:
    """The first `count` images (NHWC, NCHW or NHW), each above its perturbation and its adversarial example."""
    x = np.asarray(x[:count])
    low, high = bounds or ((0, 255) if x.dtype == np.uint8 else (0, 1))
    before, after = ((_channels_last(images) - low) / (high - low) for images in (x, result.x[:count]))
    figure = Figure(figsize=(1.15 * len(x) + 0.5, 4.3), layout="constrained")
    grid = figure.subplots(3, len(x), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (top, middle, bottom) in enumerate(grid.T):
        change = after[row] - before[row]
        top.imshow(before[row], cmap="gray", vmin=0, vmax=1)
        middle.imshow(0.5 + change / (2 * np.abs(change).max() or 1), cmap="RdBu_r", vmin=0, vmax=1)
        bottom.imshow(after[row], cmap="gray", vmin=0, vmax=1)
        top.set_title(f"{'target' if result.targeted else 'label'} {result.label[row]}", fontsize=9)
        middle.set_title(f"{norms.NAMES[result.norm]} {result.distance[row]:.3g}", fontsize=9)
        bottom.set_title(f"seen as {result.prediction[row]}" if result.success[row] else "not found", fontsize=9)
    for axes, name in zip(grid[:, 0], ("original", "change", "result"), strict=True):
        axes.set_ylabel(name)
    return figure


def _channels_last(images: Any) -> np.ndarray:
    images = np.asarray(images, np.float32)
    if images.ndim == 4 and images.shape[-1] not in (1, 3):
        images = np.moveaxis(images, 1, -1)
    if images.ndim != 3 and not (images.ndim == 4 and images.shape[-1] in (1, 3)):
        raise ValueError(f"Only batches of grey or RGB images can be drawn; got shape {images.shape}.")
    return images
