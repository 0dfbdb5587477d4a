"""A reverse-mode gradient for `while_loop`, and for `fori_loop` with a bound that is not constant. JAX has none."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs
from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax._jaxpr.varying import is_float


def with_reversible_loops(model: Traced) -> Traced:
    jaxpr = jaxprs.edited(model.program.jaxpr, _reversible)
    if jaxpr is model.program.jaxpr:
        return model
    return trace(
        lambda *args: model.program.output.unflatten(jaxprs.evaluate(jaxpr, model.operands(args))),
        *model.argument_shapes,
    )


def _reversible(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is not p.while_p or equation.effects:
        return equation
    params = equation.params
    first, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def body(constants: list[Any], state: list[Any]) -> list[Any]:
        return jaxprs.evaluate(params["body_jaxpr"], [*constants, *state])

    def forward(*operands: Any) -> tuple[list[Any], Any]:
        count, end = lax.while_loop(
            lambda carry: jaxprs.evaluate(params["cond_jaxpr"], [*operands[:first], *carry[1]])[0],
            lambda carry: (carry[0] + 1, body(list(operands[first:start]), carry[1])),
            (0, list(operands[start:])),
        )
        return end, (count, list(operands[first:start]), list(operands[start:]))

    def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        count, constants, initial = saved

        def step_back(done: jax.Array, carry: Any) -> Any:
            # The number of rounds is not known in advance, so there is no room to keep the states. Each is recomputed.
            state = lax.fori_loop(0, count - 1 - done, lambda _, state: body(constants, state), initial)
            _, pull_back = jax.vjp(lambda *args: _floats(body(*args), state), constants, state)
            to_constants, to_state = pull_back(carry[1])
            return jax.tree.map(lax.add, carry[0], _floats(to_constants, constants)), _floats(to_state, state)

        zeros = jax.tree.map(jnp.zeros_like, _floats(constants, constants))
        to_constants, to_initial = lax.fori_loop(0, count, step_back, (zeros, _floats(cotangents, initial)))
        return (*[None] * first, *to_constants, *to_initial)

    loop = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    loop.defvjp(forward, backward)
    (call,) = jax.make_jaxpr(loop)(*(atom.aval for atom in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _floats(values: list[Any], like: list[Any]) -> list[Any]:
    return [value if is_float(model) else None for value, model in zip(values, like, strict=True)]
