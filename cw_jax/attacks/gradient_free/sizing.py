"""Bringing a change to a given size, and onto the lattice."""

import jax
import jax.numpy as jnp

from cw_jax.attacks.flat import FlatProblem
from cw_jax.core.arithmetic import ratio
from cw_jax.core.discretization.lattice import Lattice
from cw_jax.core.line_search import largest_share
from cw_jax.core.threat import LATTICE_TOLERANCE

HALVINGS = 14
DEPTH = 8  # A proposal can shrink by e to this power.


def resized(problem: FlatProblem, proposal: jax.Array, size: jax.Array, noise: jax.Array) -> jax.Array:
    """The proposal inside the box, stretched or else shrunk with the norm's proximal operator to about `size`."""
    norm, low, high, dtype = problem.norm, problem.low - problem.x, problem.high - problem.x, proposal.dtype
    proposal *= jnp.maximum(ratio(size, norm.distance(jnp.clip(proposal, low, high))), 1)
    path = norm.shrinking_path(proposal, low, high, jnp.asarray(DEPTH, dtype), noise)
    at_once = problem.setting.halvings_at_once
    return path(largest_share(lambda share: norm.distance(path(share)) <= size, HALVINGS, dtype, at_once))


def spacing(problem: FlatProblem) -> jax.Array:
    """Between the levels of each feature, or 0 if there are none."""
    if problem.setting.threat.table is not None:
        return problem.changes.table.spacing
    return jnp.zeros((), problem.x.dtype) if problem.setting.threat.intervals is None else _lattice(problem).spacing


def as_point(problem: FlatProblem, delta: jax.Array, rounding: jax.Array | float) -> jax.Array:
    """The changed input, on the levels if there are any. A `rounding` of 0 is toward the input, and 1 away from it."""
    if problem.setting.threat.intervals is None:
        return problem.x + delta
    lattice = _lattice(problem)
    rounding = jnp.clip(rounding, LATTICE_TOLERANCE, 1 - LATTICE_TOLERANCE)
    levels = jnp.floor(ratio(jnp.abs(delta), lattice.spacing) + rounding)
    return lattice.point(jnp.sign(delta) * levels)


def _lattice(problem: FlatProblem) -> Lattice:
    threat = problem.setting.threat
    parts = threat.low, threat.high - threat.low, threat.intervals, jnp.round(threat.level(problem.restore(problem.x)))
    return Lattice(problem, *(problem.flatten(jnp.broadcast_to(part, threat.low.shape)) for part in parts))
