"""One model, data set and threat model, on which several attacks are run."""

import itertools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from cw_jax.core.engine import clean_pass
from cw_jax.core.result import Result, Status
from cw_jax.core.setting import Setting
from cw_jax.core.threat import Inputs
from cw_jax.execution import programs
from cw_jax.execution.attack import Attack
from cw_jax.execution.call import Call, Options
from cw_jax.execution.checkpoint import Shared
from cw_jax.execution.chunking import Chunking
from cw_jax.execution.layout import Layout, best_lanes
from cw_jax.execution.run import checked_call, run
from cw_jax.files.arrays import as_arrays
from cw_jax.files.blocks import blocks, joined, rows_of
from cw_jax.files.dataset import Data
from cw_jax.models.batch import Model
from cw_jax.models.judging import share_correct
from cw_jax.norms import BUDGET_SLACK, Norm


class Answers(NamedTuple):
    """What the model says of some inputs."""

    prediction: chex.Array  # The class of the mean logits.
    refused: chex.Array  # Most draws reject the input, or the logits are NaN.
    correct: chex.Array  # The share of draws that accept the input and give its label.


class Study(NamedTuple):
    call: Call
    settings: dict[str, Any]  # For `run`.

    @classmethod
    def of(cls, attack: Attack, model: Model, x: Data, labels: ArrayLike | None, settings: dict[str, Any]) -> "Study":
        """Checks the call as `run` would for `attack`, before any work is done."""
        if "targets" in settings:
            raise TypeError("Give labels, the true classes, and not targets.")
        (x, labels, *_), settings = as_arrays(model, x, labels, settings)
        options: Any = {name: value for name, value in settings.items() if name in Options.__annotations__}
        with jax.set_mesh(None):
            call = checked_call(attack, model, x, labels, options)
        if len(call.inputs.x) == 0:
            raise ValueError("There are no inputs.")
        return cls(call, settings)

    @property
    def inputs(self) -> Inputs:
        return self.call.inputs

    @property
    def setting(self) -> Setting:
        return self.call.setting

    def attack(self, attack: Attack, rows: np.ndarray | slice = slice(None), **changes: Any) -> Result:
        """Run on these rows. `changes` override the settings; `targets` take the place of the labels."""
        chosen = jax.tree.map(lambda leaf: rows_of(leaf, rows), self.inputs)
        labels = None if "targets" in changes else self.setting.threat.goal.as_given(chosen.label)
        own = {
            "confidence": chosen.confidence,
            "mask": chosen.mask,
            "context": chosen.context[0] if chosen.context else None,
            "start": chosen.start if attack.takes_start else None,
            "checkpoint": Shared.of(self.settings.get("checkpoint")),
        }
        try:
            return run(attack, self.call.model, chosen.x, labels, **self.settings | own | changes)
        except KeyboardInterrupt:
            raise KeyboardInterrupt from None  # The rows that it names are not the caller's.

    def answers(self, x: np.ndarray | None = None) -> Answers:
        """On the study's inputs, or on others in their place."""
        call = self.call if x is None else self.call._replace(inputs=self.inputs.replace(x=x))
        count = len(call.inputs.x)
        layout = Layout(min(best_lanes(self.setting.model, None), count))
        groups = np.resize(np.arange(count), (-(-count // layout.slots), layout.slots))
        with jax.set_mesh(None):
            parts = [programs.bound(_answer, layout, self.setting, call.rows(group), group[:1])() for group in groups]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *parts)

    def flat(self, rows: np.ndarray) -> np.ndarray:
        """Whether the gradient is zero at each of these inputs. This uses the program of the attack's clean pass."""
        chunking, flat = Chunking.fit(self.call._replace(mesh=None), self.settings.get("chunk_size")), []
        for chunk in chunking.split(rows):
            assignment = chunking.layout.assign(len(chunk), chunking.size)
            with jax.set_mesh(None):
                inputs = jax.device_put((self.setting, self.call.rows(chunk[assignment.sources]), assignment.counts))
                gradient = np.asarray(programs.bound(clean_pass, chunking.layout, *inputs)().clean.gradient)
            flat += [not gradient[place].any() for place in assignment.places]
        return np.array(flat)

    def distances(self, result: Result, norm: Norm) -> np.ndarray:
        """In whole levels. Data in float16, or saved to a few decimals, lies a little off its levels."""
        threat, distance = self.setting.threat, result.distance.copy()
        if threat.intervals is None or norm.counts_pixels or threat.integer:
            return distance
        spacing = (threat.high.astype(float) - threat.low) / threat.intervals
        for first, block in blocks(self.inputs.x):
            rows = slice(first, first + len(block))
            levels = np.round((result.x[rows].astype(float) - block.astype(float)) / np.where(spacing > 0, spacing, 1))
            measured = jax.vmap(norm.distance)((levels * spacing).astype(distance.dtype))
            distance[rows] = np.where(result.success[rows], measured, np.inf)
        return distance

    def standing_rows(self, result: Result, norm: Norm, budget: float) -> np.ndarray:
        return np.flatnonzero(standing(result, self.distances(result, norm), budget))

    def random(self) -> np.random.Generator:
        return np.random.default_rng(np.asarray(jax.random.key_data(self.setting.key)))


def _answer(setting: Setting, inputs: Inputs, first: jax.Array, slots: int) -> Answers:
    def answer(row: Inputs, number: jax.Array) -> Answers:
        outputs = setting.model(row.x, setting.draw_key(number), row.context, verdict=True)
        logits = outputs.logits.mean(0)
        goal = setting.threat.goal.for_input(row.label, row.confidence, logits)
        refused = jnp.isnan(logits).any() | (outputs.acceptance is not None and (outputs.acceptance > 0).mean() < 0.5)
        return Answers(goal.prediction(logits), refused, share_correct(outputs, goal))

    # Each input has draws of its own, so that the errors of their accuracies average out.
    return jax.vmap(answer)(inputs, first + jnp.arange(slots))


def merged(result: Result, other: Result, rows: np.ndarray | slice = slice(None)) -> Result:
    """`result`, with each of these rows replaced where `other` is closer. Passes add up, and the history stays."""
    # Trouble in one attack is not erased by another's plain failure.
    better = (other.distance < result.distance[rows]) | (~result.success[rows] & (other.status > Status.NOT_FOUND))

    sources = np.full(len(result.x), -1)
    sources[np.arange(len(sources))[rows][better]] = np.flatnonzero(better)

    def choose(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        def block_of(first: int, block: np.ndarray) -> np.ndarray:
            own, chosen = sources[first : first + len(block)], np.array(block)
            chosen[own >= 0] = theirs[own[own >= 0]]
            return chosen

        return joined(itertools.starmap(block_of, blocks(ours)))

    passes = result.passes.copy()
    passes[rows] += other.passes
    both = (one.replace(history=None) for one in (result, other))
    return jax.tree.map(choose, *both).replace(passes=passes, record=result.record, history=result.history)


def standing(result: Result, distance: np.ndarray, budget: float) -> np.ndarray:
    """The inputs that were attacked without trouble, and not fooled inside the budget."""
    return (result.status == Status.NOT_FOUND) | (result.success & (distance > budget * (1 + BUDGET_SLACK)))
