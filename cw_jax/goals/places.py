"""Goals on a model that makes a decision at each of many places: tags, or pixels. Their logits end in a class axis."""

import math
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cw_jax.core.arguments import require_count, require_range
from cw_jax.goals.classes import Goal, as_indices
from cw_jax.goals.conditions import Conditions

IGNORED = -2  # A label of -1 names no class.
SHARE_SLACK = 1e-6  # 99% of 100 pixels must be 99 of them, however it is rounded.


class Places(Conditions):
    has_classes = False

    def prediction(self, logits: jax.Array) -> jax.Array:
        return jnp.argmax(logits, -1).astype(jnp.int32)

    def margins(self, logits: jax.Array) -> jax.Array:
        own = self._own(logits)
        lead = jnp.sum(jnp.where(own, logits, 0), -1) - jnp.max(jnp.where(own, -jnp.inf, logits), -1)
        return jnp.where(self.label >= 0, lead if self.targeted else -lead, -jnp.inf).ravel()

    def shifted(self, logits: jax.Array, amount: jax.Array) -> jax.Array:
        return logits + jnp.where(self._own(logits), amount if self.targeted else -amount, 0)

    def _own(self, logits: jax.Array) -> jax.Array:
        return jnp.expand_dims(self.label, -1) == jnp.arange(logits.shape[-1])

    def _for_each_input(self, labels: chex.Array, count: int, places: tuple[int, ...]) -> chex.Array:
        name, sizes = "targets" if self.targeted else "labels", _without_ones(labels.shape)
        if labels.dtype.kind in "OSU":
            raise TypeError(f"{name} must be numbers; got {labels.dtype} values.")
        if sizes != _without_ones(places) and sizes != _without_ones((count, *places)):
            raise ValueError(f"{name} has shape {labels.shape}; for {self} it must be {(count, *places)}.")
        return labels.__array_namespace__().broadcast_to(labels.reshape(-1, *places), (count, *places))


class Multilabel(Places):
    def __str__(self) -> str:
        return "multilabel()"

    def rows(self, output: jax.Array, count: int) -> jax.Array:
        return super().rows(output, count)[..., None]

    def read_labels(self, labels: chex.Array, count: int, output_shape: tuple[int, ...]) -> chex.Array:
        return as_indices(self._for_each_input(labels, count, output_shape[:-1]))

    def is_valid(self, labels: chex.Array, output_shape: tuple[int, ...]) -> chex.Array:
        return ((labels == 0) | (labels == 1)).all(-1)

    def label_error(self, row: int, output_shape: tuple[int, ...]) -> str:
        return f"Row {row} of the {'targets' if self.targeted else 'labels'} must hold 0 or 1 for each tag."

    def deciding(self, margins: jax.Array) -> jax.Array:
        return margins.min() if self.targeted else margins.max()

    def rival_count(self, output_shape: tuple[int, ...]) -> int:
        return 1 if self.targeted else output_shape[0]

    def rivals(self, logits: jax.Array, count: int) -> jax.Array:
        """The tags that are nearest to flipping."""
        return jax.lax.top_k(self.margins(logits), count)[1]

    def toward(self, logits: jax.Array, rival: jax.Array) -> jax.Array:
        kept = self._own(logits) | (jnp.arange(len(logits)) == rival)[:, None]
        return logits if self.targeted else jnp.where(kept, logits, -jnp.inf)


