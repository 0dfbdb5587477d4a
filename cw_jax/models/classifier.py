"""A user's model in the form that compiled attacks take."""

import math
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax._jaxpr import jaxprs
from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax.models.arithmetic import Arithmetic, arithmetic_of
from cw_jax.models.defences import Defended, Draws
from cw_jax.models.judging import Outputs

Model = Callable[[jax.Array], Any]

STATEFUL = (
    flax.errors.TraceContextError,
    flax.errors.InvalidRngError,
    flax.errors.ModifyScopeVariableError,
)
RESHAPES = ("reshape", "squeeze", "slice", "broadcast_in_dim", "convert_element_type")


class Classifier(struct.PyTreeNode):
    """The model on one input. Attacks vmap it, so nothing can flow between rows."""

    single: Traced
    draws: Draws = struct.field(pytree_node=False)
    arithmetic: Arithmetic = struct.field(pytree_node=False)
    thorough: bool = struct.field(pytree_node=False, default=False)  # Take a verdict's worth of draws at each pass.

    @classmethod
    def of(cls, model: Model, example: jax.ShapeDtypeStruct) -> "Classifier":
        single = trace_batch(model, 1, example)
        _refuse_probabilities(single)
        return cls(single, Draws.of(_defended(model)), arithmetic_of(single, single.output.logits.dtype))

    @property
    def classes(self) -> int:
        return max(2, self.single.output.logits.shape[1])

    @property
    def defended(self) -> bool:
        return self.draws.random or self.single.output.acceptance is not None

    @property
    def calls_back(self) -> bool:
        return any("callback" in equation.primitive.name for equation in jaxprs.equations(self.single.program.jaxpr))

    @property
    def activations(self) -> list[int]:
        """The number of values in each intermediate array for one pass, leaving out reshaped weights."""
        jaxpr = self.single.program.jaxpr
        x = jaxpr.invars[len(self.single.numbers)]
        sizes, dependent = [math.prod(x.aval.shape)], {id(x)}
        for equation in jaxpr.eqns:
            if any(id(atom) in dependent for atom in equation.invars):
                dependent.update(map(id, equation.outvars))
                parts = [equation, *(part for inner in jaxprs.nested(equation) for part in jaxprs.equations(inner))]
                sizes += [math.prod(getattr(out.aval, "shape", ())) for part in parts for out in part.outvars]
        return [size * self.draws.per_pass for size in sizes]

    def __call__(self, x: jax.Array, key: jax.Array) -> Outputs:
        outputs = sample(self.single, x[None], key, self.draws, self.draws.repeats if self.thorough else 1)
        return jax.tree.map(lambda leaf: leaf[0], outputs)


def trace_batch(model: Model, count: int, example: jax.ShapeDtypeStruct) -> Traced:
    """The model on `count` inputs and a key, returning one row of `Outputs` for each."""
    defended = _defended(model)
    if not callable(defended.logits):
        raise TypeError(f"The model must be callable, from a batch to its logits; got {type(model).__name__}.")

    def apply(x: jax.Array, key: jax.Array) -> Outputs:
        logits = defended(x, jax.random.wrap_key_data(key) if defended.random else None)
        rows = _rows(logits, count)
        return Outputs(rows, None if defended.accept is None else _acceptance(defended.accept(x, logits), count))

    batch = jax.ShapeDtypeStruct((count, *example.shape), example.dtype)
    try:
        return trace(apply, batch, jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))))
    except STATEFUL as error:
        raise ValueError(
            "The model changes its state or draws random numbers when called, as live dropout and batch norm do. "
            "Put it in evaluation mode (model.eval() in NNX, train=False in Linen). "
            "If the randomness is a defence, wrap it in cw.models.eot."
        ) from error


def sample(model: Traced, batch: jax.Array, key: jax.Array, draws: Draws, repeats: int) -> Outputs:
    """Outputs with leading axes (rows, draws). A lone logit z becomes the two classes [0, z]."""
    shape = model.program.jaxpr.invars[-1].aval.shape
    if draws.random:
        keys = jax.random.bits(key, (repeats, draws.per_pass, *shape), jnp.uint32)
        group = jax.vmap(lambda key: model(batch, key))
        # Recomputing each group for the gradient keeps memory at that of one.
        grouped = jax.lax.map(jax.checkpoint(group), keys) if repeats > 1 else jax.vmap(group)(keys)
        logits, acceptance = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2).swapaxes(0, 1), grouped)
    else:
        logits, acceptance = jax.tree.map(lambda leaf: leaf[:, None], model(batch, jnp.zeros(shape, jnp.uint32)))
    logits = jnp.pad(logits.astype(batch.dtype), [(0, 0), (0, 0), (int(logits.shape[-1] == 1), 0)])
    return Outputs(
        logits, acceptance if acceptance is None or acceptance.dtype == bool else acceptance.astype(batch.dtype)
    )


def _defended(model: Model) -> Defended:
    return model if isinstance(model, Defended) else Defended(model)


def _acceptance(answer: Any, count: int) -> jax.Array:
    answer = jnp.asarray(answer)
    if answer.size != count:
        raise ValueError(f"accept must return one answer for each of {count} input(s); got shape {answer.shape}.")
    return answer.reshape(count) if jnp.issubdtype(answer.dtype, jnp.floating) else answer.reshape(count) > 0


def _rows(output: Any, count: int) -> jax.Array:
    if not hasattr(output, "shape") or not hasattr(output, "dtype"):
        shapes = jax.tree.map(jnp.shape, output, is_leaf=lambda node: hasattr(node, "shape"))
        raise TypeError(
            f"The model must return one array of logits, but returned a {type(output).__name__} of shapes {shapes}. "
            "Wrap it in a function that picks out the logits."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"The model must return logits, which are floats; it returned {output.dtype}.")
    # A model that ends in squeeze() loses its batch axis when given one input.
    if not ((output.ndim in (1, 2) and len(output) == count) or (count == 1 and output.ndim < 2)):
        raise ValueError(
            f"For {count} input(s) the model must return logits of shape ({count}, classes); got {output.shape}."
        )
    return output.reshape(count, -1)


def _refuse_probabilities(single: Traced) -> None:
    jaxpr, last = _origin(single.program.jaxpr, single.program.jaxpr.outvars[0])
    name = last and last.primitive.name
    numerator = name == "div" and _origin(jaxpr, last.invars[0])[1]
    if (numerator and numerator.primitive.name == "exp") or (name == "logistic" and single.output.logits.shape[1] == 1):
        raise ValueError(
            f"The model ends in a {'sigmoid' if name == 'logistic' else 'softmax'}, whose gradients vanish and would "
            "make it look robust. Return the logits instead."
        )


def _origin(jaxpr: Any, variable: Any) -> tuple[Any, Any]:
    """The equation that computes a variable, looking through calls and reshapes, and the jaxpr that holds it."""
    for equation in reversed(jaxpr.eqns):
        if any(output is variable for output in equation.outvars):
            if equation.primitive.name in ("jit", *jaxprs.CUSTOM_RULES):
                inner = jaxprs.opened(jaxprs.nested(equation)[0])
                return _origin(inner, inner.outvars[equation.outvars.index(variable)])
            if equation.primitive.name not in RESHAPES:
                return jaxpr, equation
            variable = equation.invars[0]
    return jaxpr, None
