"""DeepFool (Moosavi-Dezfooli et al., 2016): step to the nearest boundary of the linearised classifier."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax.baselines.baseline import Baseline
from cw_jax.core.arguments import require_count, require_range
from cw_jax.core.arithmetic import ratio
from cw_jax.core.method import Task
from cw_jax.core.problem import Probe, Problem, checked
from cw_jax.execution.attack import Attack
from cw_jax.goals import Goal


class Path(NamedTuple):
    total: jax.Array
    rivals: jax.Array
    step: jax.Array


class DeepFool(Baseline):
    steps: int
    overshoot: float
    candidates: int = struct.field(pytree_node=False)

    norm = "l2"

    def method(self, task: Task) -> "DeepFool":
        super().method(task)
        return self.replace(candidates=min(self.candidates, task.goal.rival_count(task.output_shape) + 1))

    def lanes(self) -> int:
        return self.candidates - 1

    def init(self, problem: Problem) -> Path:
        rivals = problem.clean.goal.rivals(problem.clean.logits, self.candidates - 1)
        return Path(jnp.zeros_like(problem.x), rivals, jnp.int32(0))

    def step(self, problem: Problem, state: Path) -> tuple[Path, Probe, jax.Array]:
        probe, pull_back = problem.linearize(problem.x + (1 + self.overshoot) * state.total)
        goal = problem.goal(probe.logits)

        def gap(logits: jax.Array, rival: jax.Array) -> jax.Array:
            winner, loser = goal.contest(logits, None if goal.targeted else rival)
            outputs = self.outputs(goal.handicapped(logits if type(goal) is Goal else goal.toward(logits, rival)))
            return outputs[loser] - outputs[winner]

        gaps, weights = jax.vmap(jax.value_and_grad(gap), (None, 0))(probe.logits, state.rivals)
        probe, gradients = checked(probe, jax.vmap(pull_back)(weights))
        lengths = jax.vmap(norms.l2.distance)(gradients)
        reach = ratio(jnp.abs(gaps), lengths, jnp.inf)
        nearest = jnp.argmin(reach)
        stuck = ~jnp.isfinite(reach[nearest])
        # Clipping to the box shortens each step, so without a little extra the boundary is never crossed.
        length = reach[nearest] + 1e-4 * norms.l2.distance(state.total)
        total = state.total - jnp.where(stuck, 0, length * (gradients[nearest] / lengths[nearest]))
        return Path(total, state.rivals, state.step + 1), probe, probe.met | stuck | (state.step >= self.steps)


def deepfool(*, steps: int = 50, overshoot: float = 0.02, candidates: int = 10, probabilities: bool = False) -> Attack:
    """DeepFool in L2. Given targets, it heads for the target's boundary.

    Args:
        steps: The most steps to take.
        overshoot: How far to go past the boundary, as a share of the change.
        candidates: How many of the likeliest classes to consider, including the input's own.
        probabilities: Differentiate the float32 softmax, as the paper's version did, in place of the logits.

    Returns:
        The attack.

    Example:
        >>> attack = cw.baselines.deepfool()
        >>> round(float(attack(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 1)
        0.3
    """
    require_range("1 + overshoot", 1 + overshoot, 1 - 1e-9)
    return DeepFool(probabilities, require_count("steps", steps), overshoot, require_count("candidates", candidates, 2))
