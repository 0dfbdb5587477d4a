"""Facts that can be read from a traced model, whose first argument is the batch and whose first output the logits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, marks, primitives
from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.tracing import Traced

KEPT_OF_THE_REST = 0.2  # Fitted to XLA's plans for an H100, on seven architectures.
# What a plain ReLU net is made of.
PLAIN = {
    *primitives.PRODUCTS,
    *primitives.SUMS,
    *primitives.RESHAPES,
    *primitives.JOINS,
    *(primitives.JIT, p.transpose_p, p.pad_p, p.copy_p, p.name_p, p.add_p, p.sub_p, p.neg_p, p.mul_p, p.div_p),
    *(p.max_p, p.reduce_window_max_p, p.rsqrt_p, p.sqrt_p),
}


def is_plain(model: Traced) -> bool:
    """Whether it has only layers of weights, ReLU and pooling, which neither jump nor saturate."""
    return all(part.primitive in PLAIN or jaxprs.known_function(part) == "relu" for part in _on_input(model))


def relu_layers(model: Traced) -> int:
    """About how many there are. Those in a loop count once."""
    return sum(equation.primitive is p.max_p for equation in jaxprs.equations(model.program.jaxpr))


def calls_back(model: Traced) -> bool:
    return any(equation.primitive in primitives.callbacks() for equation in jaxprs.equations(model.program.jaxpr))


def notes(model: Traced, kind: str) -> list[str]:
    return marks.notes(jaxprs.equations(model.program.jaxpr), kind)


def draws_random_numbers(model: Traced) -> bool:
    return any(equation.primitive is p.random_bits_p for equation in jaxprs.equations(model.program.jaxpr))


def uses_argument(model: Traced, index: int) -> bool:
    dependent = jaxprs.dependents(model.program.jaxpr, model.arguments[index])
    return any(id(output) in dependent for output in model.program.jaxpr.outvars)


def activation_sizes(model: Traced) -> list[int]:
    """The number of values in each intermediate array, leaving out reshaped weights."""
    arrays = [model.arguments[0], *(output for part in _on_input(model) for output in part.outvars)]
    return list(map(_size, arrays))


def kept_for_gradient(model: Traced) -> int:
    """About how many values a backward pass holds. XLA keeps what products give, and recomputes the rest."""

    def kept(equation: JaxprEqn) -> float:
        inner = sum(kept(part) for jaxpr in jaxprs.nested(equation) for part in jaxpr.eqns)
        share = 1 if equation.primitive in primitives.PRODUCTS else KEPT_OF_THE_REST
        return inner * equation.params.get("length", 1) or share * sum(map(_size, equation.outvars))

    return math.ceil(sum(map(kept, _outermost_on_input(model))))


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _on_input(model: Traced) -> Iterator[JaxprEqn]:
    """The equations that depend on the input, with all those inside them."""
    return (part for equation in _outermost_on_input(model) for part in jaxprs.within(equation))


def _outermost_on_input(model: Traced) -> Iterator[JaxprEqn]:
    jaxpr = model.program.jaxpr
    dependent = jaxprs.dependents(jaxpr, model.arguments[0])
    return (equation for equation in jaxpr.eqns if any(id(atom) in dependent for atom in equation.invars))


def same_numbers(first: Traced, second: Traced) -> bool:
    """Whether two traces captured the same constants. Those traced by the user's `jit` cannot be compared."""

    def same(a: Any, b: Any) -> bool:
        if a is b or is_traced((a, b)):
            return True
        # Comparing is far quicker than hashing, but does not serve NaN or JAX's keys.
        equal = isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b)
        return equal or jaxprs.fingerprint(a) == jaxprs.fingerprint(b)

    return len(first.numbers) == len(second.numbers) and all(map(same, first.numbers, second.numbers))
