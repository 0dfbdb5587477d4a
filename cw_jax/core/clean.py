"""The clean pass: what one run of the model tells of an input, before any attack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax._jaxpr.rounding import FLOAT16
from cw_jax.core import allowance
from cw_jax.core.arithmetic import finite_part, ratio
from cw_jax.core.setting import Setting
from cw_jax.core.table import NO_GROUP
from cw_jax.core.threat import Inputs, Threat
from cw_jax.goals import Goal
from cw_jax.models.judging import effective_logits

REACH = 100  # An unbounded feature may move this many times the input's size, or the linearised distance.
SPAN = 1e6  # No step needs to be more than this many times the linearised L∞ distance.


class Clean(NamedTuple):
    x: jax.Array
    low: jax.Array  # Finite, and equal to x where masked.
    high: jax.Array
    goal: Goal
    logits: jax.Array
    scale: jax.Array  # Of the margin, before any defence is counted.
    gradient: jax.Array  # Of the margin, with non-finite entries set to 0.
    finite_gradient: jax.Array
    allowance: jax.Array  # For rounding inside the model.
    radius: jax.Array  # About the least L∞ change that fools the linearised model, or the whole box if none does.
    loss_scale: jax.Array  # A factor that keeps gradients within the narrow range of float16.
    context: tuple[Any, ...]
    start: jax.Array | None
    given: jax.Array | None  # With a table, x in the user's units. All else is in those of the search.

    @classmethod
    def of(cls, setting: Setting, row: Inputs) -> "Clean":
        threat, model = setting.threat, setting.model
        # A row outside its bounds is never attacked, but it shares a batch with others.
        x = jnp.where(threat.outside(row.x), jnp.clip(0, threat.low, threat.high), row.x)
        x, given = threat.weighted(x), None if threat.table is None else x

        def look(x: jax.Array, variance: jax.Array) -> tuple[jax.Array, tuple[Goal, jax.Array]]:
            # Whether a random model is already fooled is a verdict, and takes a verdict's draws.
            outputs = model.measuring_rounding(as_given(threat, given, x), setting.draw_key(0), row.context, variance)
            mean = jax.lax.stop_gradient(outputs.logits.mean(0))
            goal = threat.goal.for_input(row.label, row.confidence, mean)
            scale = jnp.abs(goal.margin(mean)) + goal.confidence
            return effective_logits(outputs, goal, model.draws, scale), (goal, scale)

        logits, pull_back, found = jax.vjp(look, x, jnp.zeros((), x.dtype), has_aux=True)
        goal, scale = found
        weights = jax.grad(goal.margin)(logits)
        loss_scale = jnp.ones((), x.dtype)
        if model.precision.roundoff == FLOAT16:
            loss_scale = _loss_scale(lambda factor: pull_back(factor * weights)[0], loss_scale)
        gradient, variance = pull_back(loss_scale * weights)
        gradient, variance = gradient / loss_scale, variance / loss_scale**2
        finite, gradient, shortfall = jnp.isfinite(gradient).all(), finite_part(gradient), goal.shortfall(logits)
        low, high = _box(threat, x, True if row.mask is None else row.mask, gradient, shortfall)
        # A mean over many conditions is rounded less than any one of them.
        count = goal.averaged(logits)
        rounding = allowance.at_input(setting, x, high - low, goal, logits, gradient * count**0.5, variance * count)
        if model.feedback == "scores":
            rounding += allowance.of_black_box(setting, _nearest_origin(threat, given, low, high), goal, logits)
        radius = _linearised_radius(
            jnp.where(gradient > 0, high - x, x - low), gradient, shortfall, jnp.max(high - low)
        )
        start = None if row.start is None else threat.weighted(row.start)
        measured = logits, scale, gradient, finite, rounding, radius, loss_scale
        return cls(x, low, high, goal, *measured, row.context, start, given)

    @property
    def span(self) -> jax.Array:
        """The widest side of the box, unless one feature's range dwarfs the distance."""
        return jnp.minimum(jnp.max(self.high - self.low), SPAN * self.radius)

    def in_range(self) -> jax.Array:
        """Whether the squares of distances and gradients fit in the dtype."""
        limit, free = scale_limit(self.x.dtype), self.high > self.low
        size = jnp.max(jnp.abs(self.x), where=free, initial=self.radius)
        steepest = jnp.max(jnp.abs(self.gradient), where=free, initial=0)
        # A saturated model has a tiny gradient too, but logits of an ordinary size.
        slope = jnp.maximum(steepest, self.goal.magnitude(self.logits) / size)
        fits = (size >= 1 / limit) & (size <= limit) & (steepest <= limit) & ((slope == 0) | (slope >= 1 / limit))
        return fits | ~free.any()


