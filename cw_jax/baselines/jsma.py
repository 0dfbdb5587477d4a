"""The Jacobian-based saliency map attack, JSMA (Papernot et al., 2016)."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.baselines.baseline import Baseline
from cw_jax.core.arguments import require_choice, require_range
from cw_jax.core.method import Task
from cw_jax.core.problem import Probe, Problem, checked
from cw_jax.execution.attack import Attack
from cw_jax.goals import Goal

FIRSTS_AT_ONCE = 32
MOST_PAIRED_VALUES = 2**14  # The search over pairs can take time in the square of this.


class Changes(NamedTuple):
    point: jax.Array
    used: jax.Array


class Jsma(Baseline):
    budget: float
    direction: int = struct.field(pytree_node=False)

    norm = "l0"

    def method(self, task: Task) -> "Jsma":
        super().method(task)
        if type(task.goal) is not Goal:
            raise ValueError(f"JSMA's saliency is that of one class, so it cannot take the goal {task.goal}.")
        if not self.probabilities and task.example.size > MOST_PAIRED_VALUES:
            raise ValueError(
                f"JSMA-Z compares all pairs of values, and takes inputs of up to {MOST_PAIRED_VALUES:,} values; got "
                f'{task.example.size:,}. Use jsma(probabilities=True) or cw.attacks.minimal("l0").'
            )
        return self

    def lanes(self) -> int:
        return 1 if self.probabilities else 2

    def init(self, problem: Problem) -> Changes:
        return Changes(problem.x, jnp.int32(0))

    def step(self, problem: Problem, state: Changes) -> tuple[Changes, Probe, jax.Array]:
        clean = problem.clean
        probe, pull_back = problem.linearize(state.point)
        target, _ = clean.goal.contest(probe.logits)
        extreme = (clean.high if self.direction > 0 else clean.low).ravel()
        movable = state.point.ravel() != extreme
        weights = jax.grad(lambda logits: self.outputs(logits)[target])(probe.logits)
        if self.probabilities:
            # Probabilities sum to 1, so β = −α and the best pair is the two largest entries.
            probe, alpha = checked(probe, self.direction * pull_back(weights).ravel())
            values, pair = jax.lax.top_k(jnp.where(movable, alpha, -jnp.inf), min(2, alpha.size))
            found = values.sum() > 0
        else:
            probe, gradients = checked(probe, self.direction * jax.vmap(pull_back)(jnp.stack([weights, 1 - weights])))
            alpha, beta = gradients.reshape(2, -1)
            pair, found = _best_pair(jnp.where(movable, alpha, -jnp.inf), beta)
        point = state.point.ravel().at[pair].set(extreme[pair]).reshape(state.point.shape)
        over = probe.met | ~found | (state.used + 2 > self.budget * point.size)
        return Changes(point, state.used + 2), probe, over


def _best_pair(alpha: jax.Array, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The p ≠ q that maximise −(αp + αq)(βp + βq) with the first sum positive and the second negative."""
    # Only signs and ranks matter, and the product of two tiny gradients would underflow.
    alpha /= jnp.max(jnp.abs(alpha), where=alpha > -jnp.inf, initial=1e-30)
    # A constant rival, as with a lone logit, has β = 0. It should not veto every pair.
    beta = beta / jnp.max(jnp.abs(beta), initial=1e-30) - 1e-9
    indices = jnp.arange(alpha.size)

    def saliency(p: jax.Array) -> jax.Array:
        return jnp.where(indices != p, jnp.maximum(alpha[p] + alpha, 0) * jnp.maximum(-beta[p] - beta, 0), 0)

    order, contenders = _contenders(alpha, -beta)

    def try_block(carry: chex.ArrayTree) -> chex.ArrayTree:
        done, p, best = carry
        places = jnp.searchsorted(contenders, done + 1 + jnp.arange(FIRSTS_AT_ONCE), method="compare_all")
        firsts = order[jnp.minimum(places, alpha.size - 1)]
        scores = jax.vmap(lambda p: saliency(p).max())(firsts)
        return (
            done + FIRSTS_AT_ONCE,
            jnp.where(scores.max() > best, firsts[scores.argmax()], p),
            scores.max(initial=best),
        )

    first = (jnp.int32(0), order[0], jnp.zeros((), alpha.dtype))
    _, p, best = jax.lax.while_loop(lambda carry: carry[0] < contenders[-1], try_block, first)
    return jnp.stack([p, jnp.argmax(saliency(p))]), best > 0


def _contenders(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An order of the values, and the running count of those that fewer than two others match in both a and b.

    Any other could be swapped out of a pair at no loss, and there are usually only a few dozen of these.
    """
    order = jnp.argsort(-a)
    b = jnp.where(a > -jnp.inf, b, -jnp.inf)[order]

    def largest_before(values: jax.Array) -> jax.Array:
        return jnp.append(-jnp.inf, jax.lax.cummax(values)[:-1])

    return order, jnp.cumsum(b > largest_before(jnp.minimum(b, largest_before(b))))


def jsma(*, probabilities: bool = False, budget: float = 1.0, direction: int = 1) -> Attack:
    """JSMA-Z on logits, or JSMA-F on probabilities.

    Each step sends the most salient pair of values to a bound. Without a target, it aims at the strongest rival.

    Args:
        budget: The largest share of the values to change.
        direction: 1 for the high bound, or −1 for the low one.
        probabilities: Differentiate the float32 softmax, as the paper's version did, in place of the logits.

    Returns:
        The attack.

    Example:
        >>> attack = cw.baselines.jsma()
        >>> attack(lambda x: x.sum(1) - 1.5, np.float32([[0.2, 0.2]])).x.tolist()
        [[1.0, 1.0]]
    """
    return Jsma(probabilities, require_range("budget", budget, 0), require_choice("direction", direction, (1, -1)))
