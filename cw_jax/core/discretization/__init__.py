"""Bringing an adversarial example onto the allowed levels."""

import jax
import jax.numpy as jnp

from cw_jax.core.arithmetic import ratio
from cw_jax.core.discretization.lattice import Lattice
from cw_jax.core.discretization.radius import search_radius
from cw_jax.core.discretization.repair import round_and_repair
from cw_jax.core.discretization.table import polish
from cw_jax.core.problem import Probe, Problem
from cw_jax.norms import Linf


def discretize(problem: Problem, start: Probe, lowers_radius: jax.Array) -> tuple[Probe, jax.Array]:
    """A success on the lattice near `start` if one is found, and the passes spent. Failures pass through."""
    if problem.setting.threat.has_valid_rows:
        return polish(problem, start)
    if isinstance(problem.norm, Linf):
        return search_radius(problem, start, lowers_radius)
    return round_and_repair(problem, start)


def tried_start(problem: Problem) -> Probe:
    """The user's point to start from, brought inside the box and onto the levels."""
    assert problem.clean.start is not None
    point = problem.clip(jnp.where(jnp.isnan(problem.clean.start), problem.x, problem.clean.start))
    if problem.setting.threat.intervals is not None:
        lattice = Lattice.around(problem, point)
        point = lattice.point(jnp.round(ratio(point - problem.x, lattice.spacing)))
    return problem.replace(verdict_draws=True).attempt(point)
