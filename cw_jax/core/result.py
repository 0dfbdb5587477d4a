"""What an attack returns."""

import enum
from typing import Any

import jax
import numpy as np
from flax import struct

from cw_jax import norms
from cw_jax.core.record import Record


class Status(enum.IntEnum):
    """How the attack on one input ended. Compare with `result.status`."""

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
    Status.INVALID: "invalid (cw.run names the cause)",
}


class Result(struct.PyTreeNode):
    """One row per input.

    Attributes:
        x: The closest adversarial input found, or the input itself where there is none.
        success: Whether the model, run afresh on `x`, meets the goal.
        status: A `Status`.
        distance: In `norm` and the input's units. 0 for `ALREADY` and infinite without success.
        prediction: The model's class at `x`.
        margin: The attacker's lead in logits at `x`; positive when the model is fooled.
        label: The class left, or aimed at if `targeted`.
        passes: Model evaluations spent on this input.
    """

    x: Any
    success: Any
    status: Any
    distance: Any
    prediction: Any
    margin: Any
    label: Any
    passes: Any
    norm: str = struct.field(pytree_node=False)
    targeted: bool = struct.field(pytree_node=False)

    @property
    def record(self) -> Record | None:
        """How this was obtained. It is no part of the pytree, so `jit`, `vmap` and `tree.map` leave it behind."""
        return self.__dict__.get("_record")

    def with_record(self, record: Record | None) -> "Result":
        result = self.replace()
        object.__setattr__(result, "_record", record)
        return result

    def __repr__(self) -> str:
        title = f"{'Targeted' if self.targeted else 'Untargeted'} {norms.NAMES[self.norm]} result"
        if isinstance(self.status, jax.core.Tracer) or not isinstance(self.status, jax.Array | np.ndarray | np.generic):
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
        return "\n".join(lines)
