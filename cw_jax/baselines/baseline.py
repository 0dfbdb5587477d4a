"""What the baselines share: the outputs that they differentiate."""

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.engine import Method
from cw_jax.execution.attack import Attack
from cw_jax.goals import Goal

LOG_FLOOR = 1e-30  # Keeps the logarithm of a saturated softmax finite; its gradient is then zero.


class Baseline(Attack, Method):
    probabilities: bool = struct.field(pytree_node=False)

    def outputs(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits) if self.probabilities else logits

    def loss(self, logits: jax.Array, goal: Goal) -> jax.Array:
        """The cross-entropy of the target, or of all classes but the one to leave."""
        if not self.probabilities:
            return -jax.nn.log_sigmoid(log_odds(logits, goal))
        own = jax.nn.softmax(goal.handicapped(logits))[goal.label]
        return -jnp.log(jnp.maximum(own if goal.targeted else 1 - own, LOG_FLOOR))


def log_odds(logits: jax.Array, goal: Goal) -> jax.Array:
    """Of meeting the goal. Its gradient is parallel to the cross-entropy's, and never underflows."""
    logits = goal.handicapped(logits)
    own = logits[goal.label] - jax.nn.logsumexp(logits, where=jnp.arange(len(logits)) != goal.label)
    return own if goal.targeted else -own