class Segmentation(Places):
    has_many_conditions = True

    share: float = struct.field(pytree_node=False)
    ignore: int | None = struct.field(pytree_node=False)
    class_axis: int | None = struct.field(pytree_node=False)
    maps: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False, default=())  # Shapes that a label may have.

    def __str__(self) -> str:
        return f"segmentation(share={self.share:g}{'' if self.ignore is None else f', ignore={self.ignore}'})"

    def expecting(self, x_shape: tuple[int, ...], labels_shape: tuple[int, ...] | None) -> Self:
        maps = [x_shape[1:], x_shape[1:-1], x_shape[2:]]
        if labels_shape is not None:
            maps = [labels_shape[1:]]
        elif len(x_shape) >= 4:  # An image has fewer channels than rows.
            maps = [x_shape[1:-1] if x_shape[-1] < x_shape[1] else x_shape[2:]]
        return self.replace(maps=tuple(map(_without_ones, maps)))

    def rows(self, output: jax.Array, count: int) -> jax.Array:
        if output.ndim < 2 or len(output) != count:
            raise ValueError(f"For {count} input(s), {self} needs logits for each of their pixels; got {output.shape}.")
        if self.class_axis is not None:
            return jnp.moveaxis(output, self.class_axis, -1)
        moved = (jnp.moveaxis(output, axis, -1) for axis in {1, output.ndim - 1})
        fitting = [logits for logits in moved if _without_ones(logits.shape[1:-1]) in self.maps]
        if _without_ones(output.shape[1:]) in self.maps and all(logits.shape[-1] > 1 for logits in fitting):
            fitting.append(output[..., None])
        if len(fitting) != 1:
            raise ValueError(
                f"Cannot tell which axis of the output, of shape {output.shape}, holds the classes. Give labels with a "
                "class for each of its pixels, or cw.goals.segmentation(class_axis=1) or -1."
            )
        return fitting[0]

    def read_labels(self, labels: chex.Array, count: int, output_shape: tuple[int, ...]) -> chex.Array:
        labels = self._for_each_input(labels, count, output_shape[:-1])
        return as_indices(labels) if self.ignore is None else _with(labels == self.ignore, as_indices(labels))

    def is_valid(self, labels: chex.Array, output_shape: tuple[int, ...]) -> chex.Array:
        axes = tuple(range(1 - len(output_shape), 0))
        counted = (labels >= 0) & (labels < output_shape[-1])
        return (counted | (labels == IGNORED)).all(axes) & counted.any(axes)

    def label_error(self, row: int, output_shape: tuple[int, ...]) -> str:
        return (
            f"Each pixel in row {row} of the {'targets' if self.targeted else 'labels'} must be a class from 0 to "
            f"{output_shape[-1] - 1}, or the one to ignore, as in segmentation(ignore=255). Not all may be ignored."
        )

    def for_input(self, label: chex.Array | None, confidence: jax.Array, logits: jax.Array) -> Goal:
        if label is None and self.ignore is not None:
            label = _with((prediction := self.prediction(logits)) == self.ignore, prediction)
        return super().for_input(label, confidence, logits)

    def as_given(self, labels: chex.Array) -> chex.Array:
        return labels.__array_namespace__().where(labels == IGNORED, np.int32(self.ignore or 0), labels)

    def deciding(self, margins: jax.Array) -> jax.Array:
        counted, spare_share = jnp.ravel(self.label >= 0), (1 - self.share) * (1 + SHARE_SLACK)
        most = min(math.floor(spare_share * margins.size) + 1, margins.size)
        worst = jax.lax.top_k(jnp.where(counted, -margins, -jnp.inf), most)[0]
        spare = jnp.minimum((spare_share * counted.sum()).astype(jnp.int32), counted.sum() - 1)
        return -worst[jnp.clip(spare, 0, most - 1)]


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _with(ignored: Any, labels: chex.Array) -> chex.Array:
    return labels.__array_namespace__().where(ignored, np.int32(IGNORED), labels)


def multilabel() -> Goal:
    """Flip any one tag, or with `targets`, reach exactly that set of tags.

    The model gives a logit or a probability for each tag. Labels and targets hold 0 or 1 for each.

    Returns:
        A goal for any call.

    Example:
        >>> x, goal = np.float32([[0.9, 0.4]]), cw.goals.multilabel()
        >>> result = cw.run(cw.attacks.minimal("l2"), lambda x: x - 0.5, x, [[1, 0]], goal=goal, progress=False)
        >>> result.prediction.tolist(), round(float(result.distance[0]), 2)
        ([[1, 1]], 0.1)
    """
    return Multilabel(None, None, False)


def segmentation(share: float = 0.99, *, ignore: int | None = None, class_axis: int | None = None) -> Goal:
    """Make a share of the pixels wrong, or with `targets`, bring that share to their target classes.

    The model gives logits or probabilities for each pixel. Labels and targets hold a class for each.

    Args:
        share: Of the pixels that count.
        ignore: Pixels with this label, such as 255, do not count.
        class_axis: Of the model's output for a batch: 1 or -1. By default it is the one that the labels lack.

    Returns:
        A goal for any call.

    Example:
        >>> x, labels = np.float32([[[0.9, 0.8], [0.7, 0.6]]]), [[[1, 1], [1, 1]]]
        >>> goal = cw.goals.segmentation(0.5)
        >>> result = cw.run(cw.attacks.minimal("linf"), lambda x: x - 0.5, x, labels, goal=goal, progress=False)
        >>> result.prediction.tolist(), round(float(result.distance[0]), 2)
        ([[[1, 1], [0, 0]]], 0.2)
    """
    if class_axis not in (None, 1, -1):
        raise ValueError(f"class_axis must be 1, -1 or None; got {class_axis!r}.")
    share = float(share if share == 1 else require_range("share", share, 0, 1))
    ignore = None if ignore is None else int(require_count("ignore", ignore, least=-(2**31)))
    return Segmentation(None, None, False, share, ignore, class_axis)
