"""Box-constrained L-BFGS (Szegedy et al., 2014): minimise c·‖δ‖₂² + cross-entropy, and search for c.

`optax.lbfgs` searches its line inside one update, so lanes would wait for each other, and it knows no bounds. Here
each pass tries one point: an accepted point extends the history, and a refused one halves the step.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from cw_jax.baselines.baseline import Baseline
from cw_jax.core.arguments import require_count
from cw_jax.core.arithmetic import ratio, select
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack
from cw_jax.search import Search, bisection

SMALLEST_STEP = 1e-3


class Descent(NamedTuple):
    point: jax.Array  # The last accepted.
    loss: jax.Array
    direction: jax.Array
    length: jax.Array
    history: chex.ArrayTree
    step: jax.Array
    won: jax.Array


class Round(NamedTuple):
    descent: Descent
    weight: jax.Array  # 1/c, so that raising it helps, as in the other attacks.
    search: chex.ArrayTree
    number: jax.Array


class Lbfgs(Baseline):
    search: Search
    steps: int
    memory: int = struct.field(pytree_node=False)

    norm = "l2"

    def init(self, problem: Problem) -> Round:
        clean = problem.clean
        guess = ratio(4 * jnp.abs(clean.goal.shortfall(clean.logits)), jnp.sum(clean.gradient**2), 1)
        return Round(self._begin(problem), *self.search.init(guess), jnp.int32(0))

    def step(self, problem: Problem, state: Round) -> tuple[Round, Probe, jax.Array]:
        last, weight = state.descent, state.weight[0]
        probe, gradient = problem.differentiate(last.point + last.length * last.direction, self.loss)
        delta = probe.point - problem.x
        loss = jnp.sum(delta**2) + weight * self.loss(probe.logits, problem.goal(probe.logits))
        gradient = 2 * delta + weight * gradient
        free = jnp.where(gradient > 0, probe.point > problem.low, probe.point < problem.high)
        gradient = jnp.where(free, gradient, 0)
        scaled, history = self._preconditioner.update(gradient, last.history, probe.point)
        scaled = jnp.where(free, scaled, 0)
        # Without history, or where the loss curves the wrong way, use the curvature of the distance term.
        trusted = (last.step > 0) & (jnp.vdot(scaled, gradient) > 0)
        direction = -jnp.where(trusted, scaled, gradient / 2)
        accepted = last._replace(
            point=probe.point, loss=loss, direction=direction, length=jnp.ones_like(loss), history=history
        )
        descent = select(loss < last.loss, accepted, last._replace(length=last.length / 2))
        descent = descent._replace(step=last.step + 1, won=last.won | probe.met)
        return state._replace(descent=descent), probe, (descent.step >= self.steps) | (descent.length < SMALLEST_STEP)

    def next_round(self, problem: Problem, state: Round, best: Probe) -> tuple[Round, jax.Array]:
        weight, search = self.search.update(state.search, state.weight, state.descent.won[None])
        return Round(self._begin(problem), weight, search, state.number + 1), state.number + 1 >= self.search.rounds

    @property
    def _preconditioner(self) -> optax.GradientTransformation:
        return optax.scale_by_lbfgs(self.memory)

    def _begin(self, problem: Problem) -> Descent:
        x, one = problem.x, jnp.ones((), problem.x.dtype)
        history = self._preconditioner.init(x)
        return Descent(x, one * jnp.inf, jnp.zeros_like(x), one, history, jnp.int32(0), jnp.bool_(False))


def lbfgs(*, rounds: int = 12, steps: int = 60, memory: int = 10, probabilities: bool = False) -> Attack:
    """Box-constrained L-BFGS in L2.

    Args:
        rounds: Of bisection on c.
        steps: The most passes in one round.
        memory: How many past steps shape each new one.
        probabilities: Differentiate the float32 softmax, as the paper's version did, in place of the logits.

    Returns:
        The attack.

    Example:
        >>> attack = cw.baselines.lbfgs()
        >>> round(float(attack(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 1)
        0.3
    """
    return Lbfgs(probabilities, bisection(rounds), require_count("steps", steps), require_count("memory", memory))
