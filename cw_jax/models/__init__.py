"""Taking a user's model, and wrappers for PyTorch, for black boxes and for defences."""

from cw_jax.models.black_box import black_box
from cw_jax.models.defences import bpda, eot, guarded, substitute_gradients
from cw_jax.models.pytorch import from_torch

__all__ = ["black_box", "bpda", "eot", "from_torch", "guarded", "substitute_gradients"]
