"""What an evaluation found, as numbers."""

import dataclasses
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cw_jax import norms
from cw_jax.core.arguments import require_choice, require_range, require_whole_budget
from cw_jax.core.record import Record
from cw_jax.core.result import Result, Status
from cw_jax.evaluation import budgets
from cw_jax.evaluation.diagnostics import WARNING, Check, Sign
from cw_jax.evaluation.study import standing
from cw_jax.evaluation.table import Table
from cw_jax.goals import multilabel

MOST_SHOWN = 8  # Values of one label.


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

    x: np.ndarray | None  # A folder of format version 1 lacks the inputs.
    correct: np.ndarray  # For a random model, the share of draws that are.
    results: dict[str, Result]
    distances: dict[str, np.ndarray]
    budgets: dict[str, list[float]]
    curves: list[str]  # The norms in which distances were minimised, so that any budget can be read off.
    checks: list[Check]
    eight_bit: bool  # The inputs are images whose values are multiples of 1/255.
    model_name: str
    data_name: str
    class_names: Sequence[str] | None
    names: Sequence[str] | None
    feature_names: Sequence[str] | None = None

    @property
    def clean_accuracy(self) -> float:
        """The share of the inputs that the model accepts and classifies correctly, on average over its draws."""
        return float(self.correct.mean())

    @property
    def warnings(self) -> list[Sign]:
        """The signs of a misleading answer, each with its `name`, `finding` and `remedy`."""
        return [Sign(check.name, check.finding, check.remedy) for check in self.checks if check.outcome == WARNING]

    @property
    def labels(self) -> np.ndarray:
        return next(iter(self.results.values())).label

    @property
    def has_classes(self) -> bool:
        return self._record is None or self._record.has_classes

    @property
    def _record(self) -> Record | None:
        return next(iter(self.results.values())).record

    def robust_accuracy(self, norm: str, budget: float, level: float = 0.95) -> Accuracy:
        """The accuracy under attack: inputs with a known example within `budget` count as wrong.

        Args:
            norm: The name of one of the norms evaluated.
            budget: In the input's units. For a norm that was only in `budgets`, it must be one of those.
            level: Of the confidence interval.

        Returns:
            The `value`, and Wilson's interval from `low` to `high`. `cw.evaluate` has an example.
        """
        require_choice("norm", norm, self.results)
        if not budget >= 0:
            raise ValueError(f"budget must be at least 0; got {budget}.")
        if _is_whole(self.results[norm]) and norm in norms.BUILT_IN:
            require_whole_budget(budget)
        if not self.decides(norm, budget):
            raise ValueError(
                f"In {norms.title(norm)}, only {', '.join(map(budgets.as_text, self.budgets[norm]))} was decided, and "
                f"not {budgets.as_text(budget)}. Evaluate again with it in budgets, or with norms={norm!r}."
            )
        return Accuracy.of(self.robust(norm, budget), require_range("level", level, 0, 1))

    def by_class(self, norm: str) -> Table:
        """The figures for each class that has inputs.

        Args:
            norm: The name of one of the norms evaluated.

        Returns:
            A row for each class: its `inputs`, its `clean` accuracy, and its accuracy at each budget of the report.
            There are no rows for a goal whose labels are not classes.
        """
        shown = self.shown_budgets(require_choice("norm", norm, self.results))
        shares = {"clean": self.correct} | {budgets.as_text(budget): self.robust(norm, budget) for budget in shown}
        classes = {label: self.labels == label for label in np.unique(self.labels)} if self.has_classes else {}
        return Table(
            {"class": self.class_name(label), "inputs": int(rows.sum())}
            | {name: float(share[rows].mean()) for name, share in shares.items()}
            for label, rows in classes.items()
        )

    def decides(self, norm: str, budget: float) -> bool:
        return norm in self.curves or norm in self.budgets and budgets.is_among(budget, [0, *self.budgets[norm]])

    def robust(self, norm: str, budget: float) -> np.ndarray:
        """Each input's share in the accuracy."""
        return self.correct * standing(self.results[norm], self.distances[norm], budget)

    def median_distance(self, norm: str) -> float:
        """Over the correctly classified inputs that gave no numerical trouble. A failure counts as infinitely far."""
        distances = self.distances[norm][(self.correct >= 0.5) & (self.results[norm].status <= Status.NOT_FOUND)]
        return float(np.median(distances)) if distances.size and norm in self.curves else math.nan

    def shown_budgets(self, norm: str) -> list[float]:
        """The user's, or else round ones that span the distances found."""
        result = self.results[norm]
        if norm in self.budgets or not (found := result.status == Status.FOUND).any():
            return self.budgets.get(norm, [])
        whole, eight_bit = norm == "l0" or _is_whole(result), self.eight_bit and norm == "linf"
        return budgets.round_budgets(result.distance[found].max(), whole=whole, eight_bit=eight_bit)[1:]

    def closest_rows(self, norm: str, count: int = 8) -> np.ndarray:
        result = self.results[norm]
        found = np.flatnonzero(result.status == Status.FOUND)
        return found[np.argsort(result.distance[found])][:count]

    def class_name(self, index: int) -> str:
        return str(self.class_names[index]) if self.class_names is not None else str(index)

    def in_words(self, row: np.ndarray) -> str:
        """A label or a prediction, for any goal."""
        if self.has_classes:
            return self.class_name(int(row))
        if self._record and self._record.goal == str(multilabel()):
            return ", ".join(map(self.class_name, np.flatnonzero(row).tolist())) or "no tag"
        return ", ".join(f"{value:.4g}" for value in np.ravel(row)) if np.size(row) <= MOST_SHOWN else ""

    def changes(self, norm: str, row: int) -> list[tuple[str, float, float]]:
        """For a table: each column that the example changed, with its value before and after."""
        assert self.x is not None
        before, after = self.x[row].astype(float), self.results[norm].x[row].astype(float)
        names = self.feature_names or [f"column {index}" for index in range(len(before))]
        return [(names[index], before[index], after[index]) for index in np.flatnonzero(before != after).tolist()]

    def __repr__(self) -> str:
        lines = [f"Clean accuracy {Accuracy.of(self.correct)} on {len(self.correct)} inputs"]
        for norm in self.results:
            points = []
            for budget in self.shown_budgets(norm):
                accuracy = self.robust_accuracy(norm, budget)
                figure = accuracy if norm in self.budgets else f"{accuracy.value:.1%}"
                points.append(f"{figure} at {budgets.as_text(budget)}")
            parts = [f"median distance {self.median_distance(norm):.4g}"] * (norm in self.curves)
            parts += [f"accuracy {', '.join(points)}"] * bool(points)
            lines.append(f"{norms.title(norm)}: {'; '.join(parts)}")
        warnings = [f"Warning, {sign.name}: {sign.finding} {sign.remedy}" for sign in self.warnings]
        return "\n".join(lines + (warnings or ["No problem detected by the checks. Every figure is an upper bound."]))


def _is_whole(result: Result) -> bool:
    return result.x.dtype.kind in "iu" and (result.record is None or result.record.weights is None)
