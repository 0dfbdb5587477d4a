"""One model, data set and threat model, on which several attacks are run."""

from typing import Any, NamedTuple

import jax
import numpy as np

from cw_jax.core.layout import best_lanes
from cw_jax.core.problem import Setting
from cw_jax.core.result import Result, Status
from cw_jax.core.threat import Inputs
from cw_jax.execution.attack import Attack, Call, Options
from cw_jax.execution.checkpoint import Shared
from cw_jax.execution.checks import check_inputs
from cw_jax.execution.run import run
from cw_jax.models.classifier import Model
from cw_jax.models.judging import Outputs


class Study(NamedTuple):
    model: Model
    inputs: Inputs
    setting: Setting
    settings: dict[str, Any]  # For `run`.

    @classmethod
    def of(cls, attack: Attack, model: Model, x: Any, labels: Any, settings: dict[str, Any]) -> "Study":
        """Checks the call as `run` would for `attack`, before any work is done."""
        if "targets" in settings:
            raise TypeError("Give labels, the true classes, and not targets.")
        options: Any = {name: value for name, value in settings.items() if name in Options.__annotations__}
        call = Call.on_host(attack, model, x, labels, options)
        check_inputs(call.setting, call.inputs)
        if len(call.inputs.x) == 0:
            raise ValueError("There are no inputs.")
        return cls(model, call.inputs, call.setting, settings)

    def attack(self, attack: Attack, rows: np.ndarray | slice = slice(None), **changes: Any) -> Result:
        """Run on these rows. `changes` override the settings; `targets` take the place of the labels."""
        chosen = jax.tree.map(lambda leaf: leaf[rows], self.inputs)
        labels = None if "targets" in changes else chosen.label
        own = {
            "confidence": chosen.confidence,
            "mask": chosen.mask,
            "checkpoint": Shared.of(self.settings.get("checkpoint")),
        }
        try:
            return run(attack, self.model, chosen.x, labels, **self.settings | own | changes)
        except KeyboardInterrupt:
            raise KeyboardInterrupt from None  # The rows that it names are not the caller's.

    def outputs(self, rows: np.ndarray | slice = slice(None)) -> Outputs:
        """The model's logits on these clean rows, and the share of draws that it accepts, averaged over draws."""
        x = self.inputs.x[rows].astype(self.setting.threat.work_dtype)
        size = min(best_lanes(self.setting.model, None), len(self.inputs.x))
        blocks = [
            _mean_outputs(self.setting, block) for block in np.resize(x, (-(-len(x) // size), size, *x.shape[1:]))
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(x)], *blocks)

    def predictions(self) -> np.ndarray:
        """The model's classes, with -1 where it rejects the input or gives NaN."""
        logits, accepted = self.outputs()
        refused = np.isnan(logits).any(1) | (accepted is not None and accepted < 0.5)
        return np.where(refused, -1, np.argmax(np.asarray(logits), 1))

    def random(self) -> np.random.Generator:
        return np.random.default_rng(np.asarray(jax.random.key_data(self.setting.key)))


@jax.jit
def _mean_outputs(setting: Setting, x: jax.Array) -> Outputs:
    logits, acceptance = jax.vmap(lambda row: setting.model(row, setting.key))(x)
    return Outputs(logits.mean(1), None if acceptance is None else (acceptance > 0).mean(1))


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
