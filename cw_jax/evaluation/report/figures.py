"""The report's plots."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cw_jax import norms, plots
from cw_jax.core.arithmetic import take
from cw_jax.evaluation.findings import Findings

CURVE_POINTS = 400


def accuracy(findings: Findings) -> Figure:
    figure = plots.ShowableFigure(figsize=(4.4 * len(findings.results), 3.2), layout="constrained")
    for axes, (norm, result) in zip(
        figure.subplots(1, len(findings.results), squeeze=False)[0], findings.results.items(), strict=True
    ):
        steps = np.unique([0, *findings.distances[norm][result.success]])
        steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), CURVE_POINTS)).round().astype(int)]
        budgets = np.append(steps, 1.05 * steps[-1] or 1)
        value, low, high = np.transpose([findings.accuracy_at(norm, budget) for budget in budgets])
        axes.step(budgets, value, where="post")
        axes.fill_between(budgets, low, high, step="post", alpha=0.2, linewidth=0)
        axes.set(xlabel=f"{norms.typeset(norm)} budget", ylabel="accuracy", xlim=(0, budgets[-1]), ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.locator_params("x", nbins=5)
        axes.grid(alpha=0.3)
    return figure


def closest(findings: Findings, norm: str) -> Figure:
    result, rows = findings.results[norm], findings.closest_rows(norm)
    chosen = take(result, rows).replace(record=result.record)
    return plots.examples(findings.x[rows], chosen, class_names=findings.class_names)
