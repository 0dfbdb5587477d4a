"""Errors and warnings that name the cause of what a compiled attack could only mark `Status.INVALID`, or not see."""

import warnings

import chex
import numpy as np

from cw_jax.core.clean import scale_limit
from cw_jax.core.rows import Fault
from cw_jax.core.setting import Setting
from cw_jax.core.threat import Inputs, Threat
from cw_jax.files.blocks import blocks

UNITS = (
    "Every input lies in [0, 1], but the bounds are (0, {high:g}). If the model takes inputs in [0, 1], drop bounds; "
    "if not, scale the inputs."
)


def check_inputs(setting: Setting, inputs: Inputs) -> None:
    threat, shape = setting.threat, setting.model.output_shape
    _check_bounds(threat)
    if inputs.label is not None and (bad := ~threat.goal.is_valid(inputs.label, shape)).any():
        raise ValueError(threat.goal.label_error(bad.argmax(), shape))
    if (bad := ~(np.isfinite(inputs.confidence) & (inputs.confidence >= 0))).any():
        raise ValueError(f"confidence must be finite and at least 0; got {inputs.confidence[bad][0]}.")
    for first, block in blocks(inputs.x):
        _check_values(threat, block.astype(threat.work_dtype), first)


def check_faults(faults: set[int], setting: Setting) -> None:
    if Fault.UNREPEATABLE in faults:
        raise ValueError(
            "The model gives other logits for the same input in another call or another place in a batch. Either it "
            "mixes the rows of a batch (batch norm in training mode, or subtracting a batch mean): use fixed "
            "statistics. Or it is random (live dropout): switch that off, or wrap it in cw.models.eot if the "
            "randomness is a defence."
        )
    if Fault.SCALE in faults:
        limit = scale_limit(setting.threat.work_dtype)
        raise ValueError(
            f"The size of the inputs, or the slope of the logits, is outside the range from {1 / limit:g} to "
            f"{limit:g}. Their squares would not fit in {setting.threat.work_dtype}. Rescale the inputs or the logits."
        )


def units_warning(threat: Threat, x: chex.Array) -> str | None:
    image_bounds = np.all(threat.low == 0) and np.all(np.isin(threat.high, (255, 65535)))
    if threat.integer or not image_bounds or any(block.max() > 1 for _, block in blocks(x)) or not np.any(x):
        return None
    return UNITS.format(high=threat.high.max())


def warn_of_units(threat: Threat, x: chex.Array) -> None:
    if warning := units_warning(threat, x):
        warnings.warn(warning, stacklevel=4)


def _check_bounds(threat: Threat) -> None:
    if (bad := ~(threat.low <= threat.high)).any():
        raise ValueError(f"bounds must have low ≤ high; got ({threat.low[bad][0]:g}, {threat.high[bad][0]:g}).")
    if (lattice := threat.lattice) is None:
        return
    if not np.isfinite(lattice.high - lattice.low).all():
        raise ValueError("levels needs finite bounds, to space the levels between.")
    if threat.integer and np.any((lattice.high - lattice.low) % lattice.intervals):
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
    if (lattice := threat.lattice) is not None and (bad := lattice.off_lattice(x)).any():
        raise ValueError(f"{first(bad)[1]}, which is not on one of the levels. Round the inputs first, or drop levels.")
    if threat.table is not None and threat.table.groups and (bad := threat.table.not_one_hot(x)).any():
        row, group = np.argwhere(bad)[0]
        features = np.flatnonzero(threat.table.group == group)
        raise ValueError(
            f"In row {first_row + row}, the one_hot features {features.tolist()} are {x[row].ravel()[features]}. "
            "Exactly one must be 1. If a category was dropped from the encoding, add its column again."
        )
