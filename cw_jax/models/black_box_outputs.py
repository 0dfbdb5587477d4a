"""Telling what a black box returns, and turning that into logits."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from cw_jax._jaxpr.feedback import Feedback
from cw_jax.core.arithmetic import power_of_two

OUTPUTS = ("scores", "probabilities", "labels")
SUM_TOLERANCE = 0.02  # Probabilities in 8 or 16 bits sum to 1 this closely.
LEAST_PROBABILITY = 1e-38  # Stands in for 0. Float32 holds little less.
SPARE_CLASSES = 4  # Labels do not show how many classes there are, so this many times those seen are allowed for.
LEAST_CLASSES = 32

Classes = int | tuple[Hashable, ...] | None


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a black box's outputs."""

    output: str
    columns: int
    classes: int
    names: tuple[Hashable, ...] | None  # The labels in order, unless each is its own index.

    @classmethod
    def of(cls, values: np.ndarray, output: str | None, classes: Classes, fitted: Classes) -> "Reading":
        """From outputs on sample inputs, the user's options, and the classes that an estimator was `fitted` on."""
        columns, count = values.shape[1], len(classes) if isinstance(classes, tuple) else classes
        if output is None:
            several = (count or (len(fitted) if isinstance(fitted, tuple) else 0)) > 2
            output = "labels" if columns == 1 and several else _likely_output(values, classes or fitted)
        if output != "labels":
            if count not in (None, max(columns, 2)):
                raise ValueError(f"predict returns {output} of {max(columns, 2)} classes, but {count} are named.")
            return cls(output, columns, max(columns, 2), None)
        if columns > 1:
            raise ValueError(f"predict must return one label for each input; got {columns}.")
        if isinstance(classes, tuple):
            return cls(output, 1, len(classes), classes)
        if isinstance(fitted, tuple) and not _are_indices(np.array(fitted)):
            return cls(output, 1, len(fitted), fitted)
        if not _are_indices(values):
            raise ValueError(
                f"predict returns labels such as {values.ravel().tolist()[0]!r}, and not only class indices. List them "
                "all, in the order of their indices: cw.models.black_box(predict, classes=[...])."
            )
        if fitted is not None or values.dtype == bool:
            return cls(output, 1, count or int(np.max(np.array(fitted or 1))) + 1, None)
        return cls(output, 1, count or max(LEAST_CLASSES, power_of_two(SPARE_CLASSES * (int(values.max()) + 1))), None)

    @property
    def feedback(self) -> Feedback:
        return "labels" if self.output == "labels" else "scores"

    def logits(self, values: np.ndarray) -> np.ndarray:
        """Equal outputs give equal logits, so a tie stays a tie."""
        if values.shape[1] != self.columns:
            raise ValueError(f"predict returned {self.columns} column(s) at first, and now {values.shape[1]}.")
        if self.output == "labels":
            return np.where(self._indices(values) == np.arange(self.classes), np.float32(0), np.float32(-1))
        values = values.astype(np.float64)
        if self.output == "scores":
            # The logarithm of a probability of 0 is infinite, and so would the margin be.
            limit = np.abs(values).max(1, where=np.isfinite(values), initial=0, keepdims=True) - np.log(
                LEAST_PROBABILITY
            )
            values = np.clip(values, -limit, limit)
            return np.pad(values, [(0, 0), (self.classes - self.columns, 0)]).astype(np.float32)
        if (outside := (values < -SUM_TOLERANCE) | (values > 1 + SUM_TOLERANCE)).any():
            raise ValueError(
                f"predict seemed to return probabilities, but has now returned {values[outside][0]:g}. Say what it "
                'returns: cw.models.black_box(predict, output="scores") or output="labels".'
            )
        values = np.hstack([1 - values, values]) if self.columns == 1 else values
        return np.log(np.maximum(values, LEAST_PROBABILITY)).astype(np.float32)

    def _indices(self, values: np.ndarray) -> np.ndarray:
        index = {name: place for place, name in enumerate(self.names or range(self.classes))}
        try:
            return np.array([index[label] for label in values.ravel().tolist()], int)[:, None]
        except KeyError as error:
            raise ValueError(
                f"predict seemed to return labels, but {error} is not one of its {self.classes} classes. Give "
                'cw.models.black_box the right classes=, or output="scores" or output="probabilities".'
            ) from None


def as_rows(returned: Any, count: int) -> np.ndarray:
    """What `predict` returned for `count` inputs, with two axes."""
    # A list of one array for each output, as from ONNX Runtime, must not pass for a list of rows.
    several = isinstance(returned, dict) or isinstance(returned, list | tuple) and len(returned) != count
    values = np.asarray(None if several else returned)
    if count == 1 and values.ndim < 2 and not several:
        values = values.reshape(1, -1)  # A function that ends in squeeze() loses its batch axis.
    if values.ndim > 2 or values.shape[:1] != (count,) or values.size == 0 or isinstance(values.flat[0], dict):
        got = f"a {type(returned).__name__}" if values.dtype == object else f"shape {values.shape}"
        raise ValueError(
            f"For {count} inputs, predict must return one array of shape ({count},) or ({count}, classes); got {got}."
        )
    return values.reshape(count, -1)


def _likely_output(values: np.ndarray, classes: Classes) -> str:
    if values.dtype.kind in "OSU":
        return "labels"
    numbers = values[~np.isnan(values.astype(np.float64)).any(1)].astype(np.float64)
    in_range = ((numbers >= 0) & (numbers <= 1 + SUM_TOLERANCE)).all()
    if values.shape[1] > 1:
        return "probabilities" if in_range and np.allclose(numbers.sum(1), 1, 0, SUM_TOLERANCE) else "scores"
    if _are_indices(numbers) or isinstance(classes, tuple) and set(numbers.flat) <= set(classes):
        return "labels"
    return "probabilities" if in_range else "scores"


def _are_indices(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "biuf" and bool(np.all((labels >= 0) & (labels % 1 == 0)))


@dataclasses.dataclass(frozen=True)
class AsGiven:
    """In place of a `Reading`, for a goal that reads the outputs itself."""

    classes: int
    feedback: Feedback = "scores"

    def logits(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)
