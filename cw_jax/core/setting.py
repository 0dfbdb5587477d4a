"""What all the inputs of a call share."""

import jax
from flax import struct

from cw_jax.core.threat import Threat
from cw_jax.models.classifier import Classifier


class Setting(struct.PyTreeNode):
    model: Classifier
    threat: Threat
    key: jax.Array

    def draw_key(self, tick: jax.Array | int) -> jax.Array:
        """For a random model's draws: a stream apart from the attack's own noise."""
        if not self.model.draws.random:
            return self.key
        return jax.random.fold_in(jax.random.fold_in(self.key, 2**31 - 1), tick)
