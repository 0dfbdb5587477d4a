"""What an evaluation found, as numbers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.ticker import MaxNLocator

from cw_jax.core.arguments import require_choice, require_range
from cw_jax.core.result import Result, Status
from cw_jax.evaluation.diagnostics import Sign
from cw_jax.execution.blocks import blocks
from cw_jax.norms import Norm, is_built_in, title

BUDGET_SLACK = 1e-5  # A distance of 8/255 may be a few roundings above the budget 8/255.


class Accuracy(NamedTuple):
    """A share of the inputs, with Wilson's confidence interval for the population they were drawn from."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, correct: np.ndarray, level: float = 0.95) -> "Accuracy":
        share, count, z = float(correct.mean()), len(correct), NormalDist().inv_cdf((1 + level) / 2)
        centre, shrink = share + z * z / (2 * count), 1 + z * z / count
        spread = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count**2))
        return cls(share, max(0, (centre - spread) / shrink), min(1, (centre + spread) / shrink))

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Findings:
    """`results` holds the closest example for each input, by norm. Every distance is an upper bound."""

    x: np.ndarray
    correct: np.ndarray  # For a random model, the share of draws that are.
    norms: dict[str, Norm]
    results: dict[str, Result]
    warnings: list[Sign]
    class_names: Sequence[str] | None = None
    names: Sequence[str] | None = None

    @property
    def clean_accuracy(self) -> float:
        """The share of the inputs that the model accepts and classifies correctly, on average over its draws."""
        return float(self.correct.mean())

    @functools.cached_property
    def distances(self) -> dict[str, np.ndarray]:
        """For each norm, each input's distance. With `levels` it is counted in whole levels, however `x` is rounded."""
        return {name: _in_whole_levels(self.x, result, self.norms[name]) for name, result in self.results.items()}

    def robust_accuracy(self, norm: str, budget: float, level: float = 0.95) -> Accuracy:
        """The accuracy under attack: inputs with a known example within `budget` count as wrong.

        Args:
            norm: The name of one of the norms evaluated.
            budget: In the input's units.
            level: Of the confidence interval.

        Returns:
            The `value`, and Wilson's interval from `low` to `high`. `cw.evaluate` has an example.
        """
        require_choice("norm", norm, self.results)
        if not budget >= 0:
            raise ValueError(f"budget must be at least 0; got {budget}.")
        if self.x.dtype.kind in "iu" and 0 < budget < 1 and is_built_in(self.norms[norm]):
            raise ValueError(
                f"The inputs are whole numbers, so nothing can change within a budget of {budget:g}. Budgets are in "
                "the inputs' own units: on uint8 images, 8/255 of the range is a budget of 8."
            )
        return self.accuracy_at(norm, budget, require_range("level", level, 0, 1))

    def accuracy_at(self, norm: str, budget: float, level: float = 0.95) -> Accuracy:
        result = self.results[norm]
        beyond = self.distances[norm] > budget * (1 + BUDGET_SLACK)
        return Accuracy.of(self.correct * ((result.status == Status.NOT_FOUND) | (result.success & beyond)), level)

    def median_distance(self, norm: str) -> float:
        """Over the correctly classified inputs that gave no numerical trouble. A failure counts as infinitely far."""
        distances = self.distances[norm][(self.correct >= 0.5) & (self.results[norm].status <= Status.NOT_FOUND)]
        return float(np.median(distances)) if distances.size else math.nan

    def budgets(self, norm: str) -> list[float]:
        """Round budgets that span the distances found."""
        found = self.results[norm].distance[self.results[norm].status == Status.FOUND]
        if found.size == 0:
            return [0.0]
        whole = self.norms[norm].counts_pixels or self.x.dtype.kind in "iu"
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole).tick_values(0, found.max())
        return [float(f"{tick:.6g}") for tick in ticks if tick >= 0]

    def closest_rows(self, norm: str, count: int = 8) -> np.ndarray:
        result = self.results[norm]
        found = np.flatnonzero(result.status == Status.FOUND)
        return found[np.argsort(result.distance[found])][:count]

    def class_name(self, index: int) -> str:
        return str(self.class_names[index]) if self.class_names is not None else str(index)

    def __repr__(self) -> str:
        lines = [f"Clean accuracy {Accuracy.of(self.correct)} on {len(self.x)} inputs"]
        for norm in self.results:
            curve = ", ".join(
                f"{self.robust_accuracy(norm, budget).value:.1%} at {budget:g}" for budget in self.budgets(norm)[1:]
            )
            lines.append(
                f"{title(norm)}: median distance {self.median_distance(norm):.4g}" + (curve and f"; accuracy {curve}")
            )
        warnings = [f"Warning, {sign.name}: {sign.finding} {sign.remedy}" for sign in self.warnings]
        return "\n".join(lines + (warnings or ["No problem detected by the checks. Distances are upper bounds."]))


def _in_whole_levels(x: np.ndarray, result: Result, norm: Norm) -> np.ndarray:
    """Data in float16, or saved to a few decimals, lies a little off its levels, and so do its distances."""
    record, distance = result.record, result.distance.copy()
    if record is None or record.levels is None or norm.counts_pixels or x.dtype.kind in "iu":
        return distance
    spacing = (record.high.astype(float) - record.low) / (record.levels - 1)
    for first, block in blocks(x):
        rows = slice(first, first + len(block))
        delta = (
            np.round((result.x[rows].astype(float) - block.astype(float)) / np.where(spacing > 0, spacing, 1)) * spacing
        )
        distance[rows] = np.where(result.success[rows], jax.vmap(norm.distance)(delta.astype(distance.dtype)), np.inf)
    return distance
