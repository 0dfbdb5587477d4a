"""The margin that a success needs beyond the goal, so that it holds when the model runs in another batch or program."""

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax._jaxpr.rounding import FLOAT32
from cw_jax.core.setting import Setting
from cw_jax.goals import Goal

# A rounding has a deviation of 0.4 of its worst case, so this is four deviations of the difference between two runs.
SAFETY = 2.4
LEAST_SHARE = 2.0**-16  # Of the clean gap. It costs nothing, and covers larger activations at the example.
HIDDEN_ROUNDINGS = 64  # Assumed of the long float32 sums in layers that cannot be followed.
BLACK_BOX_ROUNDINGS = 8
USUAL_LOGIT = 2.0  # Narrow types there are taken to hold normalised values, whatever the units of the input.
FROZEN_SHARE = 0.005  # Of the clean gap: the most that frozen features may add in such layers.


def at_input(
    setting: Setting,
    x: jax.Array,
    width: jax.Array,
    goal: Goal,
    logits: jax.Array,
    gradient: jax.Array,
    variance: jax.Array,
) -> jax.Array:
    """From the clean pass. `variance` is what `rounding.measuring` found, and `gradient` is the margin's."""
    precision, length = setting.model.precision, norms.l2.distance
    roundoff, gap = (
        precision.device_roundoff().astype(x.dtype),
        jnp.nan_to_num(jnp.abs(goal.shortfall(logits)), posinf=0),
    )
    allowance = SAFETY * precision.roundoff * jnp.sqrt(variance) + jnp.maximum(LEAST_SHARE, 2 * roundoff) * gap
    if setting.threat.narrowed:
        # The user's own run may read the digits of x that float32 drops.
        allowance += SAFETY * FLOAT32 * length(gradient * x)
    if precision.opaque:
        # Only the two ends of such layers can be seen. An offset at either end may never reach their sums.
        wide = min(precision.roundoff, FLOAT32)
        every, free = (SAFETY * wide * length(gradient * part) for part in (x, jnp.where(width > 0, x, 0)))
        allowance += jnp.minimum(every, jnp.maximum(free, FROZEN_SHARE * gap))
        centred = length(gradient * jnp.minimum(jnp.abs(x), width))
        allowance += SAFETY * roundoff * jnp.minimum(centred, jnp.maximum(gap, USUAL_LOGIT))
        spread = jnp.max(logits) - jnp.sort(logits.ravel())[(logits.size - 1) // 2]
        allowance += HIDDEN_ROUNDINGS * wide * (jnp.fmin(goal.magnitude(logits), spread) + centred)
    return jnp.nan_to_num(allowance, posinf=0)


def of_black_box(setting: Setting, origin: jax.Array, goal: Goal, logits: jax.Array) -> jax.Array:
    """With no gradient to size the terms of its sums, this takes the margin that they add up to from an input of 0."""
    there = setting.model(origin, setting.draw_key(0), ()).logits.mean(0)
    return BLACK_BOX_ROUNDINGS * FLOAT32 * jnp.nan_to_num(jnp.abs(goal.margin(logits) - goal.margin(there)), posinf=0)


def of_outputs(setting: Setting, goal: Goal, logits: jax.Array) -> jax.Array:
    """For the last rounding, of the logits themselves."""
    precision, spacing = setting.model.precision, float(jnp.finfo(setting.model.single.output.logits.dtype).eps)
    return max(spacing, 2 * precision.roundoff * precision.opaque) * goal.magnitude(logits)
