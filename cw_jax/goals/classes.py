"""The usual goal, a class to leave or to reach, and through it the interface of all goals. Only goals read labels.

The engine needs the methods up to `shifted`. `minimal` also asks for `rivals`, the separate ways of meeting a goal, and
`shortfalls`, its separate conditions. The rest serves objectives and baselines.
"""

import functools
import math
from typing import Any, ClassVar, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class Goal(struct.PyTreeNode):
    """Reach the class `label` if `targeted`, else leave it, by a logit margin of `confidence` (the paper's κ).

    Objectives and your own attacks receive one.

    Example:
        >>> goal = cw.Goal(label=jnp.int32(0), confidence=1.0, targeted=False)
        >>> logits = jnp.array([5.0, 3.0, 0.0])
        >>> float(goal.margin(logits)), float(goal.shortfall(logits))
        (-2.0, 3.0)
    """

    has_classes: ClassVar[bool] = True  # A label is one class.
    has_many_conditions: ClassVar[bool] = False  # Far more than the classes that a target ties with.
    reads_logits: ClassVar[bool] = True  # Probabilities give way to their logits, and a lone logit z stands for [0, z].

    label: chex.Array
    confidence: chex.Array
    targeted: bool = struct.field(pytree_node=False)

    def margin(self, logits: jax.Array) -> jax.Array:
        """The attacker's lead.

        Args:
            logits: The model's output for one input.

        Returns:
            A scalar, which is positive once the model is fooled.
        """
        winner, loser = self.contest(logits)
        return logits[winner] - logits[loser]

    def shortfall(self, logits: jax.Array) -> jax.Array:
        """The margin still missing: the paper's max(Z_i, i ≠ t) − Z_t + κ.

        Args:
            logits: The model's output for one input.

        Returns:
            A scalar, which is negative once the goal is met.
        """
        return self.confidence - self.margin(logits)

    def expecting(self, x_shape: tuple[int, ...], labels_shape: tuple[int, ...] | None) -> Self:
        """Before the model is traced."""
        return self

    def rows(self, output: jax.Array, count: int) -> jax.Array:
        """The model's output for `count` inputs, with that axis first and any class axis last."""
        # A model that ends in squeeze() loses its batch axis when given one input.
        if not ((output.ndim in (1, 2) and len(output) == count) or (count == 1 and output.ndim < 2)):
            raise ValueError(
                f"For {count} input(s) the model must return logits of shape ({count}, classes); got {output.shape}. "
                "Any other output needs a goal of its own."
            )
        return output.reshape(count, -1)

    def fitted(self, output: jax.ShapeDtypeStruct, label: Any) -> Self:
        """Once one input's row of `rows` is known, and its label, if it has one."""
        return self

    def read_labels(self, labels: chex.Array, count: int, output_shape: tuple[int, ...]) -> chex.Array:
        """The user's labels as one integer for each of `count` inputs, with -1 for a row that names no class."""
        xp, (classes,), name = labels.__array_namespace__(), output_shape, "targets" if self.targeted else "labels"
        if labels.dtype.kind in "OSU":
            raise TypeError(f"{name} must be class indices or one-hot rows; got {labels.dtype} values.")
        if labels.shape == (count, classes):
            one_hot = ((labels == 1).sum(1) == 1) & ((labels == 0).sum(1) == classes - 1)
            return xp.where(one_hot, labels.argmax(1), -1).astype(np.int32)
        if labels.shape not in ((), (count,), (count, 1)):
            raise ValueError(
                f"{name} has shape {labels.shape}; for {count} inputs and {classes} classes it must be "
                f"({count},), one-hot ({count}, {classes}), or a single class."
            )
        return as_indices(xp.broadcast_to(labels.reshape(-1), (count,)))

    def is_valid(self, labels: chex.Array, output_shape: tuple[int, ...]) -> chex.Array:
        """For one label or a batch of them, in NumPy or JAX."""
        return (labels >= 0) & (labels < output_shape[0])

    def label_error(self, row: int, output_shape: tuple[int, ...]) -> str:
        return (
            f"The {'target' if self.targeted else 'label'} of row {row} is not one of the model's "
            f"{output_shape[0]} classes. Give whole numbers from 0 to {output_shape[0] - 1}, or one-hot rows."
        )

    def for_input(self, label: chex.Array | None, confidence: jax.Array, logits: jax.Array) -> "Goal":
        """This kind of goal for one input. With no label, the model's own prediction is the one to leave."""
        return self.replace(label=self.prediction(logits) if label is None else label, confidence=confidence)

    def as_given(self, labels: chex.Array) -> chex.Array:
        """The inverse of `read_labels`."""
        return labels

    def prediction(self, logits: jax.Array) -> jax.Array:
        return jnp.argmax(logits).astype(jnp.int32)

    def is_correct(self, logits: jax.Array) -> jax.Array:
        """Whether the model agrees with the label."""
        return (self.prediction(logits) == self.label) & ~jnp.isnan(logits).any()

    @functools.partial(jax.jit, inline=True)  # So that it is traced once.
    def magnitude(self, logits: jax.Array) -> jax.Array:
        """The size of the outputs that make up the margin, which sets how coarsely it is rounded."""
        weights = jnp.nan_to_num(jax.grad(self.margin)(logits))
        return jnp.sum(jnp.abs(weights * logits), where=(weights != 0) & jnp.isfinite(logits))

    def averaged(self, logits: jax.Array) -> jax.Array | int:
        """Over how many conditions the margin's gradient is a mean."""
        return 1

    def assured_margin(self, logits: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
        """Where each logit is only known to lie between these."""
        weights = jax.grad(self.margin)(jax.lax.stop_gradient(logits))
        return jnp.sum(weights * jnp.where(weights > 0, lower, upper), where=weights != 0)

    def shifted(self, logits: jax.Array, amount: jax.Array) -> jax.Array:
        """Logits whose margin is larger by `amount`."""
        return logits.at[self.label].add(amount if self.targeted else -amount)

    def rival_count(self, output_shape: tuple[int, ...]) -> int:
        return 1 if self.targeted else math.prod(output_shape) - 1

    def rivals(self, logits: jax.Array, count: int) -> jax.Array:
        """The likeliest classes other than the label."""
        return jax.lax.top_k(logits.at[self.label].set(-jnp.inf), count)[1]

    def toward(self, logits: jax.Array, rival: jax.Array) -> jax.Array:
        """Logits on which the goal can only be met through this one of `rivals`."""
        classes = jnp.arange(len(logits))
        return logits if self.targeted else jnp.where((classes == rival) | (classes == self.label), logits, -jnp.inf)

    def shortfalls(self, logits: jax.Array) -> jax.Array:
        """Of the goal's conditions, which must all hold: a target has to beat every class. The most is `shortfall`."""
        if not self.targeted:
            return self.shortfall(logits)[None]
        return (self.confidence + logits - logits[self.label]).at[self.label].set(-jnp.inf)

    def contest(self, logits: jax.Array, rival: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """The class that has to win and the class it has to beat: `label`, and by default its strongest rival."""
        chex.assert_rank([logits, self.label], [1, 0])
        if rival is None:
            rival = jnp.argmax(jnp.where(jnp.arange(len(logits)) == self.label, -jnp.inf, logits))
            # Where every other logit is -inf, argmax can land on the label itself.
            rival = jnp.where(rival == self.label, (self.label + 1) % len(logits), rival).astype(self.label.dtype)
        return (self.label, rival) if self.targeted else (rival, self.label)

    def handicapped(self, logits: jax.Array) -> jax.Array:
        """The logits with κ counted against the attacker, so that a plain win on them meets the goal."""
        return logits.at[self.label].add(-self.confidence if self.targeted else self.confidence)

    def probability(self, logits: jax.Array) -> jax.Array:
        """Of meeting the goal, under the softmax."""
        own = jax.nn.softmax(self.handicapped(logits))[self.label]
        return own if self.targeted else 1 - own

    def log_odds(self, logits: jax.Array) -> jax.Array:
        """Of meeting the goal. Its gradient is parallel to the cross-entropy's, and never underflows."""
        logits = self.handicapped(logits)
        own = logits[self.label] - jax.nn.logsumexp(logits, where=jnp.arange(len(logits)) != self.label)
        return own if self.targeted else -own


def as_indices(labels: chex.Array) -> chex.Array:
    """With -1 for whatever cannot be a class."""
    whole = ((labels := labels.astype(np.float32)) == labels.round()) & (labels >= 0) & (labels < 2**24)
    return labels.__array_namespace__().where(whole, labels, -1).astype(np.int32)
