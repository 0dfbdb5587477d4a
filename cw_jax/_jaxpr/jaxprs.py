"""Reading and editing jaxprs, at every depth of nesting."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

from cw_jax._jaxpr.primitives import CUSTOM_RULES, JIT

KNOWN_SOURCES = (str(Path(jax.__file__).parent / "_src"), str(Path(__file__).parent))


def opened(jaxpr: Any) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def nested(equation: JaxprEqn) -> list[Any]:
    """The jaxprs that an equation runs: a jitted function, a loop's body, a cond's branches."""
    values = (item for value in equation.params.values() for item in (value if type(value) is tuple else [value]))
    return [value for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]


def known_function(equation: JaxprEqn) -> str | None:
    """The name of the function that an equation calls, if it is JAX's or this package's, such as "relu"."""
    if equation.primitive not in (JIT, *CUSTOM_RULES):
        return None
    source = opened(nested(equation)[0]).debug_info
    return source.func_name if (source.func_filename or "").startswith(KNOWN_SOURCES) else None


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield from within(equation)


def within(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, and all those that it runs."""
    yield equation
    for inner in nested(equation):
        yield from equations(inner)


def edited(jaxpr: Any, edit: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """The jaxpr with `edit` applied to each equation. Parts that do not change keep their identity."""

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(visit, value))
        return edited(value, edit) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    def visit_equation(equation: JaxprEqn) -> JaxprEqn:
        if before := nested(equation):
            after = equation.replace(params={name: visit(value) for name, value in equation.params.items()})
            if any(old is not new for old, new in zip(before, nested(after), strict=True)):
                equation = after
        return edit(equation)

    new_equations = [visit_equation(equation) for equation in jaxpr.eqns]
    if all(old is new for old, new in zip(jaxpr.eqns, new_equations, strict=True)):
        return jaxpr
    body = opened(jaxpr).replace(eqns=new_equations)
    return jaxpr.replace(jaxpr=body) if isinstance(jaxpr, ClosedJaxpr) else body


def bind(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Run one equation."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def evaluate(
    jaxpr: Any,
    args: Sequence[Any],
    run: Callable[[JaxprEqn, list[Any]], list[Any]] = bind,
    through: tuple[Primitive, ...] = (JIT,),
) -> list[Any]:
    """Pass each equation to `run`, looking `through` calls so that the enclosing trace sees their constants."""
    body = opened(jaxpr)
    values = dict(zip([*body.constvars, *body.invars], [*getattr(jaxpr, "consts", ()), *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in body.eqns:
        inputs, is_call = read(equation.invars), equation.primitive in through
        outputs = evaluate(nested(equation)[0], inputs, run, through) if is_call else run(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(body.outvars)


def pruned(jaxpr: Any) -> Any:
    """Without the equations whose results are never used."""
    body, kept = opened(jaxpr), []
    needed = set(map(id, body.outvars))
    for equation in reversed(body.eqns):
        if equation.effects or any(id(output) in needed for output in equation.outvars):
            needed.update(map(id, equation.invars))
            kept.append(equation)
    body = body.replace(eqns=kept[::-1])
    return body if jaxpr is opened(jaxpr) else jaxpr.replace(jaxpr=body)


def dependents(jaxpr: Jaxpr, source: Var) -> set[int]:
    """The ids of the variables that are computed from `source`."""
    found = {id(source)}
    for equation in jaxpr.eqns:
        if any(id(atom) in found for atom in equation.invars):
            found.update(map(id, equation.outvars))
    return found


def fingerprint(value: Any) -> Hashable:
    """A key that is equal for two jaxprs (or equation parameters) only if they compute the same thing."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _jaxpr_fingerprint(opened(value)), fingerprint(tuple(getattr(value, "consts", ())))
    if type(value) in (tuple, list):
        return tuple(map(fingerprint, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return fingerprint(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.sha1(array.tobytes()).digest()
    return value if isinstance(value, Hashable) else object()


def _jaxpr_fingerprint(jaxpr: Jaxpr) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {variable: number for number, variable in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return fingerprint(np.asarray(atom.val, atom.aval.dtype))
        return numbers.setdefault(atom, len(numbers))

    def describe(equation: JaxprEqn) -> Hashable:
        # Derivative rules are new closures at each trace; `Traced` compares what they compute instead.
        params = nested(equation) if equation.primitive in CUSTOM_RULES else list(equation.params.items())
        return equation.primitive, fingerprint(params), tuple(map(name, [*equation.invars, *equation.outvars]))

    shapes = tuple(variable.aval for variable in inputs)
    return shapes, tuple(map(describe, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
