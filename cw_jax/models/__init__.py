"""Taking a user's model, and wrappers for PyTorch and for defences."""

from cw_jax.models.defences import bpda, eot, guarded, substitute_gradients
from cw_jax.models.pytorch import from_torch

__all__ = ["bpda", "eot", "from_torch", "guarded", "substitute_gradients"]
