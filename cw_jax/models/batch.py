"""Tracing a user's model on a batch, and refusing one that cannot be attacked as it is."""

import functools
import re
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from cw_jax._jaxpr import analysis, context
from cw_jax._jaxpr.gradient_rules import with_asked_substitutes
from cw_jax._jaxpr.loops import with_reversible_loops
from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax.core.threat import Sample
from cw_jax.goals import Goal
from cw_jax.models import tracing_context
from cw_jax.models.defences import Defended
from cw_jax.models.judging import Outputs
from cw_jax.models.outputs import logits_in
from cw_jax.models.probabilities import with_logits
from cw_jax.models.tracing_context import Tracing
from cw_jax.models.unusable import STATEFUL_MODEL, WHAT_A_MODEL_IS, explained

Model = Callable[..., jax.Array]

NNX_BOOKKEEPING = re.compile("Cannot mutate RngCount|Cannot extract graph node from different trace level")


def trace_batch(
    model: Model, count: int, example: jax.ShapeDtypeStruct, sample: Sample, goal: Goal, *, for_search: bool
) -> Traced:
    """The model on `count` inputs, a key's raw data and any context, returning one row of `Outputs` for each."""
    known = isinstance(sample.x, np.ndarray) and not context.is_traced(sample.context)
    defended, tracing = Defended.of(model), Tracing(sample.x if known else None, for_search, None, sample.context)
    if not callable(defended.logits):
        raise TypeError(f"The model must be callable; got {type(model).__name__}. {WHAT_A_MODEL_IS}")

    def batches(count: int) -> Any:
        rows = (example, *sample.context)
        return jax.tree.map(lambda row: jax.ShapeDtypeStruct((count, *row.shape), row.dtype), rows)

    def trial(size: int) -> Traced:
        return _trace_as_written(defended, batches(size), goal, tracing._replace(for_search=False))

    @functools.cache
    def as_written(count: int) -> Traced:
        with explained(batches(count)[0], trial):
            return with_reversible_loops(_trace_as_written(defended, batches(count), goal, tracing))

    with context.full_precision():
        traced = (
            with_logits(as_written(count), lambda: as_written(1), sample) if goal.reads_logits else as_written(count)
        )
        return with_asked_substitutes(traced)


def _trace_as_written(defended: Defended, batches: Any, goal: Goal, tracing: Tracing) -> Traced:
    (batch, *contexts), outermost = batches, not context.under_trace()
    count = len(batch)

    def apply(model: Defended, x: jax.Array, key: jax.Array, *contexts: Any) -> Outputs:
        with tracing_context.during(tracing._replace(own_trace=context.trace_state() if outermost else None)):
            logits = logits_in(model(x, *contexts, *[jax.random.wrap_key_data(key)] if model.random else ()))
            rows = goal.rows(_floats(logits), count)
            return Outputs(rows, None if model.accept is None else _acceptance(model.accept(x, logits), count))

    def apply_to_copy(x: jax.Array, key: jax.Array, *contexts: Any) -> Outputs:
        from cw_jax.models.nnx_copies import with_copied_modules

        seed = jax.random.wrap_key_data(key) if defended.random else None
        logits, accept = with_copied_modules((defended.logits, defended.accept), seed)
        return apply(defended.replace(logits=logits, accept=accept), x, key, *contexts)

    try:
        return trace(functools.partial(apply, defended), batch, key_shape(), *contexts)
    except (flax.errors.TraceContextError, ValueError) as error:
        if not NNX_BOOKKEEPING.search(str(error)):
            raise
    traced = trace(apply_to_copy, batch, key_shape(), *contexts)
    if not defended.random and analysis.draws_random_numbers(traced):
        raise ValueError(STATEFUL_MODEL)
    return traced


def key_shape() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))


def _acceptance(answer: jax.Array, count: int) -> jax.Array:
    answer = jnp.asarray(answer)
    if answer.size != count:
        raise ValueError(f"accept must return one answer for each of {count} input(s); got shape {answer.shape}.")
    return answer.reshape(count) if jnp.issubdtype(answer.dtype, jnp.floating) else answer.reshape(count) > 0


def _floats(output: jax.Array) -> jax.Array:
    if not hasattr(output, "shape") or not hasattr(output, "dtype"):
        shapes = jax.tree.map(jnp.shape, output, is_leaf=lambda node: hasattr(node, "shape"))
        raise TypeError(
            f"The model must return one array of logits, but returned a {type(output).__name__} of shapes {shapes}. "
            "Wrap it in a function that picks out the logits."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"The model must return logits, which are floats; it returned {output.dtype}.")
    return output
