"""The seven objectives of Carlini and Wagner, section V-A: `f(logits, goal) -> scalar`, lower nearer the goal.

Z is the logits, F their softmax and t the target. For an untargeted goal, t is the strongest wrong class and the
class to beat is the true one. Confidence κ is first counted against the attacker's logits.
"""

import math
from collections.abc import Callable

import jax

from cw_jax.goals import Goal

Objective = Callable[[jax.Array, Goal], jax.Array]

LOG_2 = math.log(2)


def f1(logits: jax.Array, goal: Goal) -> jax.Array:
    """−log F_t − 1. The paper prints the opposite sign, which pushes away from t."""
    return _cross_entropy(logits, goal) - 1


def f2(logits: jax.Array, goal: Goal) -> jax.Array:
    """(max F_i − F_t)⁺, over i ≠ t."""
    return jax.nn.relu(_probability_gap(logits, goal))


def f3(logits: jax.Array, goal: Goal) -> jax.Array:
    """softplus(max F_i − F_t) − log 2."""
    return jax.nn.softplus(_probability_gap(logits, goal)) - LOG_2


def f4(logits: jax.Array, goal: Goal) -> jax.Array:
    """(0.5 − F_t)⁺."""
    winner, _ = goal.contest(logits)
    return jax.nn.relu(0.5 - jax.nn.softmax(goal.handicapped(logits))[winner])


def f5(logits: jax.Array, goal: Goal) -> jax.Array:
    """(−log(2·F_t))⁺. The paper prints −log(2·F_t − 2), which is defined nowhere; this is our reading."""
    return jax.nn.relu(_cross_entropy(logits, goal) - LOG_2)


def f6(logits: jax.Array, goal: Goal) -> jax.Array:
    """(max Z_i − Z_t)⁺: the paper's choice, and the default."""
    return jax.nn.relu(goal.shortfall(logits))


def f7(logits: jax.Array, goal: Goal) -> jax.Array:
    """softplus(max Z_i − Z_t) − log 2."""
    return jax.nn.softplus(goal.shortfall(logits)) - LOG_2


def _cross_entropy(logits: jax.Array, goal: Goal) -> jax.Array:
    winner, _ = goal.contest(logits)
    return -jax.nn.log_softmax(goal.handicapped(logits))[winner]


def _probability_gap(logits: jax.Array, goal: Goal) -> jax.Array:
    winner, loser = goal.contest(logits)
    probabilities = jax.nn.softmax(goal.handicapped(logits))
    return probabilities[loser] - probabilities[winner]
