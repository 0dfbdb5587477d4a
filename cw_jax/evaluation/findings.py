"""What an evaluation found, as numbers."""

import dataclasses
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from cw_jax import norms
from cw_jax.core.arguments import require_choice, require_range
from cw_jax.core.result import Result, Status
from cw_jax.evaluation.diagnostics import Sign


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
    correct: np.ndarray
    results: dict[str, Result]
    warnings: list[Sign]
    class_names: Sequence[str] | None = None
    names: Sequence[str] | None = None

    @property
    def clean_accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def distances(self) -> dict[str, np.ndarray]:
        return {norm: result.distance for norm, result in self.results.items()}

    def robust_accuracy(self, norm: str, budget: float, level: float = 0.95) -> Accuracy:
        """The share of inputs that are classified correctly and have no known example within `budget`."""
        result = self.results[require_choice("norm", norm, self.results)]
        if not budget >= 0:
            raise ValueError(f"budget must be at least 0; got {budget}.")
        # A distance of 8/255 may be a rounding above the budget 8/255.
        holds = (result.status == Status.NOT_FOUND) | (result.success & (result.distance > budget * (1 + 1e-4)))
        return Accuracy.of(self.correct & holds, require_range("level", level, 0, 1))

    def median_distance(self, norm: str) -> float:
        """Over the correctly classified inputs that gave no numerical trouble. A failure counts as infinitely far."""
        result = self.results[norm]
        distances = result.distance[self.correct & (result.status <= Status.NOT_FOUND)]
        return float(np.median(distances)) if distances.size else math.nan

    def budgets(self, norm: str) -> list[float]:
        """Round budgets that span the distances found."""
        found = self.results[norm].distance[self.results[norm].status == Status.FOUND]
        if found.size == 0:
            return [0.0]
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10], integer=norm == "l0").tick_values(0, found.max())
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
                f"{norms.NAMES[norm]}: median distance {self.median_distance(norm):.4g}"
                + (curve and f"; accuracy {curve}")
            )
        warnings = [f"Warning, {sign.name}: {sign.finding} {sign.remedy}" for sign in self.warnings]
        return "\n".join(lines + (warnings or ["No problem detected by the checks. Distances are upper bounds."]))
