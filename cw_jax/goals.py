"""What counts as fooling the model, for one input."""

import chex
import jax
import jax.numpy as jnp
from flax import struct


class Goal(struct.PyTreeNode):
    """Reach the class `label` if `targeted`, else leave it, by a logit margin of `confidence` (the paper's κ)."""

    label: jax.Array
    confidence: jax.Array
    targeted: bool = struct.field(pytree_node=False)

    def contest(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The class that has to win and the class it has to beat: `label` and its strongest rival."""
        chex.assert_rank([logits, self.label], [1, 0])
        rival = jnp.argmax(jnp.where(jnp.arange(len(logits)) == self.label, -jnp.inf, logits))
        # Where every other logit is -inf, argmax can land on the label itself.
        rival = jnp.where(rival == self.label, (self.label + 1) % len(logits), rival).astype(self.label.dtype)
        return (self.label, rival) if self.targeted else (rival, self.label)

    def margin(self, logits: jax.Array) -> jax.Array:
        """The winner's lead in logits: positive once the model is fooled."""
        winner, loser = self.contest(logits)
        return logits[winner] - logits[loser]

    def shortfall(self, logits: jax.Array) -> jax.Array:
        """The margin still missing: the paper's max(Z_i, i ≠ t) − Z_t + κ."""
        return self.confidence - self.margin(logits)

    def handicapped(self, logits: jax.Array) -> jax.Array:
        """The logits with κ counted against the attacker, so that a plain win on them meets the goal."""
        return logits.at[self.label].add(-self.confidence if self.targeted else self.confidence)
