"""Applying the rule for a step to an equation's result, and keeping track of what later rules need to know."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import indexing, jaxprs, marks, primitives, steps
from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.graph import graph
from cw_jax._jaxpr.slopes import with_slope
from cw_jax._jaxpr.tracing import Traced
from cw_jax._jaxpr.varying import History, Varying, is_float, is_relaxed, is_scalar, is_varying_float, largest, plain

AFFINE = (*primitives.MOVES, p.convert_element_type_p, p.name_p, p.add_p, p.sub_p, p.neg_p, p.mul_p, p.div_p)
KEEP_GAIN = (*AFFINE, p.abs_p, p.max_p, p.min_p)
# Any other rule only passes a slope on, or needs one of these beside it.
NO_STEP_ALONE = {*steps.LINEAR, p.select_n_p, p.gather_p, p.scatter_p, p.scatter_add_p} - {p.min_p, p.clamp_p}


def may_be_step(equation: JaxprEqn) -> bool:
    if equation.primitive is p.convert_element_type_p:
        return not is_float(equation.outvars[0].aval)
    return equation.primitive in steps.RULES and equation.primitive not in NO_STEP_ALONE


def final_sigmoid(model: Traced) -> JaxprEqn | None:
    """The tanh or sigmoid that the model's outputs come from, if they are only scaled and moved after it."""
    node = jax.tree.leaves(graph(model))[0]
    while getattr(node, "operation", None) in AFFINE and len(sources := [n for n in node.inputs if n.varies]) == 1:
        (node,) = sources
    return node.equation if getattr(node, "operation", None) in steps.SIGMOIDS else None


def rule_for(equation: JaxprEqn, final_sigmoid: JaxprEqn | None) -> steps.Rule | None:
    rule = steps.RULES.get(jaxprs.known_function(equation) or equation.primitive)
    if not rule or len(equation.outvars) > 1:
        return None
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    if not all(any(jnp.issubdtype(atom.aval.dtype, kind) for kind in kinds) for atom in equation.invars):
        return None
    return steps.saturated_output if equation is final_sigmoid else rule


def constants(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Results that do not depend on the input. Scalars are computed at once if they can be, for the rules to read."""
    if is_traced(inputs) or equation.effects or any(output.aval.shape for output in equation.outvars):
        return jaxprs.bind(equation, inputs)
    with jax.core.eval_context():
        return jax.device_get(jaxprs.bind(equation, inputs))


def substituted(
    equation: JaxprEqn, inputs: list[Any], output: Varying, weight: Any, rule: steps.Rule | None
) -> Varying:
    """The output with its history, and with the slope that `rule` gives it."""
    carriers = [item for item in inputs if is_varying_float(item) or is_relaxed(item)]
    history = _history(equation, inputs, list(filter(is_varying_float, inputs)))
    output = output._replace(history=history, sides=_sides(equation, inputs))
    if not (rule and carriers) or history.lending or (found := rule(equation, output.value, *inputs)) is None:
        return output
    if not is_traced(found.applies) and not found.applies:
        # Of a `where`, the cases still count, but not the test.
        if is_float(output.value):
            return output
        carriers = [item for item in carriers if item is not inputs[0]]
    history = _history(equation, inputs, carriers)
    output = output._replace(history=history._replace(steps=history.steps.union(filter(None, [found.kind]))))
    if not is_float(output.value):
        return output._replace(relaxation=found.value, choice=indexing.choice_of(equation, inputs))
    value = with_slope(output.value, found.value, weight * found.applies)
    return output._replace(value=value, sides=())


def shielded(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Operands without their substitute slopes, for what JAX cannot differentiate, such as a callback."""
    runs_code = equation.primitive in primitives.callbacks() or jaxprs.nested(equation)
    in_doubt = runs_code and not jaxprs.known_function(equation) and History.of(inputs).steps
    if not in_doubt or _differentiable(equation, inputs):
        return inputs
    return [Varying(jax.lax.stop_gradient(item.value)) if isinstance(item, Varying) else item for item in inputs]


def _differentiable(equation: JaxprEqn, inputs: list[Any]) -> bool:
    varying = {i: item.value for i, item in enumerate(inputs) if is_varying_float(item)}

    def floats(varying: dict[int, jax.Array]) -> list[jax.Array]:
        return list(filter(is_float, jaxprs.bind(equation, [varying.get(i, plain(x)) for i, x in enumerate(inputs)])))

    def pull_back(varying: dict[int, jax.Array]) -> Any:
        outputs, backward = jax.vjp(floats, varying)
        return backward(outputs)

    try:
        jax.eval_shape(pull_back, varying)
    except (ValueError, NotImplementedError):
        return False
    return True


def _history(equation: JaxprEqn, inputs: list[Any], carriers: list[Varying]) -> History:
    primitive, history = equation.primitive, History.of(carriers)
    weighs = any(part.primitive in (*primitives.PRODUCTS, p.reduce_sum_p) for part in jaxprs.within(equation))
    gain = history.gain if primitive in KEEP_GAIN else 1.0
    if primitive in (p.mul_p, p.div_p):
        factor = inputs[1] if isinstance(inputs[0], Varying) or primitive is p.div_p else inputs[0]
        if isinstance(factor, Varying):
            gain = 1.0
        elif is_scalar(factor):
            size = jnp.abs(factor).astype(jnp.float32) if is_traced(factor) else abs(float(factor))
            gain = largest(1.0, gain * size if primitive is p.mul_p else gain / (size + 1e-30))
    lending = history.lending and jaxprs.known_function(equation) != "borrowing_gradient"
    return History(history.steps, history.past_weights or weighs, lending or marks.of(equation) == marks.LENDER, gain)


def _sides(equation: JaxprEqn, inputs: list[Any]) -> tuple[Any, ...]:
    if equation.primitive in steps.COMPARISONS:
        return tuple(inputs)
    if equation.primitive in (p.max_p, p.min_p) and any(map(is_scalar, inputs)):
        return (*sorted(inputs, key=is_scalar), equation.primitive)
    return inputs[0].sides if equation.primitive is p.broadcast_in_dim_p and inputs[0].value.dtype == bool else ()
