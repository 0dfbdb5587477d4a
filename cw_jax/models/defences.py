"""Wrappers for defended models. Attacks know nothing of them: they see logits whose margin tells the whole truth."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax._jaxpr.marks import asking_for_substitutes, borrowing_gradient, constant, lending
from cw_jax.core.arguments import require_count, require_range
from cw_jax.models.frameworks import as_function
from cw_jax.models.outputs import logits_in

Function = Callable[..., jax.Array]
JUDGING_DRAWS = 256


class Defended(struct.PyTreeNode):
    """A model that is random, rejects some inputs, or both. Calling it gives the logits of one draw."""

    logits: Callable[..., jax.Array]  # Takes a key after the batch if `random`.
    accept: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    random: bool = struct.field(pytree_node=False, default=False)
    draws: int = struct.field(pytree_node=False, default=1)
    success_rate: float = struct.field(pytree_node=False, default=1.0)

    @classmethod
    def of(cls, model: Function) -> "Defended":
        return model if isinstance(model, Defended) else cls(as_function(model))

    def __call__(self, x: jax.Array, *others: Any, key: jax.Array | None = None) -> jax.Array:
        """After the batch come any context, and then the key of a random model."""
        others += (key,) * (key is not None and self.random)
        if self.random and not others:
            raise ValueError("A model wrapped in cw.models.eot needs a key. Make eot the outermost wrapper.")
        return self.logits(x, *others)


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

    @property
    def per_verdict(self) -> int:
        return self.per_pass * self.repeats


def bpda(forward: Function, backward: Function | None = None) -> Function:
    """A function with the values of `forward` and the gradient of `backward` (Athalye et al., 2018).

    Args:
        forward: A whole model, or only the step that has no useful gradient.
        backward: A differentiable function of the same shapes. The default is the identity, which suits a step that
            changes its input little, such as quantisation.

    Returns:
        A function to call in place of `forward`.

    Example:
        >>> quantise = cw.models.bpda(jnp.round)
        >>> float(quantise(1.2)), float(jax.grad(quantise)(1.2))
        (1.0, 1.0)
    """
    exactly, smoothly = as_function(forward), None if backward is None else as_function(backward)

    def apply(x: jax.Array, *context: Any) -> jax.Array:
        exact = constant(logits_in(exactly(constant(x := jnp.asarray(x)), *context)))
        smooth = logits_in(smoothly(lending(x), *context)) if smoothly else x
        if exact.shape != smooth.shape:
            raise ValueError(f"bpda's forward returns shape {exact.shape} but its backward {smooth.shape}.")
        return borrowing_gradient(exact, smooth) if jnp.issubdtype(exact.dtype, jnp.floating) else exact

    return _wrapping(exactly, apply)


def substitute_gradients(model: Callable[..., jax.Array]) -> Function:
    """A model whose steps have, for every attack, the substitute slopes that `minimal` tries on its own.

    Rounding, comparisons, table look-ups and the like get a slope. Values, and so verdicts, do not change. The
    result's `record.substitutions` names what was substituted.

    Args:
        model: A model, which may be wrapped in `eot` or `guarded`.

    Returns:
        A model for any attack. Outside an attack it is the same as `model`.

    Example:
        >>> quantised = cw.models.substitute_gradients(lambda x: jnp.round(x * 64) / 32)
        >>> result = cw.run(cw.baselines.fgs(), quantised, np.float32([[0.7, 0.3]]), progress=False)
        >>> bool(result.success[0]), result.record.substitutions
        (True, 'rounding')
    """
    if isinstance(model, Defended):
        return model.replace(logits=substitute_gradients(model.logits))
    if not callable(model):
        raise TypeError(f"substitute_gradients takes a model, from a batch to its logits; got {type(model).__name__}.")
    model = as_function(model)
    return _wrapping(model, lambda x, *others: model(asking_for_substitutes(jnp.asarray(x)), *others))


def _wrapping(function: Function, wrapper: Function) -> Function:
    """So that `eot` sees whether the function inside takes a key, and a report finds its name."""
    return functools.wraps(function, assigned=(), updated=())(wrapper)


def eot(fn: Callable[..., jax.Array], draws: int = 8, success_rate: float = 0.9) -> Defended:
    """A random model, attacked in expectation (Athalye et al., 2018).

    Args:
        fn: `fn(x, key)` gives the logits of one draw. A PyTorch or NNX model that draws its own noise needs no key.
            With a `context`, it is `fn(x, context, key)`.
        draws: How many draws each gradient averages. Each counts as a pass.
        success_rate: A success must fool the model in at least this share of 256 or more fresh draws.

    Returns:
        A model for any attack. Only `guarded` may wrap it further.

    Example:
        >>> noisy = cw.models.eot(lambda x, key: x + 0.1 * jax.random.normal(key, x.shape))
        >>> noisy(jnp.zeros((3, 2)), jax.random.key(0)).shape
        (3, 2)
    """
    if not callable(fn):
        raise TypeError(f"eot takes a function of a batch and a key; got {type(fn).__name__}.")
    fn = as_function(fn)

    def with_key(*args: Any) -> jax.Array:
        return fn(*args) if _takes_key(fn, len(args)) else fn(*args[:-1])

    rate = require_range("success_rate", success_rate, 0, 0.9991)
    return Defended(_wrapping(fn, with_key), None, True, require_count("draws", draws, 2), rate)


def _takes_key(fn: Callable[..., jax.Array], count: int) -> bool:
    """The last of `count` parameters is the key, unless it is an option such as `train=False`."""
    try:
        call = inspect.signature(fn := inspect.unwrap(fn)).bind(*[None] * count)
    except TypeError:
        return False
    last = call.signature.parameters[list(call.arguments)[-1]]
    if "key" in last.name or "rng" in last.name:
        return True
    if any(base.__module__.startswith(("flax.nnx", "cw_jax.")) for base in type(fn).__mro__):
        return last.default is last.empty and last.kind is not last.VAR_POSITIONAL
    return last.default is last.empty or last.default is None


def guarded(model: Function, accept: Callable[[jax.Array, jax.Array], jax.Array]) -> Defended:
    """A model with a detector or an option to abstain: only inputs that pass `accept(x, logits)` can be successes.

    Args:
        model: The classifier, which may be wrapped in `eot`.
        accept: Takes a batch and its logits. It returns booleans, or better a score that is positive where it accepts
            and about as large as a logit margin; attacks follow the score's gradient.

    Returns:
        A model for any attack.

    Example:
        >>> sure = cw.models.guarded(lambda x: 2 * x, lambda x, logits: jnp.ptp(logits, axis=1) - 0.5)
        >>> result = cw.run(cw.attacks.minimal("l2", passes=100), sure, np.float32([[0.7, 0.3]]), progress=False)
        >>> round(float(result.margin[0]), 1)
        0.5
    """
    if isinstance(model, Defended) and model.accept is not None:
        raise ValueError("This model is already guarded. Combine both tests in one accept function.")
    return Defended.of(model).replace(accept=accept)
