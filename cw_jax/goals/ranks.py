"""Leaving or reaching the k likeliest classes."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.arguments import require_count
from cw_jax.goals.classes import Goal
from cw_jax.goals.conditions import Conditions


class TopK(Conditions):
    """Each other class is a condition: it beats the label, or loses to the target."""

    k: int = struct.field(pytree_node=False)

    def __str__(self) -> str:
        return f"top_k({self.k})"

    def fitted(self, output: jax.ShapeDtypeStruct, label: Any) -> "TopK":
        if self.k >= (classes := max(2, output.shape[0])):
            raise ValueError(f"{self} needs more than {self.k} classes, and the model has {classes}.")
        return self

    def margins(self, logits: jax.Array) -> jax.Array:
        leads = logits - logits[self.label]
        return (-leads if self.targeted else leads).at[self.label].set(-jnp.inf)

    def deciding(self, margins: jax.Array) -> jax.Array:
        if self.targeted:
            return -jax.lax.top_k((-margins).at[self.label].set(-jnp.inf), self.k)[0][-1]
        return jax.lax.top_k(margins, self.k)[0][-1]

    def rival_count(self, output_shape: tuple[int, ...]) -> int:
        return 1 if self.targeted else output_shape[0] - self.k

    def rivals(self, logits: jax.Array, count: int) -> jax.Array:
        """The classes that could take the last of the k places."""
        return Goal.rivals(self, logits, self.k - 1 + count)[self.k - 1 :]

    def toward(self, logits: jax.Array, rival: jax.Array) -> jax.Array:
        if self.targeted:
            return logits
        kept = jnp.append(Goal.rivals(self, logits.at[rival].set(jnp.inf), self.k), self.label)
        return jnp.full_like(logits, -jnp.inf).at[kept].set(logits[kept])


def top_k(k: int) -> Goal:
    """Push the label out of the `k` likeliest classes, or with `targets`, bring the target into them.

    Args:
        k: How many of the model's guesses count as its answer.

    Returns:
        A goal for any call.

    Example:
        >>> x, goal = np.float32([[0.9, 0.5, 0.3]]), cw.goals.top_k(2)
        >>> result = cw.run(cw.attacks.minimal("linf"), lambda x: 2 * x, x, [0], goal=goal, progress=False)
        >>> round(float(result.distance[0]), 2)
        0.3
    """
    return TopK(None, None, False, int(require_count("k", k)))
