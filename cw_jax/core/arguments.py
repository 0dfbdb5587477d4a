"""Checks on the settings that builders take. Values traced by the user's `jit` or `vmap` pass unchecked."""

import numbers
from collections.abc import Collection
from typing import Any

import chex
import jax
import numpy as np

from cw_jax._jaxpr.context import is_traced


def require_count(name: str, value: Any, least: int = 1) -> Any:
    if is_traced(value):
        return value
    number = value.item() if getattr(value, "shape", None) == () else value
    if not (isinstance(number, numbers.Integral) and least <= int(number) < 2**31):
        raise ValueError(f"{name} must be a whole number from {least} to {2**31 - 1}; got {value!r}.")
    return number


def require_range(name: str, value: Any, above: float, below: float = np.inf) -> Any:
    if is_traced(value):
        return value
    array = np.asarray(value)
    if not (array.size and array.dtype.kind in "iuf" and np.all((array > above) & (array < below))):
        raise ValueError(f"{name} must be above {above} and below {below}; got {value!r}.")
    return value


def require_budget(budget: Any) -> Any:
    if is_traced(budget):
        return budget
    array = np.asarray(budget)
    if not (array.shape == () and array.dtype.kind in "iuf" and 0 <= array < np.inf):
        raise ValueError(f"A budget must be one finite number, at least 0; got {budget!r}.")
    return float(array)


def require_whole_budget(budget: Any) -> None:
    """For inputs that are whole numbers."""
    if not is_traced(budget) and 0 < budget < 1:
        raise ValueError(
            f"The inputs are whole numbers, so nothing can change within a budget of {budget:g}. Budgets are in "
            "the inputs' own units: on uint8 images, 8/255 of the range is a budget of 8."
        )


def require_choice[Value](name: str, value: Value, choices: Collection[Value]) -> Value:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def require_part(name: str, part: object, example: str, *attributes: str) -> None:
    if not all(hasattr(part, attribute) for attribute in attributes):
        raise TypeError(f"{name} must be something like {example}; got {part!r}.")


def require_like(rule: str, got: chex.ArrayTree, wanted: chex.ArrayTree) -> None:
    """Check what a user's part returned, against a pytree of the right shapes."""
    got, wanted = (
        jax.tree.map(lambda leaf: np.broadcast_to(0, getattr(leaf, "shape", ())), tree) for tree in (got, wanted)
    )
    try:
        chex.assert_trees_all_equal_shapes(got, wanted)
    except AssertionError:
        got, wanted = jax.tree.map(np.shape, (got, wanted))
        raise ValueError(f"{rule}, of shape {wanted}; got {got}.") from None


def on_host(value: Any) -> Any:
    """With NumPy arrays in place of JAX's, of PyTorch's tensors on any device, and of a DataFrame."""
    return jax.tree.map(_as_numpy, value)


def _as_numpy(value: Any) -> Any:
    if hasattr(value, "detach"):
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    if not hasattr(value, "select_dtypes"):
        return np.asarray(value) if isinstance(value, jax.Array) else value
    if others := list(value.select_dtypes(exclude=["number", "bool"])):
        raise TypeError(f"Every column must hold numbers or booleans, and {others[0]!r} does not. Encode it first.")
    # Booleans alone stay whole numbers, so that they are only ever flipped.
    array = np.asarray(value)
    return array.astype(np.int8) if array.dtype == bool else value.to_numpy(float) if array.dtype == object else array
