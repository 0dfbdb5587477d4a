"""The iterative gradient sign method, IGS or BIM (Kurakin et al., 2016)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.baselines.gradient_sign import GradientSign, Interval
from cw_jax.core.arguments import require_range
from cw_jax.core.arithmetic import ratio, select
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack


class Walk(NamedTuple):
    point: jax.Array
    step: jax.Array
    epsilon: jax.Array
    interval: Interval


class Iterative(GradientSign):
    step_size: float
    tolerance: float

    def init(self, problem: Problem) -> Walk:
        return Walk(problem.x, jnp.int32(0), problem.clean.span, Interval.open(problem))

    def step(self, problem: Problem, state: Walk) -> tuple[Walk, Probe, jax.Array]:
        probe, direction = self.downhill(problem, state.point)
        alpha = jnp.minimum(self.step_size * problem.clean.span, state.epsilon)
        delta = jnp.clip(probe.point + alpha * direction - problem.x, -state.epsilon, state.epsilon)
        # Kurakin et al.'s rule: enough steps to reach the edge of the ball, and a few more.
        # XLA computes this once for each use. It must not multiply and then add, as only some copies might fuse that.
        over = probe.met | (state.step - 4 >= 1.25 * ratio(state.epsilon, alpha)) | ~direction.any()
        interval = state.interval.after(jnp.minimum(probe.distance, state.epsilon), probe.met)
        again = Walk(problem.x, jnp.int32(0), interval.next_epsilon(state.epsilon), interval)
        onward = state._replace(point=problem.x + delta, step=state.step + 1)
        done = over & (interval.settled(self.tolerance) | jnp.isinf(interval.succeeded))
        return select(over, again, onward), probe, done


def igs(*, step_size: float = 1 / 256, tolerance: float = 0.01, probabilities: bool = False) -> Attack:
    """Sign steps within a radius ε, which is bisected.

    Args:
        step_size: In box widths.
        tolerance: The relative precision of ε.
        probabilities: Differentiate the float32 softmax, as the paper's version did, in place of the logits.

    Returns:
        The attack.

    Example:
        >>> attack = cw.baselines.igs()
        >>> round(float(attack(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 1)
        0.2
    """
    return Iterative(
        probabilities, require_range("step_size", step_size, 0), require_range("tolerance", tolerance, 0, 1)
    )
