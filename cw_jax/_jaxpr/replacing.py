"""Swapping an operation in a trace for a function that computes the same."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive

from cw_jax._jaxpr import jaxprs

REPLACEMENTS_KEPT = 512


def replaced(jaxpr: Any, replacements: dict[Primitive, Any]) -> Any:
    """Each replacement takes its primitive's operands and parameters."""

    def replace(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive not in replacements:
            return equation
        shapes = tuple(jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars)
        replacement = _jitted(replacements[equation.primitive], tuple(equation.params.items()))
        (call,) = jax.make_jaxpr(replacement)(*shapes).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    return jaxprs.edited(jaxpr, replace)


def called(jaxpr: Any, consts: list[Any]) -> list[Any]:
    """Of a trace that takes no arguments."""
    return jax.core.eval_jaxpr(jaxprs.opened(jaxpr), consts)


@functools.lru_cache(maxsize=REPLACEMENTS_KEPT)
def _jitted(function: Callable[..., jax.Array], params: tuple[tuple[str, Any], ...]) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(function, **dict(params)))
