"""A user's own margin, on an output of any shape."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax.goals.conditions import BeyondClasses


class Margin(BeyondClasses):
    """Its logits are the flattened output and one more number, by which a defence moves the margin."""

    has_classes = False
    reads_logits = False

    function: Traced | Callable[[jax.Array, jax.Array], jax.Array]  # It is traced once the shapes are known.
    name: str = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False, default=())  # Of the output.

    @classmethod
    def of(cls, function: Callable[[jax.Array, jax.Array], jax.Array], targeted: bool) -> "Margin":
        name = getattr(function, "__name__", type(function).__name__)
        return cls(None, None, targeted, jax.tree_util.Partial(function), "a function" if name == "<lambda>" else name)

    def __str__(self) -> str:
        return f"a margin given by {self.name}"

    def rows(self, output: jax.Array, count: int) -> jax.Array:
        if output.shape[:1] != (count,) and count > 1:
            raise ValueError(f"For {count} inputs the model must return {count} rows; got shape {output.shape}.")
        return output if output.shape[:1] == (count,) else output[None]

    def fitted(self, output: jax.ShapeDtypeStruct, label: Any) -> "Margin":
        def margin(output: jax.Array, label: jax.Array) -> jax.Array:
            value = jnp.asarray(self.function(output, label))
            if value.size != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
                raise ValueError(
                    "goal must return one float for one input, which is positive once the model is fooled. For an "
                    f"output of shape {output.shape} and a label of shape {label.shape}, it gave {value.dtype} of "
                    f"shape {value.shape}."
                )
            return value.reshape(()).astype(output.dtype)

        return self.replace(function=trace(margin, output, output if label is None else label), shape=output.shape)

    def read_labels(self, labels: chex.Array, count: int, output_shape: tuple[int, ...]) -> chex.Array:
        if labels.dtype.kind in "OSU":
            raise TypeError(f"labels must be numbers; got {labels.dtype} values.")
        if labels.shape[:1] not in ((), (1,), (count,)):
            raise ValueError(f"labels must have a row for each of the {count} inputs; got shape {labels.shape}.")
        labels = labels.astype(jax.dtypes.canonicalize_dtype(labels.dtype))
        return labels.__array_namespace__().broadcast_to(labels, (count, *labels.shape[1:]))

    def is_valid(self, labels: chex.Array, output_shape: tuple[int, ...]) -> chex.Array:
        return np.True_

    def prediction(self, logits: jax.Array) -> jax.Array:
        return logits[:-1].reshape(self.shape)

    def margin(self, logits: jax.Array) -> jax.Array:
        return self.function(self.prediction(logits), self.label) + logits[-1]

    def shifted(self, logits: jax.Array, amount: jax.Array) -> jax.Array:
        return logits.at[-1].add(amount)
