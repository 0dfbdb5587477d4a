"""Which mix of the logits a step should raise.

At a targeted minimum several classes tie with the target, and steps against only the leading one zigzag between them.
So each condition of the goal has a Lagrange multiplier, and one gradient of their weighted sum serves them all.
"""

import jax
import jax.numpy as jnp

from cw_jax._jaxpr.tracing import Traced
from cw_jax.attacks.minimal.settings import Settings
from cw_jax.core.arithmetic import finite_part
from cw_jax.goals import Goal


def balanced(
    goal: Goal, logits: jax.Array, log_multipliers: jax.Array, temperature: jax.Array, settings: Settings
) -> tuple[jax.Array, jax.Array]:
    """Weights on the logits, and the next multipliers. A condition loses weight while it is not the worst."""
    shortfalls, pull_back = jax.vjp(goal.shortfalls, logits)
    slack = jnp.nan_to_num((shortfalls.max() - shortfalls) / temperature)
    log_multipliers = (1 - settings.multiplier_decay) * log_multipliers
    log_multipliers -= settings.multiplier_rate * jnp.minimum(slack, settings.most_slack)
    return -pull_back(jax.nn.softmax(log_multipliers - slack))[0], log_multipliers


def among_many(
    goal: Goal, logits: jax.Array, log_multipliers: jax.Array, temperature: jax.Array, settings: Settings
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The same for the pixels of a map, and their mean shortfall. All that are unmet count, and not only the worst."""
    shortfalls, pull_back = jax.vjp(goal.shortfalls, logits)
    nearness = (shortfalls - jnp.minimum(shortfalls.max(), 0)) / temperature + 1
    log_multipliers = jnp.clip(log_multipliers + settings.multiplier_rate * jnp.tanh(nearness), 0, settings.most_slack)
    shares = jnp.exp(log_multipliers) * jax.nn.sigmoid(nearness)
    shares /= shares.sum()
    return -pull_back(shares)[0], log_multipliers, jnp.sum(shares * finite_part(shortfalls))


def from_objective(objective: Traced, goal: Goal, logits: jax.Array, otherwise: jax.Array) -> jax.Array:
    """The objective's weights on the logits, as large as the margin's. Most objectives are flat once it is met."""
    weights = -finite_part(jax.grad(objective)(logits, goal))
    total = jnp.abs(weights).sum()
    return jnp.where(total > 0, weights / total * jnp.abs(otherwise).sum(), otherwise)
