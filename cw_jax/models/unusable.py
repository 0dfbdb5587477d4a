"""Saying why a model could not be traced, and what to do about it."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator

import flax.errors
import jax
import numpy as np

WHAT_A_MODEL_IS = "A model is a PyTorch module, a Keras model or a JAX function, from any batch of floats to logits."
BLACK_BOX = "wrap it in cw.models.black_box, which needs no gradient."
STATEFUL = (flax.errors.TraceContextError, flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError)
STATEFUL_MODEL = (
    "The model changes its state or draws random numbers when called, as live dropout and batch norm do. "
    "Put it in evaluation mode (model.eval() in NNX, train=False in Linen). "
    "If the randomness is a defence, wrap it in cw.models.eot."
)
MISSING_ARGUMENT = re.compile(r"missing \d+ required .*arguments?: (.*)")
WANTS_INTEGERS = re.compile("must (have|be an?) integer|indices must be|'indices' to have|used as indices", re.I)
USUAL_BATCHES = (1, 2, 4, 8, 10, 16, 20, 32, 50, 64, 100, 128, 256, 512, 1000)


@contextlib.contextmanager
def explained(batch: jax.ShapeDtypeStruct, trace_on: Callable[[int], object]) -> Iterator[None]:
    """`trace_on` traces the model on a batch of another length."""
    try:
        yield
    except STATEFUL as error:
        raise ValueError(STATEFUL_MODEL) from error
    except (TypeError, ValueError, RuntimeError, IndexError, AssertionError) as error:
        if cause := _cause(error) or _fixed_batch(error, len(batch), trace_on):
            raise TypeError(f"{cause} {WHAT_A_MODEL_IS}") from error
        if not _is_ours(error):
            error.add_note(f"The model was given {np.dtype(batch.dtype)} of shape {batch.shape}. {WHAT_A_MODEL_IS}")
        raise


def _cause(error: Exception) -> str | None:
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return f"The model passes its input to NumPy or another library. Write it with jax.numpy, or {BLACK_BOX}"
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.NonConcreteBooleanIndexError):
        return f"The model reads its input's values in Python, as an `if` does. Use jnp.where, or {BLACK_BOX}"
    if missing := MISSING_ARGUMENT.search(str(error)):
        return (
            f"The model needs more than a batch: {missing[1]}. Give that in a wrapper, such as "
            "lambda x: apply(weights, x), or as context if it differs by input. "
            "If it is a key for noise, use cw.models.eot."
        )
    if WANTS_INTEGERS.search(str(error)):
        return (
            "The model takes its input as indices, such as tokens, and a small change to an index has no meaning. "
            "Attack the embeddings instead: give them as x, and the rest of the net as the model."
        )
    return None


def _fixed_batch(error: Exception, count: int, trace_on: Callable[[int], object]) -> str | None:
    if "shape" not in str(error) or _is_ours(error):
        return None
    for size in USUAL_BATCHES:
        with contextlib.suppress(Exception):
            trace_on(size)
            return f"The model works on a batch of {size}, but not of {count}. Write len(x) in place of that number."
    return None


def _is_ours(error: Exception) -> bool:
    """Whether this package raised it, and so has already named the cause."""
    assert error.__traceback__ is not None
    return inspect.getinnerframes(error.__traceback__, 0)[-1].frame.f_globals["__name__"].startswith("cw_jax.")
