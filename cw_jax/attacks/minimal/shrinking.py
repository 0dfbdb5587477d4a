"""What each norm gives the proximal step: a unit of step size, and a path from no change up to a proposal.

Each path is the norm's proximal operator inside the box, as the weight c of the margin runs from 0 upward.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax.core.problem import Problem

Path = Callable[[jax.Array], jax.Array]


def step_unit(problem: Problem, delta: jax.Array, direction: jax.Array) -> jax.Array:
    """The multiple of `direction` that is about as large as the change so far."""
    movable = jnp.where(problem.room(direction) > jnp.sign(direction) * delta, direction, 0)
    match problem.setting.norm:
        case "l2":
            return norms.ratio(norms.distance("l2", delta), norms.distance("l2", movable))
        case "linf":
            return norms.ratio(norms.distance("linf", delta), jnp.sqrt(jnp.mean(direction**2)))
        case _:
            return norms.ratio(norms.distance("linf", delta), norms.distance("linf", movable))


def path(problem: Problem, proposal: jax.Array, depth: jax.Array, noise: jax.Array) -> Path:
    """Maps 0 to a change of size about exp(−depth) or none, and 1 to the whole proposal, clipped to the box."""
    low, high = problem.clean.low - problem.x, problem.clean.high - problem.x
    clipped = jnp.clip(proposal, low, high)
    match problem.setting.norm:
        case "l2":
            return lambda t: jnp.clip(proposal * jnp.exp((t - 1) * depth), low, high)
        case "linf":
            radius = jnp.max(jnp.abs(clipped))
            return lambda t: jnp.clip(clipped, -radius * jnp.exp((t - 1) * depth), radius * jnp.exp((t - 1) * depth))
        case "l1":
            top = jnp.max(jnp.abs(proposal), where=clipped != 0, initial=0)
            return lambda t: jnp.clip(proposal - jnp.clip(proposal, (t - 1) * top, (1 - t) * top), low, high)
        case _:
            # How much nearer the proposal a pixel gets by being kept. The noise breaks ties.
            worth = norms.per_pixel(clipped * (2 * proposal - clipped) * (1 + 0.01 * noise), problem.channel_axis)
            top = jnp.max(worth)
            return lambda t: jnp.where(worth > (1 - t) ** 2 * top, clipped, 0)
