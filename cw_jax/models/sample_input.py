"""A real input, for a model that must run once while JAX traces it, as a PyTorch module does."""

import contextvars

import numpy as np

# One input, without a batch axis, inside the bounds. None outside an attack, or under the user's `jit`.
SAMPLE_INPUT: contextvars.ContextVar[np.ndarray | None] = contextvars.ContextVar("sample_input", default=None)
