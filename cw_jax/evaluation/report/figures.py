"""The plots of one evaluation, or of several together."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cw_jax import norms, plots
from cw_jax.core.arguments import require_choice
from cw_jax.core.arithmetic import take
from cw_jax.evaluation import budgets
from cw_jax.evaluation.findings import Accuracy, Findings

CURVE_POINTS = 400
MOST_TICKS = 7
DODGE = 0.012  # Of the axis, between the models' points at one budget.


def accuracy(models: Mapping[str, Findings], norm: str | None, ax: Axes | Sequence[Axes] | None) -> Figure:
    """A panel for each norm, and a line for each model."""
    shown = list(dict.fromkeys(name for findings in models.values() for name in findings.results))
    shown = shown if norm is None else [require_choice("norm", norm, shown)]
    if ax is None:
        ax = plots.ShowableFigure(figsize=(4.4 * len(shown), 3.2), layout="constrained").subplots(1, len(shown))
    if len(panels := np.ravel(np.array(ax, object))) != len(shown):
        raise ValueError(f"There are {len(panels)} axes for the norms {shown}. Give one for each, or choose a norm.")
    for axes, name in zip(panels, shown, strict=True):
        _panel(axes, models, name)
    return panels[0].figure


def closest(findings: Findings, norm: str, ax: Axes | None = None) -> Figure:
    if findings.x is None:
        raise ValueError("This folder is older than cw_jax 0.5, and lacks the inputs. Give them to cw.plots.examples.")
    result, rows = findings.results[norm], findings.closest_rows(norm)
    chosen = take(result, rows).replace(record=result.record)
    return plots.examples(findings.x[rows], chosen, class_names=findings.class_names, ax=ax)


def _panel(axes: Axes, models: Mapping[str, Findings], norm: str) -> None:
    drawn = {name: findings for name, findings in models.items() if norm in findings.results}
    points = {name: _points(findings, norm) for name, findings in drawn.items()}
    end, handles = 1.05 * max(own[-1] for own in points.values()) or 1, []
    for place, (name, findings) in enumerate(drawn.items()):
        at = np.append(points[name], [end] * (norm in findings.curves))
        value, low, high = np.transpose([Accuracy.of(findings.robust(norm, budget)) for budget in at])
        # A model keeps its colour in every panel. Alone, it takes the next colour of the axes.
        colour = f"C{list(models).index(name)}" if len(models) > 1 else None
        if norm in findings.curves:
            (line,) = axes.step(at, value, where="post", color=colour)
            axes.fill_between(at, low, high, step="post", alpha=0.2, linewidth=0, color=line.get_color())
        else:
            at, errors = at + DODGE * end * (place - (len(drawn) - 1) / 2), np.abs([value - low, high - value])
            line = axes.errorbar(at, value, errors, fmt="o:", color=colour, capsize=3, markersize=4).lines[0]
        handles.append(line)
    if len(models) > 1 or any(models):
        for text in axes.legend(handles, list(drawn), frameon=False).get_texts():
            text.set_parse_math(False)
    given = budgets.distinct([0, *(budget for findings in drawn.values() for budget in findings.budgets.get(norm, ()))])
    if any(norm in findings.curves for findings in drawn.values()) or len(given) > MOST_TICKS:
        eight_bit = norm == "linf" and all(findings.eight_bit for findings in drawn.values())
        given = budgets.round_budgets(end, whole=norm == "l0", eight_bit=eight_bit)
        axes.set_xlim(-DODGE * len(drawn) * end, end)
    axes.set_xticks(ticks := [tick for tick in given if tick <= end], list(map(budgets.as_text, ticks)))
    axes.set(xlabel=f"{norms.typeset(norm)} budget", ylabel="accuracy", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)


def _points(findings: Findings, norm: str) -> np.ndarray:
    if norm not in findings.curves:
        return np.unique([0, *findings.budgets[norm]])
    steps = np.unique([0, *findings.distances[norm][findings.results[norm].success]])
    return steps[np.linspace(0, len(steps) - 1, min(len(steps), CURVE_POINTS)).round().astype(int)]
