"""One input's own scales, from which the paper's attacks take their default c, step and frame."""

import jax
import jax.numpy as jnp

from cw_jax.attacks.carlini_wagner.parts import Parts
from cw_jax.core.arithmetic import ratio
from cw_jax.core.problem import Problem

# In multiples of the linearised L∞ distance.
NO_ROOM, NARROWED, TOO_WIDE = 1e-3, 1e3, 1e5


def frame(problem: Problem, parts: Parts) -> tuple[jax.Array, jax.Array]:
    """The bounds that a constraint sees: never empty, so that it may divide by their width."""
    (low, high), x = problem.setting.threat.box, problem.x
    if not parts.affine_constraint:
        # Over too wide a box, a change of variables such as tanh cannot resolve the distance.
        size = jnp.maximum(jnp.abs(x), problem.clean.radius)
        low = jnp.where(jnp.isfinite(low) & (x - low > TOO_WIDE * size), x - NARROWED * size, low)
        high = jnp.where(jnp.isfinite(high) & (high - x > TOO_WIDE * size), x + NARROWED * size, high)
    return low, jnp.where(high > low, high, low + 1 + jnp.abs(low))


def variable_per_input(problem: Problem, parts: Parts) -> jax.Array:
    """How far the variable moves for a unit step of the input, at the centre of the box."""
    low, high = frame(problem, parts)
    centre = jnp.where(jnp.isfinite(high - low), (low + high) / 2, jnp.clip(0, low + 1, high - 1))
    return jnp.abs(jax.jvp(lambda x: parts.constraint.to_variable(x, low, high), (centre,), (jnp.ones_like(low),))[1])


def usable_gradient(problem: Problem) -> jax.Array:
    gradient = problem.clean.gradient
    return jnp.where(problem.room(gradient) > 0, gradient, 0)


def linearised(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The margin missing at the input, and its gradient. A zero gradient gives way to one that fits the box."""
    logits, width = problem.clean.logits, problem.high - problem.low
    shortfall, gradient = problem.goal(logits).shortfall(logits), usable_gradient(problem)
    # A steep feature with next to no room says nothing of how far the others must go.
    gradient = jnp.where(problem.room(gradient) > NO_ROOM * problem.clean.radius, gradient, 0)
    shortfall = jnp.where((shortfall > 0) & jnp.isfinite(shortfall), shortfall, 1)
    inward = jnp.where(problem.room(jnp.ones_like(width)) > width / 2, 1, -1)
    stand_in = inward * 8 * shortfall * ratio(width, jnp.sum(width**2), 1)
    return shortfall, jnp.where(jnp.sum(gradient**2) > 0, gradient, stand_in)
