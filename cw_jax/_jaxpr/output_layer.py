"""What a model does after its last layer of weights, which tells whether its outputs could be probabilities."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, primitives
from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.tracing import Traced

LARGEST_ENSEMBLE = 256


class OutputLayer(NamedTuple):
    squashes: bool  # It has an operation that can squeeze a logit into [0, 1].
    takes_logarithm: bool

    @classmethod
    def of(cls, model: Traced) -> "OutputLayer":
        jaxpr = model.program.jaxpr
        weights = {id(variable): value for variable, value in zip(jaxpr.invars, model.numbers, strict=False)}
        layers = [cls(False, False), *map(_layer_of, _after_last_weights(jaxpr, [0], weights))]
        return cls(*map(any, zip(*layers, strict=True)))

    def declare(self, logits: jax.Array) -> jax.Array:
        """For the output of a callback, whose own operations JAX cannot see."""
        return checkpoint_name(logits, repr(self))


DECLARED = {repr(layer): layer for layer in itertools.starmap(OutputLayer, itertools.product((False, True), repeat=2))}


def final_activation(model: Traced) -> str | None:
    """The name of the softmax or sigmoid that the model plainly ends in."""
    jaxpr, last = _origin(model.program.jaxpr, model.program.jaxpr.outvars[0])
    if last and last.primitive is p.logistic_p:
        return "sigmoid"
    numerator = last and last.primitive is p.div_p and _origin(jaxpr, last.invars[0])[1]
    return "softmax" if numerator and numerator.primitive is p.exp_p else None


def _declared(equation: JaxprEqn) -> OutputLayer | None:
    return DECLARED.get(equation.params["name"]) if equation.primitive is p.name_p else None


def _layer_of(equation: JaxprEqn) -> OutputLayer:
    squashes = equation.primitive in (*primitives.SQUASHING, *primitives.callbacks())
    return _declared(equation) or OutputLayer(squashes, equation.primitive in primitives.LOGARITHMS)


def _after_last_weights(jaxpr: Any, outputs: list[int], weights: dict[int, Any]) -> Iterator[JaxprEqn]:
    wanted = {id(jaxpr.outvars[index]) for index in outputs}
    for equation in reversed(jaxpr.eqns):
        if not (reached := [index for index, output in enumerate(equation.outvars) if id(output) in wanted]):
            continue
        yield equation
        for inner in map(jaxprs.opened, jaxprs.nested(equation)):
            yield from _after_last_weights(inner, reached if len(inner.outvars) == len(equation.outvars) else [], {})
        ends = any(part.primitive in primitives.PRODUCTS or _declared(part) for part in jaxprs.within(equation))
        if not ends or any(_averages(weights.get(id(atom))) for atom in equation.invars):
            wanted.update(map(id, equation.invars))


def _averages(weights: Any) -> bool:
    """Whether these are the weights of an ensemble's members."""
    if weights is None or is_traced(weights) or np.ndim(weights) not in (1, 2) or np.size(weights) > LARGEST_ENSEMBLE:
        return False
    return bool(np.all(np.asarray(weights) >= 0) and np.allclose(np.asarray(weights).sum(0), 1))


def _origin(jaxpr: Any, variable: Any) -> tuple[Any, Any]:
    """The equation that computes a variable, looking through calls and reshapes, and the jaxpr that holds it."""
    for equation in reversed(jaxpr.eqns):
        if any(output is variable for output in equation.outvars):
            if equation.primitive in (primitives.JIT, *primitives.CUSTOM_RULES):
                inner = jaxprs.opened(jaxprs.nested(equation)[0])
                return _origin(inner, inner.outvars[equation.outvars.index(variable)])
            if equation.primitive not in primitives.RESHAPES:
                return jaxpr, equation
            variable = equation.invars[0]
    return jaxpr, None
