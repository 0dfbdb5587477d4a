"""A model that can only be queried: any function of a NumPy batch, called from compiled code."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from cw_jax._jaxpr import feedback
from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.marks import as_logits, constant
from cw_jax.core.arguments import require_choice, require_count
from cw_jax.core.table import NO_GROUP
from cw_jax.core.threat import Threat
from cw_jax.models import tracing_context
from cw_jax.models.batch import Model
from cw_jax.models.black_box_outputs import OUTPUTS, AsGiven, Classes, Reading, as_rows
from cw_jax.models.defences import Defended

REAL_SAMPLES, CHANGED_SAMPLES = 32, 64
MIXING = 1e-4  # Of the largest logit: more than rounding changes it between one batch and another.

Predict = Callable[[np.ndarray], Any]


# Compared by value, so that a new wrapper around the same function reuses the compiled programs.
@dataclasses.dataclass(frozen=True)
class Query:
    """The host's side. Inputs arrive as bytes, because JAX would round float64 in a callback's thread."""

    predict: Predict = dataclasses.field(hash=False, repr=False)
    reading: Reading | AsGiven
    shape: tuple[int, ...]  # Of one input. The other axes are the batch and those that vmap has added.
    sent: np.dtype
    dtype: np.dtype  # In which `predict` takes its inputs.
    mixes_rows: bool

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        leading = raw.shape[:-1]
        batch = np.ascontiguousarray(raw).view(self.sent).reshape(math.prod(leading), *self.shape)
        return self.reading.logits(_outputs(self.predict, batch, self.dtype, self.mixes_rows)).reshape(*leading, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class BlackBox:
    """Calling it gives logits. The fields with defaults are set by `tried_on`."""

    predict: Predict
    output: str | None
    classes: Classes
    reading: Reading | AsGiven | None = None
    dtype: np.dtype | None = None
    mixes_rows: bool = False  # As dynamic quantisation does, with one scale for a whole batch.
    answers: tuple[int, ...] = ()  # The classes of the samples.

    def tried_on(self, samples: np.ndarray, dtype: np.dtype, raw: bool = False) -> "BlackBox":
        values = _outputs(self.predict, samples, dtype)
        fitted = getattr(getattr(self.predict, "__self__", None), "classes_", None)
        names = None if fitted is None else _as_names(fitted)
        reading = AsGiven(values.shape[1]) if raw else Reading.of(values, self.output, self.classes, names)
        logits, alone = reading.logits(values), reading.logits(_outputs(self.predict, samples, dtype, True))
        mixes_rows = not np.allclose(alone, logits, 0, MIXING * np.abs(np.nan_to_num(logits)).max(), equal_nan=True)
        answers = tuple(alone.argmax(1).tolist())
        return dataclasses.replace(self, reading=reading, dtype=np.dtype(dtype), mixes_rows=mixes_rows, answers=answers)

    def __call__(self, x: jax.typing.ArrayLike, *context: Any) -> jax.Array:
        if context:
            raise ValueError("A black box takes no context. Add that to x as more columns, and freeze them with mask.")
        batch = jnp.asarray(x)
        if self.reading is None or self.dtype is None:
            # Inside a function of the user's, the bounds of what reaches this model are not known.
            rows = _known_rows(batch)
            return self.tried_on(_with_changes(rows, rows.min(), rows.max(), True), batch.dtype)(batch)
        query = Query(self.predict, self.reading, batch.shape[1:], batch.dtype, self.dtype, self.mixes_rows)
        raw = jax.lax.bitcast_convert_type(constant(batch), jnp.uint8).reshape(len(batch), -1)
        shape = jax.ShapeDtypeStruct((len(batch), self.reading.classes), jnp.float32)
        logits = jax.pure_callback(query, shape, raw, vmap_method="broadcast_all")
        return as_logits(feedback.declare(logits, self.reading.feedback))


def black_box(predict: Predict, *, output: str | None = None, classes: int | Sequence[Hashable] | None = None) -> Model:
    """A model with no gradient, such as one from scikit-learn, XGBoost or ONNX Runtime, for `cw.attacks.minimal`.

    Args:
        predict: From a NumPy batch, in the dtype of your inputs, to scores, probabilities or labels. For two classes,
            one column is enough: the second class wins above a score of 0, or a probability of 0.5.
        output: "scores", "probabilities" or "labels". By default, this is worked out from some sample outputs.
        classes: The number of classes, or all the labels that `predict` can return. Attacks then take and give
            indices into that list. It is needed only for labels such as strings, unless `predict` is a method of an
            estimator with `classes_`.

    Returns:
        A model for `cw.attacks.minimal`, `cw.evaluate`, and your own attacks.

    Example:
        >>> model = cw.models.black_box(lambda x: np.where(x[:, 0] > 0.5, "high", "low"), classes=["low", "high"])
        >>> result = cw.run(cw.attacks.minimal("linf"), model, np.float32([[0.7, 0.3]]), progress=False)
        >>> round(float(result.distance[0]), 2), int(result.prediction[0])
        (0.2, 0)
    """
    if not callable(predict):
        raise TypeError(f"black_box takes a function, such as estimator.predict_proba; got {type(predict).__name__}.")
    require_choice("output", output, (*OUTPUTS, None))
    if classes is None or isinstance(classes, numbers.Number):
        return BlackBox(predict, output, None if classes is None else int(require_count("classes", classes, 2)))
    if len(set(names := _as_names(classes))) < max(len(names), 2):
        raise ValueError(f"classes must list two or more labels, each once; got {list(names)}.")
    return BlackBox(predict, output, names)


def prepared(model: Model, x: chex.Array, mask: chex.Array | None, threat: Threat) -> Model:
    """The model, with a black box tried on these inputs and on changes to them that the threat allows."""
    if isinstance(model, Defended):
        return model.replace(logits=prepared(model.logits, x, mask, threat))
    if not isinstance(model, BlackBox) or model.reading is not None:
        return model
    if threat.goal.reads_logits and not threat.goal.has_classes:
        raise ValueError(f"A black box cannot take the goal {threat.goal}. Give a margin of your own on its outputs.")
    low, high = (0.0, 1.0) if is_traced(threat) else (np.asarray(threat.low), np.asarray(threat.high))
    rows, free = np.zeros((1, *x.shape[1:])), np.ones((), bool)
    if not is_traced((x, mask)) and len(x):
        chosen = np.linspace(0, len(x), min(len(x), REAL_SAMPLES), endpoint=False).astype(int)
        rows, free = np.asarray(x[chosen], np.float64), free if mask is None else np.asarray(mask[chosen])
    if threat.table is not None and not is_traced(threat):
        free = free & (threat.table.group == NO_GROUP)
    samples = _with_changes(np.clip(np.nan_to_num(rows), low, high), low, high, free)
    return model.tried_on(samples, x.dtype, raw=not threat.goal.reads_logits)


def sample_answers(model: Model) -> tuple[int, ...]:
    """The classes that a `prepared` black box gave. Two models that give only labels agree on most real inputs."""
    inner = Defended.of(model).logits
    return inner.answers if isinstance(inner, BlackBox) else ()


def with_class_count(model: Model, count: int) -> Model:
    """Tells a black box how many classes it has, unless the user did."""
    return dataclasses.replace(model, classes=count) if isinstance(model, BlackBox) and model.classes is None else model


def _with_changes(rows: np.ndarray, low: chex.Numeric, high: chex.Numeric, free: chex.Numeric) -> np.ndarray:
    """The rows, and copies in which ever more of the free values go to a bound."""
    random, shape = np.random.default_rng(0), (CHANGED_SAMPLES, *rows.shape[1:])
    copies, share = np.resize(rows, shape), np.linspace(0, 1, CHANGED_SAMPLES).reshape(-1, *[1] * (rows.ndim - 1))
    side = np.where(random.random(shape) < random.permutation(share), high, low)
    side = np.where(np.abs(side) < 2**23, side, np.clip(side, -3 * np.abs(copies) - 1, 3 * np.abs(copies) + 1))
    changed = (random.random(shape) < share**2) & np.resize(free, shape)
    return np.concatenate([rows, np.where(changed, side, copies)])


def _known_rows(batch: jax.Array) -> np.ndarray:
    if not is_traced(batch) and len(batch):
        return np.asarray(batch[:REAL_SAMPLES], np.float64)
    sample, shape = tracing_context.current().sample, batch.shape[1:]
    return np.resize(np.linspace(0, 1, math.prod(shape)) if sample is None else sample, (1, *shape))


def _outputs(predict: Predict, batch: np.ndarray, dtype: np.dtype, one_by_one: bool = False) -> np.ndarray:
    # A copy, which `predict` is free to change.
    given = (np.round(batch) if np.issubdtype(dtype, np.integer) else batch).astype(dtype)
    return np.concatenate([as_rows(predict(part), len(part)) for part in (given[:, None] if one_by_one else [given])])


def _as_names(classes: Any) -> tuple[Hashable, ...]:
    return tuple(np.asarray(classes, object).tolist())
