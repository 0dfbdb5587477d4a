"""Running a traced model with its own values, but with substitute `slopes`, at any depth of nesting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, primitives
from cw_jax._jaxpr.slopes import (
    COMPARISONS,
    ROUNDINGS,
    SATURATING,
    Varying,
    float_rule,
    is_float,
    plain,
    relaxation_of,
    smoothed_max,
    soft_step,
    with_slope,
)
from cw_jax._jaxpr.tracing import JAX_SOURCE, Program, Traced

CONSTANT, PAST_WEIGHTS = "cw_constant", "a layer of weights"


class Rules(NamedTuple):
    """Scalars that may be traced. None leaves a rule out of the program."""

    steps: Any = None  # 1 for a slope through steps, and 0 for their true gradient.
    smoothing: Any = None  # The width of a kink's slope, relative to the root mean square of its layer.


def constant(x: jax.Array) -> jax.Array:
    """`stop_gradient` that the rules leave alone, so that a user's own substitute stands."""
    return lax.stop_gradient(checkpoint_name(x, CONSTANT))


def with_rules(model: Traced, rules: Rules, x: jax.Array, *others: Any, found: set[str] | None = None) -> Any:
    """`model(x, *others)`. The kinds of operation that got a rule are added to `found`."""
    operands = model.operands((x, *others))
    operands[len(model.numbers)] = Varying(operands[len(model.numbers)])
    outputs = _Interpreter(rules, set() if found is None else found).evaluate(model.program.jaxpr, operands)
    return model.program.output.unflatten(map(plain, outputs))


def substitutes(model: Traced, rules: Rules) -> tuple[str, ...]:
    """The kinds of operation in the model to which these rules apply."""
    return _substitutes(model.program, len(model.numbers), rules)


@functools.lru_cache(maxsize=8)
def _substitutes(program: Program, numbers: int, rules: Rules) -> tuple[str, ...]:
    found: set[str] = set()

    def dry_run(*args: Any) -> None:
        model, x, others = Traced(list(args[:numbers]), program), args[numbers], args[numbers + 1 :]
        outputs, pull_back = jax.vjp(lambda x: _floats(with_rules(model, rules, x, *others, found=found)), x)
        if found - {PAST_WEIGHTS}:
            pull_back(outputs)

    # Most models have none of these, and are spared the dry run.
    if rules.smoothing is None and not any(map(_may_be_step, jaxprs.equations(program.jaxpr))):
        return ()
    try:
        jax.eval_shape(dry_run, *(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in program.jaxpr.invars))
    except (ValueError, NotImplementedError):
        return ()  # A step shields something that JAX cannot differentiate, such as a callback or a while loop.
    return tuple(sorted(found - {PAST_WEIGHTS}))


def _floats(outputs: Any) -> list[jax.Array]:
    return list(filter(is_float, jax.tree.leaves(outputs)))


def _may_be_step(equation: JaxprEqn) -> bool:
    if equation.primitive is p.convert_element_type_p:
        return not jnp.issubdtype(equation.params["new_dtype"], jnp.floating)
    return equation.primitive in (*ROUNDINGS, *COMPARISONS, *SATURATING, p.sign_p, p.stop_gradient_p)


class _Interpreter(NamedTuple):
    rules: Rules
    found: set[str]

    def evaluate(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxprs.pruned(jaxpr), args, self.run)

    def run(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        primitive, values = equation.primitive, list(map(plain, inputs))
        varying = [item for item in inputs if isinstance(item, Varying)]
        if not varying:
            return jaxprs.bind(equation, values)
        if primitive in (*primitives.PRODUCTS, p.reduce_sum_p):
            self.found.add(PAST_WEIGHTS)
        if primitive is p.name_p and equation.params["name"] == CONSTANT:
            return [lax.stop_gradient(values[0])]
        if (outputs := self._through_call(equation, inputs)) is not None:
            return outputs
        if primitive is p.max_p and self.rules.smoothing is not None and len(varying) == 1 and not varying[0].is_peak:
            (floor,) = (item for item in inputs if item is not varying[0])
            if is_float(varying[0].value) and np.ndim(floor) == 0 and np.size(varying[0].value) > 1:
                self.found.add("ReLU")
                return [Varying(smoothed_max(varying[0].value, floor, self.rules.smoothing))]
        outputs = jaxprs.bind(equation, values)
        keeps_peak = primitive in (*primitives.RESHAPES, p.max_p, p.select_n_p, p.is_finite_p, p.stop_gradient_p)
        if primitive is p.reduce_max_p or (keeps_peak and all(item.is_peak for item in varying)):
            return [Varying(output, is_peak=True) for output in outputs]
        if self.rules.steps is None or len(outputs) > 1:
            return list(map(Varying, outputs))
        if not is_float(outputs[0]):
            return [Varying(outputs[0], relaxation_of(equation, inputs))]
        kind, slope = float_rule(equation, inputs)
        if primitive in SATURATING and PAST_WEIGHTS not in self.found:
            # Before any weights, this is a soft threshold on the input, and no ordinary activation.
            kind, slope = "saturation", soft_step(values[0])
        self.found.update([kind] if kind else [])
        return [Varying(outputs[0] if slope is None else with_slope(outputs[0], slope, self.rules.steps))]

    def _through_call(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any] | None:
        """Apply the rules inside an equation that holds others. A user's own derivative rule is left as it is."""
        primitive, inner = equation.primitive, jaxprs.nested(equation)
        if primitive is p.custom_jvp_call_p and self.rules.smoothing is not None:
            source = jaxprs.opened(inner[0]).debug_info
            is_relu = source.func_name == "relu" and (source.func_filename or "").startswith(JAX_SOURCE)
            return self.evaluate(inner[0], inputs) if is_relu else None
        if primitive is p.scan_p:
            return list(map(Varying, self._scan(equation, inputs)))
        if primitive is p.remat_p:
            return list(map(Varying, jax.checkpoint(self._function(inner[0], inputs))(*map(plain, inputs))))
        if primitive is p.cond_p and not equation.params.get("branches_platforms"):
            branches = [self._function(branch, inputs[1:]) for branch in inner]
            return list(map(Varying, lax.switch(plain(inputs[0]), branches, *map(plain, inputs[1:]))))
        return None

    def _function(self, jaxpr: Any, like: Sequence[Any]) -> Callable[..., list[Any]]:
        """On plain arrays, of which those vary that do in `like`."""

        def call(*args: Any) -> list[Any]:
            marked = [Varying(arg) if isinstance(item, Varying) else arg for arg, item in zip(args, like, strict=True)]
            return list(map(plain, self.evaluate(jaxpr, marked)))

        return call

    def _scan(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        (jaxpr,), params = jaxprs.nested(equation), equation.params
        # JAX's versions name the groups of operands differently, but a scanned one always has an axis more.
        body = jaxprs.opened(jaxpr)
        end, carried = (
            sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(*pair, strict=True))
            for pair in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        start, values = end - carried, list(map(plain, inputs))
        call = self._function(jaxpr, [*inputs[:start], *[Varying(None)] * carried, *inputs[end:]])

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = call(*values[:start], *carry, *slices)
            return outputs[:carried], outputs[carried:]

        carry, stacked = lax.scan(
            step, values[start:end], values[end:], params["length"], params["reverse"], params["unroll"]
        )
        return [*carry, *stacked]
