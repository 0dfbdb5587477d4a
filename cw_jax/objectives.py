"""The seven objectives of Carlini and Wagner, section V-A: `f(logits, goal) -> scalar`, lower nearer the goal.

Z is the logits, F their softmax and t the target. For an untargeted goal, t is the strongest wrong class and the
class to beat is the true one. Confidence κ is first counted against the attacker's logits.
"""

import math
from collections.abc import Callable

import jax

from cw_jax.goals import Goal

__all__ = ["f1", "f2", "f3", "f4", "f5", "f6", "f7"]

Objective = Callable[[jax.Array, Goal], jax.Array]

LOG_2 = math.log(2)


def f1(logits: jax.Array, goal: Goal) -> jax.Array:
    """−log F_t − 1. The paper prints the opposite sign, which pushes away from t.

    Args:
        logits: The model's output for one input.
        goal: The class to reach or to leave.

    Returns:
        A scalar, which is −1 when the model is sure of t.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(1), confidence=0.0, targeted=True)
        >>> round(float(cw.objectives.f1(jnp.log(jnp.array([0.8, 0.2])), goal)), 3)
        0.609
    """
    return _cross_entropy(logits, goal) - 1


def f2(logits: jax.Array, goal: Goal) -> jax.Array:
    """(max F_i − F_t)⁺, over i ≠ t.

    Args:
        logits: The model's output for one input.
        goal: The class to reach or to leave.

    Returns:
        A scalar, which is 0 once the goal is met.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(1), confidence=0.0, targeted=True)
        >>> round(float(cw.objectives.f2(jnp.log(jnp.array([0.8, 0.2])), goal)), 3)
        0.6
    """
    return jax.nn.relu(_probability_gap(logits, goal))


def f3(logits: jax.Array, goal: Goal) -> jax.Array:
    """softplus(max F_i − F_t) − log 2.

    Args:
        logits: The model's output for one input.
        goal: The class to reach or to leave.

    Returns:
        A scalar, which is negative once the goal is met.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(1), confidence=0.0, targeted=True)
        >>> round(float(cw.objectives.f3(jnp.log(jnp.array([0.8, 0.2])), goal)), 3)
        0.344
    """
    return jax.nn.softplus(_probability_gap(logits, goal)) - LOG_2


def f4(logits: jax.Array, goal: Goal) -> jax.Array:
    """(0.5 − F_t)⁺.

    Args:
        logits: The model's output for one input.
        goal: The class to reach or to leave.

    Returns:
        A scalar, which is 0 once t has half of the probability.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(1), confidence=0.0, targeted=True)
        >>> round(float(cw.objectives.f4(jnp.log(jnp.array([0.8, 0.2])), goal)), 3)
        0.3
    """
    winner, _ = goal.contest(logits)
    return jax.nn.relu(0.5 - jax.nn.softmax(goal.handicapped(logits))[winner])


def f5(logits: jax.Array, goal: Goal) -> jax.Array:
    """(−log(2·F_t))⁺. The paper prints −log(2·F_t − 2), which is defined nowhere; this is our reading.

    Args:
        logits: The model's output for one input.
        goal: The class to reach or to leave.

    Returns:
        A scalar, which is 0 once t has half of the probability.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(1), confidence=0.0, targeted=True)
        >>> round(float(cw.objectives.f5(jnp.log(jnp.array([0.8, 0.2])), goal)), 3)
        0.916
    """
    return jax.nn.relu(_cross_entropy(logits, goal) - LOG_2)


def f6(logits: jax.Array, goal: Goal) -> jax.Array:
    """(max Z_i − Z_t)⁺: the paper's choice, and the default.

    Args:
        logits: The model's output for one input.
        goal: The class to reach or to leave.

    Returns:
        A scalar, which is 0 once the goal is met.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(1), confidence=0.0, targeted=True)
        >>> round(float(cw.objectives.f6(jnp.array([3.0, 1.0]), goal)), 3)
        2.0
    """
    return jax.nn.relu(goal.shortfall(logits))


def f7(logits: jax.Array, goal: Goal) -> jax.Array:
    """softplus(max Z_i − Z_t) − log 2.

    Args:
        logits: The model's output for one input.
        goal: The class to reach or to leave.

    Returns:
        A scalar, which is negative once the goal is met.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(1), confidence=0.0, targeted=True)
        >>> round(float(cw.objectives.f7(jnp.array([3.0, 1.0]), goal)), 3)
        1.434
    """
    return jax.nn.softplus(goal.shortfall(logits)) - LOG_2


def _cross_entropy(logits: jax.Array, goal: Goal) -> jax.Array:
    winner, _ = goal.contest(logits)
    return -jax.nn.log_softmax(goal.handicapped(logits))[winner]


def _probability_gap(logits: jax.Array, goal: Goal) -> jax.Array:
    winner, loser = goal.contest(logits)
    probabilities = jax.nn.softmax(goal.handicapped(logits))
    return probabilities[loser] - probabilities[winner]
