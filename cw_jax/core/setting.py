"""What all the inputs of a call share."""

import jax
from flax import struct

from cw_jax.core.threat import Threat
from cw_jax.models.classifier import Classifier

SMALL_INPUT = 2**14


class Setting(struct.PyTreeNode):
    model: Classifier
    threat: Threat
    key: jax.Array
    platform: str = struct.field(pytree_node=False)  # That the programs are shaped for. They are right on any.

    @property
    def halvings_at_once(self) -> int:
        """On an accelerator, a line search tries 31 small points in the time of one."""
        return 5 if self.platform != "cpu" and self.threat.low.size <= SMALL_INPUT else 1

    def draw_key(self, tick: jax.Array | int) -> jax.Array:
        """For a random model's draws: a stream apart from the attack's own noise."""
        if not self.model.draws.random:
            return self.key
        return jax.random.fold_in(jax.random.fold_in(self.key, 2**31 - 1), tick)
