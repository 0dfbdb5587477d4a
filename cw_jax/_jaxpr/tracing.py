"""Turning any Python callable into a pytree, so that compiled programs are shared and never stale.

Models, objectives and optimizers are closures and mutable objects, which `jax.jit` can only tell apart by
identity. They are therefore traced at each call. The numbers in the trace become pytree leaves, and the
rest is compared by what it computes.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, primitives


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr that takes its numbers first, then the flattened arguments."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    output: Any
    fingerprint: Hashable = dataclasses.field(repr=False)
    # How it differs from the function that the user wrote.
    substitutions: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    # Apart from the fingerprint, which checkpoints hold.
    rules: Hashable = dataclasses.field(default=(), repr=False)


class Traced(struct.PyTreeNode):
    """A function fixed at the argument shapes it was traced with. It can be vmapped and differentiated."""

    numbers: list[Any]
    program: Program = struct.field(pytree_node=False)

    def __call__(self, *args: Any) -> Any:
        return self.program.output.unflatten(jax.core.eval_jaxpr(self.program.jaxpr, [], *self.operands(args)))

    def operands(self, args: Any) -> list[Any]:
        """A value for each input of the jaxpr."""
        return [
            value if jnp.result_type(value) == variable.aval.dtype else jnp.asarray(value, variable.aval.dtype)
            for value, variable in zip([*self.numbers, *jax.tree.leaves(args)], self.program.jaxpr.invars, strict=True)
        ]

    @property
    def arguments(self) -> list[Any]:
        """The jaxpr's variables for the flattened arguments."""
        return self.program.jaxpr.invars[len(self.numbers) :]

    @property
    def argument_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in self.arguments]

    def noting(self, *substitutions: str) -> "Traced":
        return self.replace(program=dataclasses.replace(self.program, substitutions=substitutions))

    @property
    def output(self) -> Any:
        """The shapes and dtypes of what a call returns."""
        avals = (variable.aval for variable in self.program.jaxpr.outvars)
        return self.program.output.unflatten(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)


def trace(function: Callable[..., Any], *examples: Any) -> Traced:
    """Trace `function` as it is now, on arguments shaped like `examples`."""
    # Each equation remembers the mesh that it was traced under, and the library runs it under its own.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return _trace(function, examples)


def _trace(function: Callable[..., Any], examples: tuple[Any, ...]) -> Traced:
    # A new lambda, because JAX would reuse its last trace of the same function.
    closed, output = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    if any(getattr(inner, "consts", ()) for eqn in jaxprs.equations(closed) for inner in jaxprs.nested(eqn)):
        outer = closed
        closed = jax.make_jaxpr(lambda *args: jaxprs.evaluate(outer, jax.tree.leaves(args)))(*examples)
    jaxpr, numbers = _lift_numbers(jaxprs.edited(closed, lambda equation: _keep_cast(_allow_vmap(equation))))
    structure = jax.tree.structure(output)
    derivatives = _own_derivatives(jaxpr)
    rules = () if derivatives else _tangent_rules(jaxpr)
    return Traced(numbers, Program(jaxpr, structure, (jaxprs.fingerprint(jaxpr), derivatives), rules=rules))


def _lift_numbers(closed: Any) -> tuple[Jaxpr, list[Any]]:
    body = jaxprs.opened(closed)
    variables, numbers = list(body.constvars), list(closed.consts)

    def lift(atom: Any) -> Any:
        if not (isinstance(atom, Literal) and jnp.issubdtype(atom.aval.dtype, jnp.floating)):
            return atom
        variables.append(Var(atom.aval))
        numbers.append(np.asarray(atom.val, atom.aval.dtype))
        return variables[-1]

    lifted = [equation.replace(invars=list(map(lift, equation.invars))) for equation in body.eqns]
    outputs = list(map(lift, body.outvars))
    return body.replace(constvars=[], invars=[*variables, *body.invars], eqns=lifted, outvars=outputs), numbers


def _allow_vmap(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is primitives.pure_callback() and equation.params["vmap_method"] is None:
        return equation.replace(params={**equation.params, "vmap_method": "sequential"})
    return equation


def _keep_cast(equation: JaxprEqn) -> JaxprEqn:
    """Next to a layer, XLA's CPU backend may drop a cast from floats to bytes and back. It keeps one through int32."""
    if equation.primitive is not p.convert_element_type_p:
        return equation
    source, dtype = equation.invars[0].aval, equation.params["new_dtype"]
    if dtype not in (np.uint8, np.int8) or not jnp.issubdtype(source.dtype, jnp.floating):
        return equation
    limits = np.iinfo(dtype)
    cast = jax.jit(lambda x: jnp.clip(x.astype(jnp.int32), int(limits.min), int(limits.max)).astype(dtype))
    (call,) = jax.make_jaxpr(cast)(source).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _own_derivatives(jaxpr: Jaxpr) -> Hashable:
    """What the user's `custom_jvp` and `custom_vjp` rules compute, which the forward trace does not show."""
    rules = (equation for equation in jaxprs.equations(jaxpr) if equation.primitive in primitives.CUSTOM_RULES)
    if all(rule.primitive is p.custom_jvp_call_p and jaxprs.known_function(rule) for rule in rules):
        return None

    def pull_back(*args: Any) -> Any:
        outputs, backward = jax.vjp(lambda *args: jax.core.eval_jaxpr(jaxpr, [], *args), *args)
        return backward(outputs)

    shapes = (jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in jaxpr.invars)
    return jaxprs.fingerprint(jax.make_jaxpr(pull_back)(*shapes))


def _tangent_rules(jaxpr: Jaxpr) -> Hashable:
    """What each `custom_jvp` rule computes. A function of JAX's, such as `jnp.sign`, may have a user's rule."""

    def traced_rule(equation: JaxprEqn) -> Any:
        no_zeros = [False] * (len(equation.invars) - equation.params["num_consts"])
        return equation.params["jvp_jaxpr_fun"].call_wrapped(*no_zeros)

    rules = (equation for equation in jaxprs.equations(jaxpr) if equation.primitive is p.custom_jvp_call_p)
    return jaxprs.fingerprint(list(map(traced_rule, rules)))
