"""`cw.compare`: one table and one plot for several models."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tabulate import tabulate

from cw_jax import norms
from cw_jax.evaluation import budgets as budget_lists
from cw_jax.evaluation.budgets import Budgets, as_text
from cw_jax.evaluation.findings import Accuracy, Findings
from cw_jax.evaluation.load import load
from cw_jax.evaluation.report import figures
from cw_jax.evaluation.table import Table
from cw_jax.files import atomic

LATEX_NORMS = {"l2": r"$\ell_2$", "linf": r"$\ell_\infty$", "l1": r"$\ell_1$", "l0": r"$\ell_0$"}
LATEX_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
# After the end of a row, LaTeX would read a leading [ or * as an option.
LATEX_ESCAPES = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: rf"\text{word}{{}}" for sign, word in LATEX_WORDS.items()}
    | {"[": "{[}", "*": "{*}"}
)
CAPTION = "Accuracy in percent, with 95% confidence intervals."
WARNED = "The checks warned of a misleading answer."


class Column(NamedTuple):
    norm: str
    budget: float


class Comparison(Table):
    """What `cw.compare` returns: a `Table` with a row for each model.

    Its columns are `model`, `inputs`, `clean`, one such as `linf 8/255` for each budget, and `warnings`. Each accuracy
    has two more, such as `clean low` and `clean high`, for its 95% interval.
    """

    def __init__(self, models: dict[str, Findings], budgets: list[Column]) -> None:
        self._models, self._budgets = models, budgets
        titles = ["clean", *(f"{norm} {as_text(budget)}" for norm, budget in budgets)]
        super().__init__(
            {"model": name, "inputs": len(findings.correct)}
            | {
                title + end: figure
                for title, accuracy in zip(titles, self._accuracies(findings), strict=True)
                for end, figure in zip(("", " low", " high"), accuracy or [None] * 3, strict=True)
            }
            | {"warnings": ", ".join(dict.fromkeys(sign.name for sign in findings.warnings))}
            for name, findings in models.items()
        )

    def to_latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """The table for a paper, as a `tabular` that needs the package booktabs.

        Args:
            path: A file to write the text to, if any.

        Returns:
            The text.
        """
        head, *body = self._cells(_latex, LATEX_NORMS, r"{:.1f} {{\scriptsize [{:.1f}, {:.1f}]}}", r"$^\dagger$", "--")
        rows = [" & ".join(cells) + r" \\" for cells in (head, *body)]
        note = [rf"\multicolumn{{{len(head)}}}{{l}}{{\footnotesize $^\dagger${WARNED}}}"] * self._warned
        begin = [f"% {CAPTION}", rf"\begin{{tabular}}{{lr{'c' * (len(head) - 2)}}}", r"\toprule"]
        return _written(path, [*begin, rows[0], r"\midrule", *rows[1:], r"\bottomrule", *note, r"\end{tabular}"])

    def to_markdown(self, path: str | os.PathLike[str] | None = None) -> str:
        """The table as Markdown.

        Args:
            path: A file to write the text to, if any.

        Returns:
            The text.
        """
        return _written(path, [self._shown(_markdown, "github"), "", self._caption])

    def plot(self, ax: Axes | Sequence[Axes] | None = None, *, norm: str | None = None) -> Figure:
        """Draw each model's accuracy against the budget, with its 95% interval.

        Args:
            ax: Matplotlib axes to draw in, one for each norm drawn.
            norm: The one to draw. By default each has a panel.

        Returns:
            A matplotlib figure.
        """
        return figures.accuracy(self._models, norm, ax)

    def __repr__(self) -> str:
        return f"{self._shown(str, 'github')}\n\n{self._caption}"

    def _repr_html_(self) -> str:
        return f"{self._shown(str, 'html')}<p>{self._caption}</p>"

    @property
    def _warned(self) -> bool:
        return any(findings.warnings for findings in self._models.values())

    @property
    def _caption(self) -> str:
        return CAPTION + f" (!) {WARNED}" * self._warned

    def _accuracies(self, findings: Findings) -> list[Accuracy | None]:
        robust = (findings.robust_accuracy(*column) if findings.decides(*column) else None for column in self._budgets)
        return [Accuracy.of(findings.correct), *robust]

    def _shown(self, escape: Callable[[str], str], style: str) -> str:
        cells = self._cells(escape, norms.NAMES, "{:.1f} ({:.1f} to {:.1f})", " (!)", "-")
        return str(tabulate(cells, "firstrow", style, disable_numparse=True))

    def _cells(
        self, escape: Callable[[str], str], titles: dict[str, str], form: str, mark: str, missing: str
    ) -> list[list[str]]:
        head = (f"{titles.get(norm) or escape(norm)} {as_text(budget)}" for norm, budget in self._budgets)
        rows = [["Model", "Inputs", "Clean", *head]]
        for name, findings in self._models.items():
            shares = (form.format(*np.multiply(cell, 100)) if cell else missing for cell in self._accuracies(findings))
            rows.append(
                [escape(" ".join(name.split())) + mark * bool(findings.warnings), str(len(findings.correct)), *shares]
            )
        return rows


def compare(evaluations: Mapping[str, Findings | str | os.PathLike[str]], budgets: Budgets | None = None) -> Comparison:
    """Put several models' accuracies side by side, with their intervals.

    Args:
        evaluations: For each model's name, its `Evaluation`, or the folder where that was saved.
        budgets: The columns, as for `cw.evaluate`. By default, all the budgets that any evaluation was given, or round
            ones in a norm that has none. A cell is empty where an evaluation did not decide its budget.

    Returns:
        The table. It has `to_latex`, `to_markdown`, `to_csv` and `plot`.

    Example:
        >>> x, budgets = np.float32([[0.7, 0.3], [0.1, 0.9]]), {"linf": 0.25}
        >>> plain = cw.evaluate(lambda x: 2 * x, x, [0, 1], budgets=budgets)
        >>> biased = cw.evaluate(lambda x: 2 * x + np.float32([0.4, 0]), x, [0, 1], budgets=budgets)
        >>> cw.compare({"plain": plain, "biased": biased})["linf 0.25"].tolist()
        [0.5, 1.0]
    """
    if not isinstance(evaluations, Mapping) or not evaluations:
        raise TypeError('compare takes a dict from names to evaluations, such as {"mine": evaluation}.')
    models = {str(name): load(one) if isinstance(one, str | os.PathLike) else one for name, one in evaluations.items()}
    for name, findings in models.items():
        if not isinstance(findings, Findings):
            raise TypeError(f"{name!r} must be an evaluation or its folder; got a {type(findings).__name__}.")
    wanted = budget_lists.by_name(budgets) or _shared_budgets(list(models.values()))
    columns = [Column(norm, budget) for norm, own in wanted.items() for budget in own]
    for norm, budget in columns:
        if not any(findings.decides(norm, budget) for findings in models.values()):
            raise ValueError(f"None of the evaluations decided the budget {as_text(budget)} in {norms.title(norm)}.")
    return Comparison(models, columns)


def _shared_budgets(models: list[Findings]) -> dict[str, list[float]]:
    shared = {}
    for norm in dict.fromkeys(norm for findings in models for norm in findings.results):
        given = [budget for findings in models for budget in findings.budgets.get(norm, ())]
        shown = (findings.shown_budgets(norm) for findings in models if norm in findings.results)
        shared[norm] = budget_lists.distinct(given) or max(shown, key=lambda own: own[-1:])
    return shared


def _latex(text: str) -> str:
    return text.translate(LATEX_ESCAPES)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)


def _written(path: str | os.PathLike[str] | None, lines: list[str]) -> str:
    text = "\n".join(lines) + "\n"
    if path is not None:
        atomic.write(path, text)
    return text
