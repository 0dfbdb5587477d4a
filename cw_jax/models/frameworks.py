"""Taking a PyTorch module or a Keras model as it is. Neither framework is imported here."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

from cw_jax.models.pytorch import from_torch


@dataclasses.dataclass(frozen=True)
class KerasModel:
    module: Any

    def __call__(self, x: jax.Array, *context: Any) -> jax.Array:
        return self.module([x, *jax.tree.leaves(context)] if context else x, training=False)


def as_function(model: Any) -> Callable[..., jax.Array]:
    """Any other model comes back unchanged."""
    if _is_a(model, "torch.nn", "Module"):
        return from_torch(model)
    if _is_a(model, "keras", "Layer"):
        if (backend := sys.modules["keras"].backend.backend()) != "jax":
            raise ValueError(
                f"This Keras model runs on {backend}. Set the environment variable KERAS_BACKEND=jax before you import "
                "Keras 3, and build or load the model again. Its saved weights suit any backend."
            )
        return KerasModel(model)
    return model


def takes_channels_first(model: object) -> bool:
    """PyTorch's layers do, and Keras's do not, whichever runs them."""
    return _is_a(model, "torch.nn", "Module") and not _is_a(model, "keras", "Layer")


def _is_a(model: object, module: str, kind: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), kind, ()))
