"""A module that takes a `context`, as one that takes a single tensor: each row is an input, and then its context."""

import math
from typing import Any

import jax
import numpy as np
import torch


class WithContext(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.module, self.training = module, getattr(module, "training", False)
        leaves, self.structure = jax.tree.flatten(arguments)
        self.shapes, self.kinds = [leaf.shape[1:] for leaf in leaves], [np.dtype(leaf.dtype).kind for leaf in leaves]
        self.input_size = math.prod(self.shapes[0])

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        parts = rows.split([math.prod(shape) for shape in self.shapes], 1)
        dtypes = ({"b": torch.bool, "i": torch.int64, "u": torch.int64}.get(kind, rows.dtype) for kind in self.kinds)
        leaves = (
            part.reshape(-1, *shape).to(dtype) for part, shape, dtype in zip(parts, self.shapes, dtypes, strict=True)
        )
        return self.module(*jax.tree.unflatten(self.structure, leaves))


def packed(arguments: tuple[Any, ...]) -> Any:
    """Batches in NumPy or JAX, side by side in the type of the first."""
    leaves = jax.tree.leaves(arguments)
    rows = [leaf.reshape(len(leaf), -1).astype(leaves[0].dtype) for leaf in leaves]
    return leaves[0].__array_namespace__().concat(rows, axis=1)
