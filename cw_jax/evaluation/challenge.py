"""The checks that attack again, on a sample."""

from typing import NamedTuple

import numpy as np

from cw_jax import norms
from cw_jax.attacks import minimal, within
from cw_jax.core.arithmetic import take
from cw_jax.core.result import Result, Status
from cw_jax.evaluation.diagnostics import NOTABLE_GAIN, NOTABLE_SHARE, SAMPLE, SKIPPED, Check, spread, status_check
from cw_jax.evaluation.line_search import LineSearch
from cw_jax.evaluation.study import Study, merged, standing
from cw_jax.norms import Norm

LONGER_SAMPLE = 16
SURVEY_STEPS = 100  # For `minimal`, as a check on a budget.
MASKING = "This is gradient masking. Give the attack a smooth gradient with cw.models.bpda, and evaluate again."


class Challenge(NamedTuple):
    """Attacks on a sample that should not beat one norm's result. Whatever does beat it is kept."""

    study: Study
    norm: Norm
    surrogate: Study | None

    def of_distances(self, result: Result, passes: int) -> tuple[Result, list[Check]]:
        attacked, checks = np.flatnonzero(result.status != Status.ALREADY), [self._failures(result)]
        if len(attacked) == 0:
            return result, checks
        rows = spread(attacked, SAMPLE)
        closest, masking = self._without_gradients(take(result, rows), rows, passes)

        few = spread(attacked, LONGER_SAMPLE)
        longer = self.study.attack(minimal(self.norm, passes=3 * passes), few, progress=False)
        found = longer.success
        gain = 1 - np.mean(longer.distance[found] / result.distance[few][found]) if found.any() else 0
        falling = self._falling(
            gain > NOTABLE_GAIN, f"cut the distances of {found.sum()} inputs by {max(gain, 0):.0%}", passes
        )
        closest = closest.replace(passes=closest.passes - result.passes[rows])
        return merged(merged(result, closest, rows), longer, few), [*checks, *masking, falling]

    def of_budgets(self, result: Result, budgets: list[float], passes: int) -> tuple[Result, list[Check]]:
        """With no budget every input should fall, and by gradients sooner than by noise."""
        left = {budget: rows for budget in budgets if len(rows := self.study.standing_rows(result, self.norm, budget))}
        if not left:
            return result, [Check("still falling", SKIPPED, f"{norms.title(self.norm.name)}: no input stood.")]
        model, rows = self.study.setting.model, spread(left[budget := max(left)], LONGER_SAMPLE)
        survey = passes if self._is_black_box else SURVEY_STEPS * model.draws.per_pass
        unbounded = self.study.attack(minimal(self.norm, passes=survey), rows, progress=False)
        closest, masking = self._without_gradients(unbounded, rows, survey)
        longer = self.study.attack(within(self.norm, budget, passes=3 * passes), rows, progress=False)

        closest = merged(closest, longer)
        fooled = closest.success & ~standing(closest, closest.distance, budget)
        finding = f"and the other checks fooled {fooled.sum()} of {len(rows)} inputs that had stood"
        falling = self._falling(fooled.mean() >= NOTABLE_SHARE, finding, passes)
        # An example outside the budget is no part of the answer.
        inside = closest.replace(distance=np.where(fooled, closest.distance, np.inf))
        return merged(result, inside, rows), [self._failures(unbounded), *masking, falling]

    def _failures(self, result: Result) -> Check:
        remedy = "raise passes." if self._is_black_box else "try cw.models.bpda, or another objective through attacks=."
        remedy = f"Unless bounds, mask or confidence rule it out, {remedy}"
        return status_check(result, Status.NOT_FOUND, "failures", "were not fooled at any distance", remedy)

    def _falling(self, fires: bool | np.bool_, finding: str, passes: int) -> Check:
        finding = f"{norms.title(self.norm.name)}: three times the passes {finding}."
        remedy = f"Go on from these examples, with start=evaluation or --start DIR, and passes above {passes}."
        return Check.of("still falling", fires, finding, remedy)

    def _without_gradients(self, found: Result, rows: np.ndarray, passes: int) -> tuple[Result, list[Check]]:
        """`found` holds the closest examples for these rows."""
        study, norm, inputs, work = self.study, self.norm, self.study.inputs, self.study.setting.threat.work_dtype
        guides = spread(np.arange(len(inputs.x)), SAMPLE)
        rivals = {
            "Noise or a line search": LineSearch(inputs.x[guides].astype(work), inputs.label[guides], 1.0, 3, norm)
        }
        if self.surrogate is not None:
            crafted = self.surrogate.attack(minimal(norm, passes=passes), rows, progress=False)
            rivals["Transfer from the surrogate"] = LineSearch(
                crafted.x.astype(work), np.full_like(crafted.label, -1), 4.0, 0, norm
            )
        name, remedy = (
            ("weak search", f"Raise passes above {passes}.") if self._is_black_box else ("gradient masking", MASKING)
        )
        closest, checks = found, []
        for title, rival in rivals.items():
            other = study.attack(rival, rows, progress=False)
            beaten = other.distance < (1 - NOTABLE_GAIN) * found.distance
            finding = f"{norms.title(norm.name)}: {title} beat the attack on {beaten.sum()} of {len(rows)} inputs."
            checks.append(Check.of(name, beaten.mean() >= NOTABLE_SHARE, finding, remedy))
            closest = merged(closest, other)
        return closest, checks

    @property
    def _is_black_box(self) -> bool:
        return self.study.setting.model.feedback != "gradients"
