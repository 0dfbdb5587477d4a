"""Pictures of results, as matplotlib figures."""

import io
from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cw_jax import norms
from cw_jax.core.result import Result
from cw_jax.files.image_batches import are_images, channels_last

__all__ = ["examples"]

LONGEST_NAME = 16


class ShowableFigure(Figure):
    """A figure that displays like one of pyplot's, but that pyplot holds only while it is shown."""

    def show(self, warn: bool = True) -> None:
        """Show the figure as `pyplot.show` does: below the cell in a notebook, and in a window from a script."""
        from matplotlib import pyplot

        pyplot.close(self)
        # In older matplotlib, `pyplot.figure(self)` refuses a figure that pyplot did not make.
        pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()
        if not pyplot.isinteractive():
            pyplot.close(self)

    def _repr_png_(self) -> bytes:
        # A notebook knows how to draw a plain Figure only after pyplot has been used.
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def examples(
    x: np.ndarray | jax.Array,
    result: Result,
    *,
    count: int = 10,
    class_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw images, each above its change, amplified, and its adversarial example.

    Args:
        x: The grey or RGB images that were attacked: NHWC, NCHW or NHW.
        result: What the attack returned for them.
        count: How many to draw, from the first.
        class_names: For the titles, in the order of the model's outputs.
        ax: Matplotlib axes, whose place the pictures take.

    Returns:
        A matplotlib figure. It displays as the value of a notebook cell, or with its `show` method.

    Example:
        >>> model, (x, labels) = cw.zoo.load("mnist"), cw.zoo.digits(2)
        >>> result = cw.run(cw.attacks.minimal("l2", passes=100), model, x, labels, levels=256)
        >>> figure = cw.plots.examples(x, result)
        >>> figure.savefig("examples.png")
        >>> [axes.get_title() for axes in figure.axes[:2]]
        ['7', '2']
    """
    if not are_images(result.x) or len(result.x[:count]) == 0:
        raise ValueError(f"There are no grey or RGB images to draw; the examples have shape {result.x.shape}.")
    before, after = channels_last(x[:count]), channels_last(result.x[:count])
    darkest, brightest = min(before.min(), after.min()), max(before.max(), after.max())
    before, after = ((images - darkest) / (brightest - darkest or 1) for images in (before, after))

    def name(index: int) -> str:
        return str(int(index) if class_names is None else class_names[index])[:LONGEST_NAME]

    grid = _grid(3, len(before), ax)
    for row, column in enumerate(grid.T):
        change = after[row] - before[row]
        pictures = before[row], 0.5 + change / (2 * np.abs(change).max() or 1), after[row]
        titles = (
            "target " * result.targeted + name(result.label[row]),
            f"{norms.typeset(result.norm)} {result.distance[row]:.3g}",
            f"→ {name(result.prediction[row])}" if result.success[row] else "not found",
        )
        for axes, picture, colours, title in zip(column, pictures, ("gray", "RdBu_r", "gray"), titles, strict=True):
            axes.imshow(picture, cmap=colours, vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, fontsize=9, parse_math=False)
    for axes, title in zip(grid[:, 0], ("original", "change", "result"), strict=True):
        axes.set_ylabel(title)
    return grid[0, 0].figure


def _grid(rows: int, columns: int, ax: Axes | None) -> np.ndarray:
    if ax is None:
        figure = ShowableFigure(figsize=(1.15 * columns + 0.5, 4.3), layout="constrained")
        return figure.subplots(rows, columns, squeeze=False)
    ax.set_axis_off()
    # The top of each cell is left for its title.
    places = (
        (column / columns, 1 - (row + 1) / rows, 0.92 / columns, 0.78 / rows)
        for row, column in np.ndindex(rows, columns)
    )
    return np.array(list(map(ax.inset_axes, places))).reshape(rows, columns)
