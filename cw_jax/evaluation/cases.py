"""The paper's best, average and worst case over target classes."""

from typing import Any

import jax
import numpy as np
from flax import struct

from cw_jax.arguments import require_count
from cw_jax.attack import Attack, Options, prepare
from cw_jax.models.classifier import Model
from cw_jax.result import Result
from cw_jax.runtime.checks import check_inputs
from cw_jax.runtime.run import run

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

        title = f"{self.every.norm} over {self.every.success.shape[1]} targets"
        return "\n".join([title, *map(line, ("best", "average", "worst"))])


def target_cases(
    attack: Attack, model: Model, x: Any, labels: Any = None, *, sample: int = MOST_TARGETS, **settings: Any
) -> Cases:
    """Attack each input toward every class but its label, or toward a random `sample` of them if there are more.

    Without `labels`, the model's own prediction is the class left out. `settings` go to `cw.run`.
    """
    if "targets" in settings:
        raise TypeError("target_cases chooses the targets itself. Give labels, the true classes.")
    options: Any = {name: value for name, value in settings.items() if name in Options.__annotations__}
    job, inputs = prepare(attack, model, x, labels, options)
    inputs, classes = jax.device_get(inputs), job.setting.model.classes
    check_inputs(job.replace(setting=job.setting.replace(threat=jax.device_get(job.setting.threat))), inputs)
    if len(inputs.x) == 0:
        raise ValueError("target_cases needs at least one input.")
    labels = inputs.label
    if labels is None:
        predict = jax.jit(
            lambda net, x: jax.lax.map(
                lambda row: net(row, job.setting.key).logits.mean(0).argmax(), x, batch_size=job.slots
            )
        )
        labels = np.asarray(predict(job.setting.model, inputs.x.astype(job.setting.threat.work_dtype)))

    random = np.random.default_rng(np.asarray(jax.random.key_data(job.setting.key)))
    count = min(require_count("sample", sample), classes - 1)
    offsets = np.sort([random.choice(classes - 1, count, replace=False) for _ in labels])
    targets = offsets + (offsets >= labels[:, None])

    def attack_rows(rows: np.ndarray) -> Result:
        repeated = jax.tree.map(lambda leaf: leaf[np.repeat(rows, count)], inputs)
        per_row = {"targets": targets[rows].ravel(), "confidence": repeated.confidence, "mask": repeated.mask}
        return run(attack, model, repeated.x, **{**settings, **per_row})

    groups = np.array_split(np.arange(len(labels)), min(len(labels), -(-inputs.x.size * count // VALUES_AT_ONCE)))
    every = jax.tree.map(
        lambda *parts: np.concatenate(parts).reshape(len(labels), count, *parts[0].shape[1:]), *map(attack_rows, groups)
    )

    def pick(columns: np.ndarray) -> Result:
        return jax.tree.map(lambda leaf: leaf[np.arange(len(labels)), columns], every)

    average = random.integers(count, size=len(labels))
    return Cases(pick(every.distance.argmin(1)), pick(average), pick(every.distance.argmax(1)), every)
