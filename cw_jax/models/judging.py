"""Folding a model's draws, rejections and rounded probabilities into one vector of logits, and judging them."""

import math
from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.goals import Goal
from cw_jax.models.defences import Draws

NUDGE = 0.05  # Of the clean margin: how near the boundary a yes-or-no rejection is taken to be.
SEARCH_ERRORS = 1.0  # Standard errors of caution while searching,
CONFIRM_ERRORS = 5.0  # and when confirming a result, so that the verdict's own fresh draws agree.


class Probabilities(NamedTuple):
    """What a model really returns where its logits are recovered. It rounds more coarsely than they do."""

    values: jax.Array
    lower: jax.Array  # A class is sure to beat another if its `lower` logit beats the other's `upper` one.
    upper: jax.Array


class Outputs(NamedTuple):
    """For one input, with a leading axis of draws. `acceptance` is None for a model that rejects nothing."""

    logits: jax.Array
    acceptance: jax.Array | None
    probabilities: Probabilities | None = None

    @property
    def returned(self) -> jax.Array:
        """The outputs that decide the model's prediction."""
        return self.logits if self.probabilities is None else self.probabilities.values


def effective_logits(outputs: Outputs, goal: Goal, draws: Draws, scale: jax.Array) -> jax.Array:
    """The mean logits, with the goal's own moved so that their margin is the one that can be relied on."""
    if not draws.random and outputs.acceptance is None and outputs.probabilities is None:
        return outputs.logits[0]
    mean, margins = outputs.logits.mean(0), jax.vmap(goal.margin)(outputs.logits)
    if outputs.probabilities is not None:
        margins = jax.vmap(goal.assured_margin)(outputs.logits, *outputs.probabilities[1:])
    if outputs.acceptance is not None and outputs.acceptance.dtype == bool:
        # A yes or no has no slope, so the margin keeps its own, and only its value is held near the boundary.
        limit = goal.confidence + NUDGE * scale * jnp.where(outputs.acceptance, 1, -1)
        margins += jax.lax.stop_gradient(jnp.minimum(limit - margins, 0))
    elif outputs.acceptance is not None:
        margins = jnp.minimum(margins, goal.confidence + outputs.acceptance)
    margin = margins.mean()
    if draws.random:
        margin += jax.lax.stop_gradient(_reliable(margins, draws) - margin)
    return goal.shifted(mean, margin - goal.margin(mean))


def fooled(outputs: Outputs, goal: Goal, draws: Draws) -> jax.Array:
    """The verdict, taken on the model's own outputs."""
    margin = jax.vmap(goal.margin)
    wins = (margin(outputs.returned) > 0) & (margin(outputs.logits) >= goal.confidence)
    if outputs.acceptance is not None:
        wins &= outputs.acceptance > 0
    return wins.sum() >= math.ceil(draws.success_rate * len(wins))


def share_correct(outputs: Outputs, goal: Goal) -> jax.Array:
    """The share of draws in which the model accepts the input and agrees with its label."""
    correct = jax.vmap(goal.is_correct)(outputs.logits)
    return jnp.mean(correct if outputs.acceptance is None else correct & (outputs.acceptance > 0))


def _reliable(margins: jax.Array, draws: Draws) -> jax.Array:
    """A cautious estimate of the margin that the required share of draws reach."""
    count, rate = len(margins), draws.success_rate
    errors = CONFIRM_ERRORS if count > draws.per_pass or draws.repeats == 1 else SEARCH_ERRORS
    z = NormalDist().inv_cdf(rate)
    normal = margins.mean() - (z + errors * math.sqrt((1 + z * z / 2) / count)) * margins.std(ddof=1)
    # The order statistic covers noise that is far from normal.
    rank = count * (1 - rate) - 0.6 * errors * math.sqrt(count * rate * (1 - rate))
    return jnp.minimum(normal, jnp.sort(margins)[max(0, math.floor(rank))])
