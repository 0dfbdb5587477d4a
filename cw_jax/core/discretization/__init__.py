"""Bringing an adversarial example onto the allowed levels."""

import jax

from cw_jax.core.discretization.radius import search_radius
from cw_jax.core.discretization.repair import round_and_repair
from cw_jax.core.problem import Probe, Problem
from cw_jax.norms import Linf


def discretize(problem: Problem, start: Probe, lowers_radius: jax.Array) -> tuple[Probe, jax.Array]:
    """A success on the lattice near `start` if one is found, and the passes spent. Failures pass through."""
    if isinstance(problem.norm, Linf):
        return search_radius(problem, start, lowers_radius)
    return round_and_repair(problem, start)
