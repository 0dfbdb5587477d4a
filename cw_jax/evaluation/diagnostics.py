"""Warning signs that an evaluation understates a model's weakness, each with its remedy.

After Carlini et al., "On Evaluating Adversarial Robustness" (2019), and Pintor et al., "Indicators of Attack
Failure" (2022).
"""

from typing import NamedTuple

import jax
import numpy as np

from cw_jax import norms
from cw_jax.attacks import minimal
from cw_jax.core.problem import Problem, Setting
from cw_jax.core.result import Result, Status
from cw_jax.core.threat import Inputs
from cw_jax.evaluation.line_search import LineSearch
from cw_jax.evaluation.study import Study, merged
from cw_jax.models.classifier import Classifier, Model

SAMPLE = 32
LONGER_SAMPLE = 16
RETRACES = 3  # Two draws of faint noise can agree by chance.
NOTABLE_SHARE = 0.1  # Of a sample; one odd input is no pattern.
NOTABLE_GAIN = 0.05
MASKING = "This is gradient masking. Give the attack a smooth gradient with cw.models.bpda, and evaluate again."


class Sign(NamedTuple):
    name: str
    finding: str
    remedy: str


def model_signs(study: Study, correct: np.ndarray) -> list[Sign]:
    """Signs that do not depend on the norm."""
    signs, setting = [], study.setting
    chance = 1 / setting.model.classes
    if correct.mean() <= chance + min(0.1, chance):
        finding = f"Clean accuracy is {correct.mean():.1%}, and guessing gives {chance:.1%}."
        signs.append(
            Sign(
                "near chance",
                finding,
                "Check the inputs' scale, normalisation and channel order, and the class indices.",
            )
        )
    rows = _spread(np.flatnonzero(correct), SAMPLE)
    if len(rows) == 0:
        return signs
    sample = jax.tree.map(lambda leaf: leaf[rows], study.inputs)
    flat = np.array(
        [_is_flat(setting, jax.tree.map(lambda leaf, row=row: leaf[row], sample)) for row in range(len(rows))]
    )
    if flat.mean() >= NOTABLE_SHARE:
        finding = f"The gradient is zero at {flat.sum()} of {len(rows)} inputs checked."
        signs.append(
            Sign(
                "zero gradients",
                finding,
                "Return logits, not probabilities, and wrap any step without a gradient in cw.models.bpda.",
            )
        )
    if any(_changes_when_retraced(study, rows) for _ in range(RETRACES)):
        signs.append(
            Sign(
                "random output",
                "The model's output changes from call to call.",
                "Pass it a key and wrap it in cw.models.eot.",
            )
        )
    return signs


def attack_signs(study: Study, result: Result, passes: int, surrogate: Model | None) -> tuple[Result, list[Sign]]:
    """Challenge one norm's result on a sample. Whatever beats it is kept."""
    signs, norm, name = [], result.norm, norms.NAMES[result.norm]
    attacked = np.flatnonzero(result.status != Status.ALREADY)
    for status, title, what, remedy in (
        (
            Status.NOT_FOUND,
            "failures",
            "were not fooled at any distance",
            "Unless bounds, mask or confidence rule it out, try cw.models.bpda, or another objective through attacks=.",
        ),
        (
            Status.NON_FINITE,
            "non-finite values",
            "gave NaN or infinity, and are not counted as robust",
            "Find the operation that does so, such as a square root at 0.",
        ),
        (
            Status.INVALID,
            "unrepeatable output",
            "gave other logits when checked, and are not counted as robust",
            "Make the model deterministic, or wrap it in cw.models.eot.",
        ),
    ):
        if count := np.sum(result.status == status):
            signs.append(Sign(title, f"{name}: {count} of {len(attacked)} inputs {what}.", remedy))
    if len(attacked) == 0:
        return result, signs

    original, rows = result, _spread(attacked, SAMPLE)
    guides = _spread(np.arange(len(result.x)), SAMPLE)
    work = study.setting.threat.work_dtype
    rivals = {
        "Noise or a line search": LineSearch(study.inputs.x[guides].astype(work), result.label[guides], 1.0, 3, norm)
    }
    if surrogate is not None:
        crafted = study._replace(model=surrogate).attack(minimal(norm, passes=passes), rows, progress=False)
        rivals["Transfer from the surrogate"] = LineSearch(
            crafted.x.astype(work), np.full_like(crafted.label, -1), 4.0, 0, norm
        )
    for title, rival in rivals.items():
        other = study.attack(rival, rows, progress=False)
        beaten = other.distance < (1 - NOTABLE_GAIN) * original.distance[rows]
        if beaten.mean() >= NOTABLE_SHARE:
            signs.append(
                Sign(
                    "gradient masking",
                    f"{name}: {title} beat the attack on {beaten.sum()} of {len(rows)} inputs.",
                    MASKING,
                )
            )
        result = merged(result, other, rows)

    rows = _spread(attacked, LONGER_SAMPLE)
    longer = study.attack(minimal(norm, passes=3 * passes), rows, progress=False)
    found = longer.success
    if found.any() and (gain := 1 - np.mean(longer.distance[found] / original.distance[rows][found])) > NOTABLE_GAIN:
        finding = f"{name}: three times the passes cut the distances of {found.sum()} inputs by {gain:.0%}."
        signs.append(Sign("still falling", finding, f"Raise passes above {passes}."))
    return merged(result, longer, rows), signs


def _changes_when_retraced(study: Study, rows: np.ndarray) -> bool:
    model = Classifier.of(study.model, study.setting.threat.example)
    first, second = (
        one.outputs(rows).logits for one in (study, study._replace(setting=study.setting.replace(model=model)))
    )
    return not np.allclose(first, second, rtol=0, atol=1e-5 * np.ptp(first[np.isfinite(first)]), equal_nan=True)


@jax.jit
def _is_flat(setting: Setting, row: Inputs) -> jax.Array:
    return ~Problem.pose(setting, row).clean.gradient.any()


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced, since data sets are often sorted by class."""
    return rows[np.linspace(0, len(rows), min(count, len(rows)), endpoint=False).astype(int)]
