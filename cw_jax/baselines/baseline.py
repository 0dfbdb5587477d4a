"""What the baselines share: the outputs that they differentiate."""

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.method import Method, Task
from cw_jax.execution.attack import Attack
from cw_jax.goals import Goal

LOG_FLOOR = 1e-30  # Keeps the logarithm of a saturated softmax finite; its gradient is then zero.


class Baseline(Attack, Method):
    takes_start = False

    probabilities: bool = struct.field(pytree_node=False)

    def method(self, task: Task) -> Method:
        task.model.require_gradients(type(self).__module__.replace("cw_jax.", "cw."))
        return self

    def outputs(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits) if self.probabilities else logits

    def loss(self, logits: jax.Array, goal: Goal) -> jax.Array:
        """The cross-entropy of the target, or of all classes but the one to leave."""
        if self.probabilities:
            return -jnp.log(jnp.maximum(goal.probability(logits), LOG_FLOOR))
        return -jax.nn.log_sigmoid(goal.log_odds(logits))