def as_given(threat: Threat, given: jax.Array | None, point: jax.Array) -> jax.Array:
    """A point of the search, as the model takes it."""
    if threat.table is None or given is None:
        return point
    return threat.table.given(point, given, jnp.asarray(threat.low), jnp.asarray(threat.high))


def _nearest_origin(threat: Threat, given: jax.Array | None, low: jax.Array, high: jax.Array) -> jax.Array:
    point = as_given(threat, given, jnp.clip(0, low, high))
    return point if threat.table is None or given is None else jnp.where(threat.table.group == NO_GROUP, point, given)


def scale_limit(dtype: jnp.dtype) -> float:
    return 1e150 if dtype == jnp.float64 else 1e15


def _loss_scale(gradient_at: Callable[[jax.Array], jax.Array], one: jax.Array) -> jax.Array:
    """The power of 64 that brings the gradient nearest to 1, searched from 1. It stays 1 if none does."""

    def adjust(state: tuple[jax.Array, jax.Array, int]) -> tuple[jax.Array, jax.Array, int]:
        factor, _, tries = state
        largest = norms.linf.distance(gradient := gradient_at(factor))
        change = jnp.select(
            [~jnp.isfinite(gradient).all() | (largest > 2**8), largest < 2**-8], [one / 64, one * 64], 1
        )
        return factor * change, change == 1, tries + 1

    factor, fits, _ = jax.lax.while_loop(lambda state: ~state[1] & (state[2] < 8), adjust, (one, jnp.bool_(False), 0))
    return jnp.where(fits, factor, 1)


def _box(
    threat: Threat, x: jax.Array, free: jax.Array | bool, gradient: jax.Array, shortfall: jax.Array
) -> tuple[jax.Array, jax.Array]:
    low, high = threat.box
    low, high = jnp.where(free, jnp.minimum(low, x), x), jnp.where(free, jnp.maximum(high, x), x)
    open_low, open_high = x - low > scale_limit(x.dtype), high - x > scale_limit(x.dtype)
    steepest = jnp.max(jnp.abs(gradient), where=jnp.where(gradient > 0, open_high, open_low), initial=0)
    size = jnp.maximum(norms.linf.distance(x), finite_part(ratio(shortfall, steepest, 1)))
    reach = REACH * jnp.where(size > 0, size, 1)
    return jnp.where(open_low, jnp.maximum(low, x - reach), low), jnp.where(
        open_high, jnp.minimum(high, x + reach), high
    )


def _linearised_radius(room: jax.Array, gradient: jax.Array, shortfall: jax.Array, widest: jax.Array) -> jax.Array:
    """To within a factor of 2, by bisecting the exponent."""

    def halve(step: jax.Array, radius: jax.Array) -> jax.Array:
        smaller = radius * jnp.exp2(-(64 >> step).astype(radius.dtype))
        enough = jnp.sum(jnp.abs(gradient) * jnp.minimum(room, smaller)) >= shortfall
        return jnp.where(enough & (shortfall > 0), smaller, radius)

    return jax.lax.fori_loop(0, 7, halve, widest)
