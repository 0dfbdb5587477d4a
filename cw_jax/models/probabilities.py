"""Giving a model that ends in probabilities its logits back.

They are read from the trace where that can be done, which is exact however saturated the model is. Otherwise the model
is tried on a few points, and if its outputs look like probabilities there, their logarithms serve.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.graph import graph
from cw_jax._jaxpr.log_reader import Unreadable, wide
from cw_jax._jaxpr.marks import constant
from cw_jax._jaxpr.output_layer import TOTALS, OutputLayer, Recovered, recover
from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax.core.arithmetic import take
from cw_jax.core.threat import Sample
from cw_jax.models.judging import Outputs, Probabilities

RECOVERED = "probabilities (logits recovered)"
ROUNDINGS = 4  # Two outputs keep their order if they are this many spacings of their float type apart.
SUM_TOLERANCE = 0.02  # A softmax in bfloat16 sums to 1 this closely.
REACH = 100  # An unbounded feature is tried this many times the size of the input away.
SATURATED = (
    "The model's outputs are probabilities of exactly 0 and 1, computed where the logits cannot be recovered (in a "
    "callback, a loop, a custom derivative or a hard sigmoid). They have no gradient, and would make the model look "
    "robust. Return the logits instead, or attack it as a cw.models.black_box."
)


class Look(NamedTuple):
    """What a model's outputs look like at one input and at far corners of the box."""

    normalised: chex.Array  # They sum to a total.
    independent: chex.Array  # They do not, but each stays between 0 and 1.
    logarithmic: chex.Array  # That holds for their exponentials.
    saturated: chex.Array


def with_logits(model: Traced, single: Callable[[], Traced], sample: Sample) -> Traced:
    """The model itself, unless it returns probabilities. `single` traces it on one input."""
    if model.output.logits.ndim > 2:
        return _at_each_place(model, single, sample)
    layer = OutputLayer.of(graph(model).logits)
    if not layer.squashes:
        return model

    def read(*args: jax.Array) -> Outputs | None:
        nodes = graph(model, *args)
        recovered = recover(nodes.logits, layer.takes_logarithm)
        return recovered and _outputs(jax.tree.map(lambda node: node.value, nodes), recovered)

    try:
        traced = trace(read, *model.argument_shapes)
        return model if traced.output is None else traced.noting(RECOVERED)
    except Unreadable:
        look = _look(*jax.lax.stop_gradient((single(), sample)), layer.takes_logarithm)
    if not is_traced(look):
        if not (look.normalised or look.independent):
            return model
        if look.saturated:
            raise ValueError(SATURATED)
    traced = trace(lambda *args: _by_logarithms(model(*args), look), *model.argument_shapes)
    return traced if is_traced(look) else traced.noting(RECOVERED)


def _at_each_place(model: Traced, single: Callable[[], Traced], sample: Sample) -> Traced:
    """For a model with a decision at each tag or pixel. Each of them is read as a row of its own."""

    def reshaped(model: Traced, shape: tuple[int, ...]) -> Traced:
        def apply(*args: jax.Array) -> Outputs:
            outputs = model(*args)
            rows = jax.tree.map(lambda leaf: leaf.reshape(*shape, leaf.shape[-1]), outputs._replace(acceptance=None))
            return rows._replace(acceptance=outputs.acceptance)

        return trace(apply, *model.argument_shapes).noting(*model.program.substitutions)

    recovered = with_logits(rows := reshaped(model, (-1,)), lambda: reshaped(single(), (-1,)), sample)
    return model if recovered is rows else reshaped(recovered, model.output.logits.shape[:-1])


def _outputs(outputs: Outputs, recovered: Recovered) -> Outputs:
    logits, values, error = recovered.logits, constant(wide(outputs.logits)), ROUNDINGS * recovered.spacing
    if logits.shape[1] == 1:
        logits = jnp.pad(logits, [(0, 0), (1, 0)])
        values = jnp.concatenate([jnp.full_like(values, recovered.half), values], 1)
    # Where the probabilities tie, the model's own prediction is the first of them.
    first, fixed = jnp.argmax(values, 1, keepdims=True) == jnp.arange(logits.shape[1])[None], constant(logits)
    overruled = first & (fixed < (top := fixed.max(1, keepdims=True)))
    logits += jnp.where(overruled, top - fixed + 2 * jnp.finfo(top.dtype).eps * (1 + jnp.abs(top)), 0)
    logits += jnp.where(jnp.isnan(values), jnp.nan, 0)
    lower, upper = logits - error, logits
    if recovered.independent is not False:
        lower = jnp.where(recovered.independent, -jnp.logaddexp(-lower, np.log(error)), lower)
        upper = jnp.where(recovered.independent, jnp.logaddexp(upper, np.log(ROUNDINGS * recovered.least)), upper)
    return Outputs(logits, outputs.acceptance, Probabilities(values, lower, upper))


def _by_logarithms(outputs: Outputs, look: Look) -> Outputs:
    """`look` may be traced by the user's `jit`, so the outputs may turn out to be logits after all."""
    values, kind = wide(outputs.logits), jnp.finfo(outputs.logits.dtype)
    shares = jnp.where(look.logarithmic, jnp.exp(jnp.where(look.logarithmic, values, 0)), values)
    least = float(kind.tiny) ** 0.9  # 1 / least must be finite.
    above, below = (jnp.log(jnp.where(constant(part) > least, part, least)) for part in (shares, 1 - shares))
    logits = jnp.where(look.normalised, above, jnp.where(look.independent, above - below, values))
    half = jnp.where(look.independent, jnp.where(look.logarithmic, np.log(0.5), 0.5), 0)
    independent = values.shape[1] > 1 and look.independent
    return _outputs(outputs, Recovered(logits, half, independent, float(kind.eps), least))


@functools.partial(jax.jit, static_argnums=2)
def _look(model: Traced, sample: Sample, takes_logarithm: bool) -> Look:
    (batch, key, *_), context = model.argument_shapes, take(sample.context, None)

    def outputs(x: jax.Array) -> jax.Array:
        return wide(model(x[None].astype(batch.dtype), jnp.zeros(key.shape, key.dtype), *context).logits[0])

    x = sample.x
    clean, pull_back = jax.vjp(outputs, x)
    (gradient,) = pull_back(jax.nn.one_hot(jnp.argmax(clean), len(clean), dtype=clean.dtype))
    reach = REACH * (1 + jnp.abs(x).max())
    low, high = jnp.maximum(sample.low, x - reach), jnp.minimum(sample.high, x + reach)
    corners = jnp.where(gradient > 0, high, low), jnp.where(gradient > 0, low, high)
    seen = jnp.stack([clean, *map(outputs, corners)])
    logarithmic = ~jnp.any(seen > 0) & (takes_logarithm and len(clean) == 1)
    seen = jnp.where(logarithmic, jnp.exp(seen), seen)
    defined = ~jnp.isnan(seen).any(1, keepdims=True)

    def always(condition: jax.Array) -> jax.Array:
        return defined.any() & jnp.all(condition & (seen >= 0), where=defined)

    sums = seen.sum(1, keepdims=True)
    normalised = jnp.any(jnp.array([always(jnp.abs(sums / total - 1) <= SUM_TOLERANCE) for total in TOTALS]))
    normalised &= len(clean) > 1
    independent = ~normalised & always(seen <= 1 + SUM_TOLERANCE) & jnp.any(seen > 0)
    saturated = jnp.all((seen[0] == 0) | (seen[0] == jnp.where(normalised, sums[0], 1)))
    return Look(normalised, independent, logarithmic, saturated)
