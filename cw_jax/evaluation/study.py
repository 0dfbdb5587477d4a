"""One model, data set and threat model, on which several attacks are run."""

from typing import Any, NamedTuple

import jax
import numpy as np

from cw_jax.attack import Attack, Options, prepare
from cw_jax.engine import Job
from cw_jax.models.classifier import Model
from cw_jax.result import Result, Status
from cw_jax.runtime.checks import check_inputs
from cw_jax.runtime.run import run
from cw_jax.threat import Inputs


class Study(NamedTuple):
    model: Model
    inputs: Inputs
    job: Job
    settings: dict[str, Any]  # For `run`.

    @classmethod
    def of(cls, attack: Attack, model: Model, x: Any, labels: Any, settings: dict[str, Any]) -> "Study":
        """Checks the call as `run` would for `attack`, before any work is done."""
        if "targets" in settings:
            raise TypeError("Give labels, the true classes, and not targets.")
        options: Any = {name: value for name, value in settings.items() if name in Options.__annotations__}
        job, inputs = prepare(attack, model, x, labels, options)
        job = job.replace(setting=job.setting.replace(threat=jax.device_get(job.setting.threat)))
        inputs = jax.device_get(inputs)
        check_inputs(job, inputs)
        if len(inputs.x) == 0:
            raise ValueError("There are no inputs.")
        return cls(model, inputs, job, settings)

    def attack(self, attack: Attack, rows: np.ndarray | slice = slice(None), **changes: Any) -> Result:
        """Run on these rows. `changes` override the settings; `targets` take the place of the labels."""
        chosen = jax.tree.map(lambda leaf: leaf[rows], self.inputs)
        labels = None if "targets" in changes else chosen.label
        return run(
            attack,
            self.model,
            chosen.x,
            labels,
            **self.settings | {"confidence": chosen.confidence, "mask": chosen.mask} | changes,
        )

    def outputs(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The model's logits on these clean rows, averaged over draws."""
        x = self.inputs.x[rows].astype(self.job.setting.threat.work_dtype)
        size = self.job.slots
        blocks = np.resize(x, (-(-len(x) // size), size, *x.shape[1:]))
        return np.concatenate([_mean_logits(self.job.setting, block) for block in blocks])[: len(x)]


@jax.jit
def _mean_logits(setting: Any, x: jax.Array) -> jax.Array:
    return jax.vmap(lambda row: setting.model(row, setting.key).logits.mean(0))(x)


def merged(result: Result, other: Result, rows: np.ndarray | slice = slice(None)) -> Result:
    """`result`, with each of these rows replaced where `other` is closer. Passes add up."""
    # Trouble in one attack is not erased by another's plain failure.
    better = (other.distance < result.distance[rows]) | (~result.success[rows] & (other.status > Status.NOT_FOUND))

    def choose(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        chosen = ours.copy()
        chosen[np.arange(len(ours))[rows][better]] = theirs[better]
        return chosen

    passes = result.passes.copy()
    passes[rows] += other.passes
    return jax.tree.map(choose, result, other).replace(passes=passes).with_record(result.record)
