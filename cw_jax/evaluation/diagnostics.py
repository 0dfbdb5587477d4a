"""Warning signs that an evaluation understates a model's weakness, each with its remedy.

After Carlini et al., "On Evaluating Adversarial Robustness" (2019), and Pintor et al., "Indicators of Attack
Failure" (2022).
"""

from typing import NamedTuple

import numpy as np

from cw_jax import norms
from cw_jax.core.result import NOTABLE_ALLOWANCE, Result, Status, rounding_note
from cw_jax.evaluation.study import Study
from cw_jax.execution.checks import units_warning

SAMPLE = 32
NOTABLE_SHARE = 0.1  # Of a sample; one odd input is no pattern.
FEW = 0.01
NOTABLE_GAIN = 0.05
PASSED, WARNING, SKIPPED = "passed", "warning", "skipped"


class Sign(NamedTuple):
    name: str
    finding: str
    remedy: str


class Check(NamedTuple):
    name: str
    outcome: str
    finding: str
    remedy: str = ""

    @classmethod
    def of(cls, name: str, fires: bool | np.bool_, finding: str, remedy: str) -> "Check":
        return cls(name, WARNING, finding, remedy) if fires else cls(name, PASSED, finding)


def require_units(study: Study, correct: np.ndarray) -> None:
    """A ReLU net trained on [0, 1] stays accurate on 0 to 255, where it then looks robust."""
    x = study.inputs.x
    if x.dtype != np.uint8 or study.settings.get("bounds") is not None:
        return
    scaled = study.answers(x / np.float32(255)).correct
    if scaled.mean() < correct.mean() - NOTABLE_GAIN:
        return
    # A model that wants 0 to 255 sees black images there, so their class is no evidence.
    evidence = scaled[study.answers(np.zeros_like(x)).correct < 0.5]
    if evidence.size and evidence.mean() > 0.5:
        raise ValueError(
            f"The inputs are uint8, from 0 to 255, but the model is as accurate on x / 255 ({scaled.mean():.0%}, "
            f"against {correct.mean():.0%}), so it probably takes inputs in [0, 1]. If so, pass x / 255 with "
            "levels=256, as the command line does. If it does take 0 to 255, say so with bounds=(0, 255)."
        )


def model_checks(study: Study, correct: np.ndarray) -> list[Check]:
    """Those that do not depend on the norm."""
    setting, model = study.setting, study.setting.model
    # A model that gives only labels may not say how many classes it has.
    chance = 1 / (max(2, len(np.unique(study.inputs.label))) if model.feedback == "labels" else model.classes)
    goal = setting.threat.goal
    chance = chance * getattr(goal, "k", 1) if goal.has_classes else 0
    units = units_warning(setting.threat, study.inputs.x)
    checks = [
        Check.of(
            "near chance",
            correct.mean() <= chance + min(0.1, chance),
            f"Clean accuracy is {correct.mean():.1%}{f', and guessing gives {chance:.1%}' * goal.has_classes}.",
            "Check the inputs' scale, normalisation and channel order, and the class indices.",
        ),
        Check.of(
            "units",
            bool(units),
            units or "The inputs suit their bounds.",
            "Until then, distances may be far too large.",
        ),
    ]
    rows = spread(np.flatnonzero(correct >= 0.5), SAMPLE)
    if len(rows) == 0 or model.feedback != "gradients":
        return [*checks, Check("zero gradients", SKIPPED, "It needs gradients, and a correctly classified input.")]
    flat = study.flat(rows)
    finding = f"The gradient is zero at {flat.sum()} of {len(rows)} inputs checked."
    finding += " The attack has substitutes for it." * bool(model.steps)
    fires, remedy = (
        flat.mean() >= NOTABLE_SHARE and not model.steps,
        "Wrap any step without a gradient in cw.models.bpda.",
    )
    return [*checks, Check.of("zero gradients", fires, finding, remedy)]


def trouble_checks(result: Result) -> list[Check]:
    """On the arithmetic of one norm's attacks."""
    note = rounding_note(result) or "The allowance for the model's rounding is negligible."
    return [
        status_check(
            result,
            Status.NON_FINITE,
            "non-finite values",
            "gave NaN or infinity, which never counts as robust",
            "Find the operation that does so, such as a square root at 0.",
        ),
        status_check(
            result,
            Status.INVALID,
            "invalid inputs",
            "could not be judged, which never counts as robust",
            "cw.run on those inputs names the cause, which is usually a model whose output does not repeat.",
        ),
        Check.of(
            "coarse rounding",
            # In any large data set, a few inputs lie within rounding of the boundary.
            bool(rounding_note(result)) and np.mean(result.allowance > NOTABLE_ALLOWANCE) >= FEW,
            f"{norms.title(result.norm)}: {note}",
            "Run the model in float32, with its inputs centred on 0.",
        ),
    ]


def status_check(result: Result, status: Status, name: str, what: str, remedy: str) -> Check:
    count, attacked = np.sum(result.status == status), np.sum(result.status != Status.ALREADY)
    return Check.of(name, count > 0, f"{norms.title(result.norm)}: {count} of {attacked} inputs {what}.", remedy)


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced, since data sets are often sorted by class."""
    return rows[np.linspace(0, len(rows), min(count, len(rows)), endpoint=False).astype(int)]
