"""What `cw.evaluate` returns."""

import html
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cw_jax.core.arguments import require_choice
from cw_jax.evaluation.findings import Findings
from cw_jax.evaluation.report import folders
from cw_jax.files import paths

# Matplotlib takes longer to import than a small evaluation to run.
if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Evaluation(Findings):
    """What `cw.evaluate` found. It prints as a summary, and displays as the report in a notebook.

    Attributes:
        results: For each norm, a `Result` with the closest example found for each input.
        distances: For each norm, each input's distance. With `levels` it is counted in whole levels. For a norm that
            was only in `budgets`, it is that of the first example found, and not the least.
        budgets: For each norm, those that you gave.
        checks: Every check for a misleading answer, with its `name`, `outcome`, `finding` and `remedy`.
    """

    def plot_accuracy(self, norm: str | None = None, *, ax: "Axes | Sequence[Axes] | None" = None) -> "Figure":
        """Draw accuracy against budget, with its 95% interval.

        Args:
            norm: The one to draw. By default each has a panel.
            ax: Matplotlib axes to draw in, one for each norm drawn.

        Returns:
            A matplotlib figure.
        """
        from cw_jax.evaluation.report import figures

        return figures.accuracy({"": self}, norm, ax)

    def plot_examples(self, norm: str, *, ax: "Axes | None" = None) -> "Figure":
        """Draw the closest examples found, for images.

        Args:
            norm: The name of one of the norms evaluated.
            ax: Matplotlib axes, whose place the pictures take.

        Returns:
            A matplotlib figure.
        """
        from cw_jax.evaluation.report import figures

        return figures.closest(self, require_choice("norm", norm, self.results), ax)

    def to_html(self) -> str:
        """The report.

        Returns:
            One web page, with its pictures inside it.
        """
        from cw_jax.evaluation.report import page

        return page.page(self)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write report.html, inputs.csv, summary.json, the inputs, and each norm's result. `cw.load` reopens them.

        Args:
            folder: Where to write.
            overwrite: Whether to replace an earlier report there.
        """
        folders.write(paths.expand(folder), self, overwrite)

    def _repr_html_(self) -> str:
        # A frame keeps the page's style out of the notebook.
        return (
            f'<iframe sandbox srcdoc="{html.escape(self.to_html())}" style="width:100%;height:52rem;border:0"></iframe>'
        )
