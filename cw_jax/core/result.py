"""What an attack returns."""

import dataclasses
import enum
import functools
from typing import Any

import chex
import jax
import numpy as np

from cw_jax import norms
from cw_jax._jaxpr.context import is_traced
from cw_jax.core.history import History
from cw_jax.core.record import Record

NOTABLE_ALLOWANCE = 0.02


class Status(enum.IntEnum):
    """How the attack on one input ended. Compare with `result.status`.

    Attributes:
        FOUND: An adversarial example was found.
        ALREADY: The input met the goal unchanged.
        NOT_FOUND: None was found, which is no proof that none exists.
        NON_FINITE: None was found, and the model gave NaN or infinity.
        INVALID: The input, its label or the model breaks a rule. `cw.run` raises an error that names it.
    """

    FOUND = 0
    ALREADY = 1
    NOT_FOUND = 2
    NON_FINITE = 3
    INVALID = 4


MEANINGS = {
    Status.FOUND: "found",
    Status.ALREADY: "already met the goal",
    Status.NOT_FOUND: "not found (no proof that none exists)",
    Status.NON_FINITE: "non-finite logits or gradients (no evidence of robustness)",
    Status.INVALID: "invalid (cw.run on those inputs names the cause)",
}


FIELDS = ("x", "success", "status", "distance", "prediction", "margin", "label", "passes", "allowance")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=(*FIELDS, "history"),
    meta_fields=("norm", "targeted"),
    drop_fields=("record",),
)
@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """What an attack found: a frozen pytree with one row for each input.

    Attributes:
        x: The closest adversarial input found, or the input itself where there is none.
        success: Whether the model, run afresh on `x`, meets the goal.
        status: A `Status`.
        distance: In `norm` and the input's units. 0 for `ALREADY` and infinite without success.
        prediction: The model's class at `x`. For other goals: its tags, its class at each pixel, or its output.
        margin: The attacker's lead in logits at `x`; positive when the model is fooled.
        label: The class left, or aimed at if `targeted`.
        passes: Model evaluations spent on this input.
        allowance: The share of the margin to be gained that is there only to outlast the model's rounding. The
            distance is too large by about this share.
        norm: The norm's name.
        targeted: Whether `label` is a class to reach.
        record: How this was obtained. It is no part of the pytree, so `jit`, `vmap` and `tree.map` leave it behind.
        history: With `history=True`, each input's best distance against the passes spent.
    """

    x: chex.Array
    success: chex.Array
    status: chex.Array
    distance: chex.Array
    prediction: chex.Array
    margin: chex.Array
    label: chex.Array
    passes: chex.Array
    allowance: chex.Array
    norm: str
    targeted: bool
    record: Record | None = None
    history: History | None = None

    def replace(self, **changes: Any) -> "Result":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        title = f"{'Targeted' if self.targeted else 'Untargeted'} {norms.title(self.norm)} result"
        if is_traced(self.status) or not isinstance(self.status, jax.Array | np.ndarray | np.generic):
            return title
        status, distance = np.asarray(self.status), np.asarray(self.distance)
        if status.size == 0:
            return f"{title} for no inputs"
        lines = [f"{title} for {status.size} input{'s' * (status.size > 1)}, {np.mean(self.passes):,.0f} passes each"]
        for kind, meaning in MEANINGS.items():
            if (rows := status == kind).any():
                lines.append(f"  {rows.sum()} {meaning}")
                if kind == Status.FOUND:
                    found = distance[rows]
                    lines[-1] += f": mean distance {found.mean():.4g}, median {np.median(found):.4g}, "
                    lines[-1] += f"from {found.min():.4g} to {found.max():.4g}"
                if kind == Status.NOT_FOUND and self.record and self.record.advice:
                    lines[-1] += f". {self.record.advice}"
        if note := rounding_note(self):
            lines.append(f"  {note}")
        if self.record and self.record.goal:
            lines.append(f"  Goal: {self.record.goal}")
        if self.record and self.record.framework:
            lines.append(f"  {self.record.framework}")
        return "\n".join(lines)


def rounding_note(result: Result) -> str:
    """Says where the allowance for rounding has made distances notably larger."""
    allowance = np.asarray(result.allowance)
    if not (notable := (allowance > NOTABLE_ALLOWANCE) & (np.asarray(result.status) <= Status.NOT_FOUND)).any():
        return ""
    return (
        f"For {notable.sum()} of {notable.size} inputs, the allowance for the model's rounding makes up about "
        f"{np.median(allowance[notable]):.0%} of the distance."
    )
