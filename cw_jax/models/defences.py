"""Wrappers for defended models. Attacks know nothing of them: they see logits whose margin tells the whole truth."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.arguments import require_count, require_range

Function = Callable[[jax.Array], Any]
JUDGING_DRAWS = 256


class Defended(struct.PyTreeNode):
    """A model that is random, rejects some inputs, or both. Calling it gives the logits of one draw."""

    logits: Any  # Takes a key after the batch if `random`.
    accept: Any = None
    random: bool = struct.field(pytree_node=False, default=False)
    draws: int = struct.field(pytree_node=False, default=1)
    success_rate: float = struct.field(pytree_node=False, default=1.0)

    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> Any:
        if not self.random:
            return self.logits(x)
        if key is None:
            raise ValueError("A model wrapped in cw.models.eot needs a key. Make eot the outermost wrapper.")
        return self.logits(x, key)


class Draws(NamedTuple):
    """How a model is sampled: `per_pass` draws a pass, and `repeats` times as many for a verdict."""

    per_pass: int
    repeats: int
    success_rate: float
    random: bool

    @classmethod
    def of(cls, model: Defended) -> "Draws":
        # With fewer draws, the failures allowed would be too few to count.
        judging = max(JUDGING_DRAWS, 25 / (1 - model.success_rate)) if model.random else 1
        return cls(model.draws, math.ceil(judging / model.draws), model.success_rate, model.random)


def bpda(forward: Function, backward: Function | None = None) -> Function:
    """A function with the values of `forward` and the gradient of `backward` (Athalye et al., 2018).

    Wrap a whole model, or only the step that has no useful gradient. By default `backward` is the identity, which
    suits a step that changes its input little, such as quantisation.
    """

    def apply(x: jax.Array) -> jax.Array:
        exact, smooth = jax.lax.stop_gradient(forward(jax.lax.stop_gradient(x))), backward(x) if backward else x
        if exact.shape != smooth.shape:
            raise ValueError(f"bpda's forward returns shape {exact.shape} but its backward {smooth.shape}.")
        return exact + jnp.nan_to_num(smooth - jax.lax.stop_gradient(smooth)).astype(exact.dtype)

    return apply


def eot(fn: Callable[[jax.Array, jax.Array], Any], draws: int = 8, success_rate: float = 0.9) -> Defended:
    """A random model `fn(x, key)`, attacked in expectation (Athalye et al., 2018).

    Each gradient averages `draws` draws, and each draw counts as a pass. A success must fool the model in at least
    `success_rate` of 256 or more fresh draws.
    """
    return Defended(
        fn, None, True, require_count("draws", draws, 2), require_range("success_rate", success_rate, 0, 0.9991)
    )


def guarded(model: Any, accept: Callable[[jax.Array, jax.Array], jax.Array]) -> Defended:
    """A model with a detector or an option to abstain: only inputs that pass `accept(x, logits)` can be successes.

    `accept` takes a batch. It returns booleans, or better a score that is positive where it accepts and about as
    large as a logit margin; attacks follow the score's gradient.
    """
    if isinstance(model, Defended) and model.accept is not None:
        raise ValueError("This model is already guarded. Combine both tests in one accept function.")
    return (model if isinstance(model, Defended) else Defended(model)).replace(accept=accept)
