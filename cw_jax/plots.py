"""Pictures of results, as matplotlib figures."""

import io
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from cw_jax import norms
from cw_jax.core.history import MARKS
from cw_jax.core.result import Result, Status
from cw_jax.files.image_batches import are_images, channels_last

__all__ = ["examples", "history"]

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

    grid, has_classes = _grid(3, len(before), ax), result.record is None or result.record.has_classes
    has_classes &= np.ndim(result.label) == np.ndim(result.prediction) == 1
    for row, column in enumerate(grid.T):
        change = after[row] - before[row]
        pictures = before[row], 0.5 + change / (2 * np.abs(change).max() or 1), after[row]
        titles = (
            "target " * result.targeted + name(result.label[row]) if has_classes else "",
            f"{norms.typeset(result.norm)} {result.distance[row]:.3g}",
            (f"→ {name(result.prediction[row])}" if has_classes else "") if result.success[row] else "not found",
        )
        for axes, picture, colours, title in zip(column, pictures, ("gray", "RdBu_r", "gray"), titles, strict=True):
            axes.imshow(picture, cmap=colours, vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, fontsize=9, parse_math=False)
    for axes, title in zip(grid[:, 0], ("original", "change", "result"), strict=True):
        axes.set_ylabel(title)
    return grid[0, 0].figure


def history(results: Result | Mapping[str, Result], *, ax: Axes | None = None) -> Figure:
    """Draw the median distance against the passes spent, with a band for the middle half of the inputs.

    A line begins where half of the inputs have been fooled. Those that met their goal unchanged are left out.

    Args:
        results: From a call with `history=True`; or several, by name.
        ax: Matplotlib axes to draw in.

    Returns:
        A matplotlib figure.

    Example:
        >>> result = cw.run(cw.attacks.minimal("l2"), lambda x: 2 * x, np.float32([[0.7, 0.3]]), history=True)
        >>> cw.plots.history({"minimal": result}).axes[0].get_xlabel()
        'passes'
    """
    named = results if isinstance(results, Mapping) else {"": results}
    axes, lines = ax or ShowableFigure(figsize=(5.5, 3.4), layout="constrained").subplots(), []
    for result in named.values():
        if result.history is None:
            raise ValueError("This result has no history. Run the attack with history=True.")
        attacked = np.asarray(result.status) != Status.ALREADY
        passes, distance = (np.asarray(part)[attacked if attacked.any() else ~attacked] for part in result.history)
        quartiles = np.quantile(distance, (0.25, 0.5, 0.75), axis=0, method="inverted_cdf")
        low, median, high = np.where(np.isfinite(quartiles), quartiles, np.nan)
        lines += axes.step(marks := np.minimum(MARKS, passes.max()), median, where="post")
        axes.fill_between(marks, low, high, step="post", alpha=0.15, linewidth=0, color=lines[-1].get_color())
    if any(named):
        for text in axes.legend(lines, list(named), frameon=False, fontsize=8).get_texts():
            text.set_parse_math(False)
    names = dict.fromkeys(norms.typeset(result.norm) for result in named.values())
    axes.set(xscale="log", xlabel="passes", ylabel=f"{', '.join(names)} distance")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:,.0f}", minor_formatter="")
    axes.grid(alpha=0.3)
    return axes.figure  # type: ignore[return-value]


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
