"""The paper's best, average and worst case over target classes."""

from typing import Any

import jax
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from cw_jax import norms
from cw_jax.core.arguments import require_count
from cw_jax.core.arithmetic import take
from cw_jax.core.result import Result
from cw_jax.evaluation.study import Study
from cw_jax.execution.attack import Attack
from cw_jax.files.dataset import Data
from cw_jax.models.batch import Model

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

        title = f"{norms.title(self.every.norm)} over {self.every.success.shape[1]} targets"
        return "\n".join([title, *map(line, CASES)])


def target_cases(
    attack: Attack,
    model: Model,
    x: Data,
    labels: ArrayLike | None = None,
    *,
    sample: int = MOST_TARGETS,
    **settings: Any,
) -> Cases:
    """Attack each input toward every class but its label, or toward a random `sample` of them if there are more.

    Args:
        attack: The attack to run toward each target.
        model: As for an attack.
        x: A batch of inputs.
        labels: The classes to leave out. By default, the model's own predictions.
        sample: The most targets for one input.
        **settings: For `cw.run`.

    Returns:
        The best, average and worst case for each input.

    Example:
        >>> x = np.float32([[0.7, 0.5, 0.1]])
        >>> cases = cw.target_cases(cw.attacks.minimal("l2", passes=100), lambda x: 2 * x, x)
        >>> int(cases.best.label[0]), int(cases.worst.label[0])
        (1, 2)
    """
    study = Study.of(attack, model, x, labels, settings)
    if not (goal := study.setting.threat.goal).has_classes:
        raise ValueError(f"target_cases picks a target class for each input, so it cannot take the goal {goal}.")
    inputs, classes = study.inputs, study.setting.model.classes
    own = study.answers().prediction if inputs.label is None else inputs.label

    random = study.random()
    count = min(require_count("sample", sample), classes - 1)
    offsets = np.sort([random.choice(classes - 1, count, replace=False) for _ in own])
    targets = offsets + (offsets >= own[:, None])

    groups = np.array_split(np.arange(len(own)), min(len(own), -(-inputs.x.size * count // VALUES_AT_ONCE)))
    results = [study.attack(attack, np.repeat(rows, count), targets=targets[rows].ravel()) for rows in groups]
    every = jax.tree.map(lambda *parts: np.concatenate(parts).reshape(len(own), count, *parts[0].shape[1:]), *results)
    record = study.call.record()

    def pick(columns: np.ndarray) -> Result:
        return take(every, (np.arange(len(own)), columns)).replace(record=record)

    average = random.integers(count, size=len(own))
    return Cases(pick(every.distance.argmin(1)), pick(average), pick(every.distance.argmax(1)), every)
