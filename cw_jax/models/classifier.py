"""A user's model in the form that compiled attacks take."""

import math
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import jaxprs
from cw_jax.models.arithmetic import Arithmetic, arithmetic_of
from cw_jax.tracing import Traced, trace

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
    arithmetic: Arithmetic = struct.field(pytree_node=False)

    @classmethod
    def of(cls, model: Model, example: jax.ShapeDtypeStruct) -> "Classifier":
        single = trace_batch(model, 1, example)
        _refuse_probabilities(single)
        return cls(single, arithmetic_of(single))

    @property
    def classes(self) -> int:
        return max(2, self.single.output.shape[1])

    @property
    def activations(self) -> list[int]:
        """The number of values in each intermediate array for one input, leaving out reshaped weights."""
        jaxpr = self.single.program.jaxpr
        sizes, dependent = [math.prod(jaxpr.invars[-1].aval.shape)], {id(jaxpr.invars[-1])}
        for equation in jaxpr.eqns:
            if any(id(atom) in dependent for atom in equation.invars):
                dependent.update(map(id, equation.outvars))
                parts = [equation, *(part for inner in jaxprs.nested(equation) for part in jaxprs.equations(inner))]
                sizes += [math.prod(getattr(out.aval, "shape", ())) for part in parts for out in part.outvars]
        return sizes

    def __call__(self, x: jax.Array) -> jax.Array:
        return as_logits(self.single(x[None]), x.dtype)[0]


def trace_batch(model: Model, count: int, example: jax.ShapeDtypeStruct) -> Traced:
    """The model on `count` inputs, returning one row of outputs for each."""
    if not callable(model):
        raise TypeError(f"The model must be callable, from a batch to its logits; got {type(model).__name__}.")
    try:
        return trace(lambda x: _rows(model(x), count), jax.ShapeDtypeStruct((count, *example.shape), example.dtype))
    except STATEFUL as error:
        raise ValueError(
            "The model changes its state or draws random numbers when called, as live dropout and batch norm do. "
            "Put it in evaluation mode (model.eval() in NNX, train=False in Linen). "
            "If the randomness is a defence, wrap it in cw.models.eot."
        ) from error


def as_logits(outputs: jax.Array, dtype: Any) -> jax.Array:
    """A lone logit z stands for the two classes [0, z]."""
    return jnp.pad(outputs.astype(dtype), [(0, 0)] * (outputs.ndim - 1) + [(int(outputs.shape[-1] == 1), 0)])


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
        raise ValueError(f"For {count} input(s) the model must return logits of shape ({count}, classes); got {output.shape}.")
    return output.reshape(count, -1)


def _refuse_probabilities(single: Traced) -> None:
    jaxpr, last = _origin(single.program.jaxpr, single.program.jaxpr.outvars[0])
    name = last and last.primitive.name
    numerator = name == "div" and _origin(jaxpr, last.invars[0])[1]
    if (numerator and numerator.primitive.name == "exp") or (name == "logistic" and single.output.shape[1] == 1):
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
