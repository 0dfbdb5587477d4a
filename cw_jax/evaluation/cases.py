"""The paper's best, average and worst case over target classes."""

from typing import Any

import jax
import numpy as np
from flax import struct

from cw_jax.core.arguments import require_count
from cw_jax.core.record import Record
from cw_jax.core.result import Result
from cw_jax.evaluation.study import Study
from cw_jax.execution.attack import Attack
from cw_jax.models.classifier import Model
from cw_jax.norms import NAMES

CASES = ("best", "average", "worst")
MOST_TARGETS = 100  # The paper's sample on ImageNet.
VALUES_AT_ONCE = 2**26


class Cases(struct.PyTreeNode):
    """Targeted results with one row per input, and `every` target tried with shape (inputs, targets, ...).

    `best` is the closest target, `average` a uniformly random one, and `worst` the farthest, which is a failure if
    any target was missed.
    """

    best: Result
    average: Result
    worst: Result
    every: Result

    def __repr__(self) -> str:
        def line(name: str) -> str:
            result = getattr(self, name)
            reached = result.distance[result.success]
            mean = f", mean distance {reached.mean():.4g}" if reached.size else ""
            return f"  {name + ' case':12}  {reached.size} of {result.success.size} reached{mean}"

        title = f"{NAMES[self.every.norm]} over {self.every.success.shape[1]} targets"
        return "\n".join([title, *map(line, CASES)])


def target_cases(
    attack: Attack, model: Model, x: Any, labels: Any = None, *, sample: int = MOST_TARGETS, **settings: Any
) -> Cases:
    """Attack each input toward every class but its label, or toward a random `sample` of them if there are more.

    Without `labels`, the model's own prediction is the class left out. `settings` go to `cw.run`.
    """
    study = Study.of(attack, model, x, labels, settings)
    inputs, setting, classes = study.inputs, study.setting, study.setting.model.classes
    labels = study.outputs().logits.argmax(1) if inputs.label is None else inputs.label

    random = study.random()
    count = min(require_count("sample", sample), classes - 1)
    offsets = np.sort([random.choice(classes - 1, count, replace=False) for _ in labels])
    targets = offsets + (offsets >= labels[:, None])

    groups = np.array_split(np.arange(len(labels)), min(len(labels), -(-inputs.x.size * count // VALUES_AT_ONCE)))
    results = [study.attack(attack, np.repeat(rows, count), targets=targets[rows].ravel()) for rows in groups]
    every = jax.tree.map(
        lambda *parts: np.concatenate(parts).reshape(len(labels), count, *parts[0].shape[1:]), *results
    )
    record = Record.of(attack, setting.threat, inputs, setting.key)

    def pick(columns: np.ndarray) -> Result:
        return jax.tree.map(lambda leaf: leaf[np.arange(len(labels)), columns], every).with_record(record)

    average = random.integers(count, size=len(labels))
    return Cases(pick(every.distance.argmin(1)), pick(average), pick(every.distance.argmax(1)), every)
