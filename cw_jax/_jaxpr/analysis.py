"""Facts that can be read from a traced model, whose first argument is the batch and whose first output the logits."""

import math
from typing import Any

from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, primitives
from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.tracing import Traced


def calls_back(model: Traced) -> bool:
    return any(equation.primitive in primitives.callbacks() for equation in jaxprs.equations(model.program.jaxpr))


def draws_random_numbers(model: Traced) -> bool:
    return any(equation.primitive is p.random_bits_p for equation in jaxprs.equations(model.program.jaxpr))


def uses_argument(model: Traced, index: int) -> bool:
    dependent = jaxprs.dependents(model.program.jaxpr, model.arguments[index])
    return any(id(output) in dependent for output in model.program.jaxpr.outvars)


def activation_sizes(model: Traced) -> list[int]:
    """The number of values in each intermediate array, leaving out reshaped weights."""
    jaxpr, x = model.program.jaxpr, model.arguments[0]
    sizes, dependent = [math.prod(x.aval.shape)], jaxprs.dependents(jaxpr, x)
    for equation in jaxpr.eqns:
        if any(id(atom) in dependent for atom in equation.invars):
            sizes += [
                math.prod(getattr(out.aval, "shape", ())) for part in jaxprs.within(equation) for out in part.outvars
            ]
    return sizes


def same_numbers(first: Traced, second: Traced) -> bool:
    """Whether two traces captured the same constants. Those traced by the user's `jit` cannot be compared."""

    def same(a: Any, b: Any) -> bool:
        return a is b or is_traced((a, b)) or jaxprs.fingerprint(a) == jaxprs.fingerprint(b)

    return len(first.numbers) == len(second.numbers) and all(map(same, first.numbers, second.numbers))
