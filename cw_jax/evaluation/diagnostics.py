"""Warning signs that an evaluation understates a model's weakness, each with its remedy.

After Carlini et al., "On Evaluating Adversarial Robustness" (2019), and Pintor et al., "Indicators of Attack
Failure" (2022).
"""

from typing import NamedTuple

import numpy as np

from cw_jax import norms
from cw_jax.attacks import minimal
from cw_jax.core.result import NOTABLE_ALLOWANCE, Result, Status, rounding_note
from cw_jax.evaluation.line_search import LineSearch
from cw_jax.evaluation.study import Study, merged
from cw_jax.execution.checks import units_warning
from cw_jax.norms import Norm

SAMPLE = 32
LONGER_SAMPLE = 16
NOTABLE_SHARE = 0.1  # Of a sample; one odd input is no pattern.
FEW = 0.01
NOTABLE_GAIN = 0.05
MASKING = "This is gradient masking. Give the attack a smooth gradient with cw.models.bpda, and evaluate again."


class Sign(NamedTuple):
    name: str
    finding: str
    remedy: str


def require_units(study: Study, correct: np.ndarray) -> None:
    """A ReLU net trained on [0, 1] stays accurate on 0 to 255, where it then looks robust."""
    x, labels = study.inputs.x, study.inputs.label
    if x.dtype != np.uint8 or study.settings.get("bounds") is not None:
        return
    scaled = study.answers(x / np.float32(255)).correct
    if scaled.mean() < correct.mean() - NOTABLE_GAIN:
        return
    # A model that wants 0 to 255 sees black images there, so their class is no evidence.
    evidence = scaled[labels != study.answers(np.zeros_like(x)).prediction]
    if evidence.size and evidence.mean() > 0.5:
        raise ValueError(
            f"The inputs are uint8, from 0 to 255, but the model is as accurate on x / 255 ({scaled.mean():.0%}, "
            f"against {correct.mean():.0%}), so it probably takes inputs in [0, 1]. If so, pass x / 255 with "
            "levels=256, as the command line does. If it does take 0 to 255, say so with bounds=(0, 255)."
        )


def model_signs(study: Study, correct: np.ndarray) -> list[Sign]:
    """Signs that do not depend on the norm."""
    signs, setting = [], study.setting
    # A model that gives only labels may not say how many classes it has.
    seen = max(2, len(np.unique(study.inputs.label)))
    chance = 1 / (seen if setting.model.feedback == "labels" else setting.model.classes)
    if correct.mean() <= chance + min(0.1, chance):
        finding = f"Clean accuracy is {correct.mean():.1%}, and guessing gives {chance:.1%}."
        signs.append(
            Sign(
                "near chance",
                finding,
                "Check the inputs' scale, normalisation and channel order, and the class indices.",
            )
        )
    if warning := units_warning(setting.threat, study.inputs.x):
        signs.append(Sign("units", warning, "Until then, distances may be far too large."))
    rows = _spread(np.flatnonzero(correct >= 0.5), SAMPLE)
    if len(rows) == 0 or setting.model.feedback != "gradients":
        return signs
    flat = study.flat(rows)
    if flat.mean() >= NOTABLE_SHARE and not setting.model.steps:
        finding = f"The gradient is zero at {flat.sum()} of {len(rows)} inputs checked."
        signs.append(
            Sign(
                "zero gradients",
                finding,
                "Wrap any step without a gradient in cw.models.bpda.",
            )
        )
    return signs


def attack_signs(
    study: Study, norm: Norm, result: Result, passes: int, surrogate: Study | None
) -> tuple[Result, list[Sign]]:
    """Challenge one norm's result on a sample. Whatever beats it is kept."""
    signs, name = [], norms.title(result.norm)
    attacked, black_box = np.flatnonzero(result.status != Status.ALREADY), study.setting.model.feedback != "gradients"
    for status, title, what, remedy in (
        (
            Status.NOT_FOUND,
            "failures",
            "were not fooled at any distance",
            "Unless bounds, mask or confidence rule it out, "
            + ("raise passes." if black_box else "try cw.models.bpda, or another objective through attacks=."),
        ),
        (
            Status.NON_FINITE,
            "non-finite values",
            "gave NaN or infinity, and are not counted as robust",
            "Find the operation that does so, such as a square root at 0.",
        ),
        (
            Status.INVALID,
            "invalid inputs",
            "could not be judged, and are not counted as robust",
            "cw.run on those inputs names the cause, which is usually a model whose output does not repeat.",
        ),
    ):
        if count := np.sum(result.status == status):
            signs.append(Sign(title, f"{name}: {count} of {len(attacked)} inputs {what}.", remedy))
    # In any large data set, a few inputs lie within rounding of the boundary.
    if (note := rounding_note(result)) and np.mean(result.allowance > NOTABLE_ALLOWANCE) >= FEW:
        signs.append(
            Sign("coarse rounding", f"{name}: {note}", "Run the model in float32, with its inputs centred on 0.")
        )
    if len(attacked) == 0:
        return result, signs

    original, rows = result, _spread(attacked, SAMPLE)
    guides = _spread(np.arange(len(result.x)), SAMPLE)
    work = study.setting.threat.work_dtype
    rivals = {
        "Noise or a line search": LineSearch(study.inputs.x[guides].astype(work), result.label[guides], 1.0, 3, norm)
    }
    if surrogate is not None:
        crafted = surrogate.attack(minimal(norm, passes=passes), rows, progress=False)
        rivals["Transfer from the surrogate"] = LineSearch(
            crafted.x.astype(work), np.full_like(crafted.label, -1), 4.0, 0, norm
        )
    for title, rival in rivals.items():
        other = study.attack(rival, rows, progress=False)
        beaten = other.distance < (1 - NOTABLE_GAIN) * original.distance[rows]
        if beaten.mean() >= NOTABLE_SHARE:
            finding = f"{name}: {title} beat the attack on {beaten.sum()} of {len(rows)} inputs."
            signs.append(
                Sign("weak search", finding, f"Raise passes above {passes}.")
                if black_box
                else Sign("gradient masking", finding, MASKING)
            )
        result = merged(result, other, rows)

    rows = _spread(attacked, LONGER_SAMPLE)
    longer = study.attack(minimal(norm, passes=3 * passes), rows, progress=False)
    found = longer.success
    if found.any() and (gain := 1 - np.mean(longer.distance[found] / original.distance[rows][found])) > NOTABLE_GAIN:
        finding = f"{name}: three times the passes cut the distances of {found.sum()} inputs by {gain:.0%}."
        signs.append(Sign("still falling", finding, f"Raise passes above {passes}."))
    return merged(result, longer, rows), signs


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced, since data sets are often sorted by class."""
    return rows[np.linspace(0, len(rows), min(count, len(rows)), endpoint=False).astype(int)]
