"""What the baselines share: the outputs that they differentiate."""

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.attack import Attack
from cw_jax.engine import Method
from cw_jax.goal import Goal

LOG_FLOOR = 1e-7  # Keras, which the paper used, clips probabilities this far from 0 and 1.


class Baseline(Attack, Method):
    probabilities: bool = struct.field(pytree_node=False)

    def outputs(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits) if self.probabilities else logits

    def loss(self, logits: jax.Array, goal: Goal) -> jax.Array:
        """The cross-entropy of the target, or minus that of the class to leave."""
        logits = goal.handicapped(logits)
        if self.probabilities:
            log_probability = jnp.log(jnp.clip(jax.nn.softmax(logits)[goal.label], LOG_FLOOR, 1 - LOG_FLOOR))
        else:
            log_probability = jax.nn.log_sigmoid(log_odds(logits, goal))
        return -log_probability if goal.targeted else log_probability


def log_odds(logits: jax.Array, goal: Goal) -> jax.Array:
    """Of the goal's class. Its gradient points the same way as the cross-entropy's, and never underflows."""
    return logits[goal.label] - jax.nn.logsumexp(logits, where=jnp.arange(len(logits)) != goal.label)
