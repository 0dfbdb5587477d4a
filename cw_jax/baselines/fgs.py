"""The fast gradient sign method, FGS or FGSM (Goodfellow et al., 2015)."""

import jax
import jax.numpy as jnp

from cw_jax.baselines.gradient_sign import GradientSign, Interval
from cw_jax.core.arguments import require_count, require_range
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack


class Fast(GradientSign):
    init_passes = 1

    grid: int
    tolerance: float

    def init(self, problem: Problem) -> tuple[jax.Array, Interval]:
        return self.downhill(problem, problem.x)[1], Interval.open(problem)

    def step(self, problem: Problem, state: tuple[jax.Array, Interval]) -> tuple[tuple, Probe, jax.Array]:
        direction, interval = state
        epsilon = interval.next_epsilon(interval.failed + problem.clean.span / self.grid)
        probe = problem.attempt(problem.x + epsilon * direction)
        interval = interval.after(epsilon, probe.met)
        exhausted = interval.failed >= jnp.minimum(
            jnp.max(problem.room(direction) * jnp.abs(direction)), problem.clean.span
        )
        return (direction, interval), probe, interval.settled(self.tolerance) | exhausted


def fgs(*, grid: int = 64, tolerance: float = 0.01, probabilities: bool = False) -> Attack:
    """One step of ε·sign(gradient), for the smallest ε that works.

    Success is not monotone in ε, so ε first scans the box, and the first success is then bisected.

    Args:
        grid: The number of steps in the scan.
        tolerance: The relative precision of ε.
        probabilities: Differentiate the float32 softmax, as the paper's version did, in place of the logits.

    Returns:
        The attack.

    Example:
        >>> attack = cw.baselines.fgs()
        >>> round(float(attack(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 1)
        0.2
    """
    return Fast(probabilities, require_count("grid", grid), require_range("tolerance", tolerance, 0, 1))
