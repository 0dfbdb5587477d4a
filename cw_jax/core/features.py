"""Reading `levels`, `one_hot` and `weights`, where they differ by feature."""

from collections.abc import Sequence
from typing import Any

import chex
import jax.numpy as jnp
import numpy as np

from cw_jax._jaxpr.context import is_traced
from cw_jax.core.table import NO_GROUP, Table

Groups = Sequence[Sequence[int | str]]


def describe_table(
    low: chex.Array, high: chex.Array, integer: bool, levels: Any, one_hot: Groups | None, weights: Any
) -> tuple[chex.Array, chex.Array, Table]:
    """The bounds, narrowed to 0 and 1 in the groups, and the table. The arrays have the shape of one input."""
    xp, dtype = jnp if is_traced((low, high, levels, weights)) else np, low.dtype
    group = _groups(() if one_hot is None else one_hot, low.shape)
    if not is_traced(levels) and (bad := ~((levels == 0) | (levels >= 2) & (levels == np.round(levels)))).any():
        raise ValueError(f"levels must be 0, for a continuous feature, or a whole number from 2; got {levels[bad][0]}.")
    if weights is not None and not is_traced(weights) and (bad := ~((weights > 0) & (weights < np.inf))).any():
        raise ValueError(f"weights must be finite and above 0; got {weights[bad][0]}. To freeze a feature, use mask.")
    grouped = group != NO_GROUP
    discrete = bool(integer or is_traced(levels) or grouped.any() or np.any(levels))
    low, high = xp.where(grouped, xp.ceil(low.clip(0, 1)), low), xp.where(grouped, xp.floor(high.clip(0, 1)), high)
    whole = xp.maximum(high - low, 1) if integer else xp.zeros_like(low)
    intervals = xp.where(grouped, 1, xp.where(levels > 0, levels - 1, whole)).astype(dtype)
    least, most = (
        xp.where((intervals > 0) & ~grouped, bound, end).astype(dtype) for end, bound in enumerate((low, high))
    )
    costs = xp.ones_like(low) if weights is None else weights.astype(dtype)
    return low, high, Table(costs, least, most, intervals, group, int(group.max()) + 1, weights is not None, discrete)


def with_indices(one_hot: Groups, columns: Sequence[str]) -> Groups:
    """In place of the names of columns."""

    def index(feature: int | str) -> int:
        if isinstance(feature, str) and feature not in columns:
            raise ValueError(f"one_hot names {feature!r}, and the columns are {', '.join(columns)[:200]}.")
        return columns.index(feature) if isinstance(feature, str) else feature

    return [list(map(index, features)) if np.ndim(features) else features for features in one_hot]


def _groups(one_hot: Groups, shape: tuple[int, ...]) -> np.ndarray:
    group = np.full(shape, NO_GROUP, np.int32).ravel()
    for number, features in enumerate(map(np.asarray, one_hot)):
        if features.ndim != 1 or len(features) < 2 or features.dtype.kind not in "iu":
            raise ValueError(
                "one_hot must list groups of two or more feature indices, such as [[2, 3, 4]]. cw.run also takes the "
                f"names of a DataFrame's columns. Got the group {features.tolist()!r}."
            )
        if (outside := (features < 0) | (features >= group.size)).any():
            raise ValueError(f"one_hot has the index {features[outside][0]}, and an input has {group.size} features.")
        if len(set(features.tolist())) < len(features) or (group[features] != NO_GROUP).any():
            raise ValueError(f"A feature of {features.tolist()} is in one_hot twice.")
        group[features] = number
    return group.reshape(shape)
