"""Errors for what a compiled attack could only report as `Status.INVALID`."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from cw_jax.core.problem import Clean, Setting
from cw_jax.core.result import Result, Status
from cw_jax.core.threat import Inputs, Threat
from cw_jax.execution.blocks import blocks


def check_inputs(setting: Setting, inputs: Inputs) -> None:
    threat, classes = setting.threat, setting.model.classes
    _check_bounds(threat)
    if inputs.label is not None and (bad := (inputs.label < 0) | (inputs.label >= classes)).any():
        raise ValueError(
            f"The {'target' if threat.targeted else 'label'} of row {bad.argmax()} is not one of the model's "
            f"{classes} classes. Give whole numbers from 0 to {classes - 1}, or one-hot rows."
        )
    if (bad := ~(np.isfinite(inputs.confidence) & (inputs.confidence >= 0))).any():
        raise ValueError(f"confidence must be finite and at least 0; got {inputs.confidence[bad][0]}.")
    for first, block in blocks(inputs.x):
        _check_values(threat, block.astype(threat.work_dtype), first)


def check_model(setting: Setting, clean: Clean, unattacked: Result) -> None:
    """`unattacked` is the verdict on the clean inputs, which compares the model on a batch and on each row alone."""
    if np.any(unattacked.status == Status.INVALID):
        raise ValueError(
            "The model gives other logits for the same input in a batch than alone. Either it mixes the rows of a "
            "batch (batch norm in training mode, or subtracting a batch mean): use fixed statistics. Or it is random "
            "(live dropout): switch that off, or wrap it in cw.models.eot if the randomness is a defence."
        )
    # Logits can sum to 1 by chance, so look at some other point before refusing them.
    if _like_probabilities(clean.logits) and _like_probabilities(_elsewhere(setting, clean)):
        raise ValueError(
            "The model's outputs are non-negative and sum to 1, like a softmax, whose gradients vanish and would "
            "make it look robust. Return the logits instead."
        )


def _like_probabilities(outputs: Any) -> bool:
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(-1), 1, atol=1e-5))


def _elsewhere(setting: Setting, clean: Clean) -> np.ndarray:
    point = jnp.asarray(np.random.default_rng(0).uniform(clean.low[0], clean.high[0]))
    return np.asarray(setting.model(point.astype(setting.threat.work_dtype), setting.key).logits)


def _check_bounds(threat: Threat) -> None:
    if (bad := ~(threat.low <= threat.high)).any():
        raise ValueError(f"bounds must have low ≤ high; got ({threat.low[bad][0]:g}, {threat.high[bad][0]:g}).")
    if threat.intervals is None:
        return
    if not np.isfinite(threat.high - threat.low).all():
        raise ValueError("levels needs finite bounds, to space the levels between.")
    if threat.dtype != threat.model_dtype and np.any((threat.high - threat.low) % threat.intervals):
        raise ValueError(f"These bounds and levels give values between integers, which {threat.dtype} cannot hold.")


def _check_values(threat: Threat, x: np.ndarray, first_row: int) -> None:
    def first(bad: np.ndarray) -> tuple[tuple, str]:
        index = np.unravel_index(bad.argmax(), bad.shape)
        return index, f"x[{', '.join(map(str, (first_row + index[0], *index[1:])))}] is {x[index]!s}"

    if (bad := ~np.isfinite(x)).any():
        raise ValueError(f"{first(bad)[1]}. Inputs must be finite.")
    if (bad := threat.outside(x)).any():
        index, where = first(bad)
        raise ValueError(
            f"{where}, outside its bounds ({threat.low[index[1:]]:g}, {threat.high[index[1:]]:g}); the inputs range "
            f"from {x.min():g} to {x.max():g}. Pass bounds=(low, high). If the inputs are normalised, pass them raw "
            "and move the normalisation into the model, so that distances are in the data's own units."
        )
    if threat.intervals is not None and (bad := threat.off_lattice(x)).any():
        raise ValueError(f"{first(bad)[1]}, which is not on one of the levels. Round the inputs first, or drop levels.")
