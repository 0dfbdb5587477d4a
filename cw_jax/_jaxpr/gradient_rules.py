"""Running a traced model with its own values, but with substitute `slopes`, at any depth of nesting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, marks, primitives, step_tracking
from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.slopes import smoothed_max
from cw_jax._jaxpr.tracing import Program, Traced, trace
from cw_jax._jaxpr.varying import History, Varying, is_float, is_varying_float, plain


class Rules(NamedTuple):
    """Scalars that may be traced. None leaves a rule out of the program."""

    steps: Any = None  # 1 for a slope through steps, and 0 for their true gradient.
    smoothing: Any = None  # The width of a kink's slope, relative to a typical activation in its layer.


def with_rules(model: Traced, rules: Rules, x: jax.Array, *others: Any, found: set[str] | None = None) -> Any:
    """`model(x, *others)`. The kinds of operation that got a rule are added to `found`."""
    operands, found = model.operands((x, *others)), set() if found is None else found
    operands[len(model.numbers)] = Varying(operands[len(model.numbers)])
    interpreter = _Interpreter(rules, found, step_tracking.final_sigmoid(model))
    outputs = interpreter.evaluate(model.program.jaxpr, operands)
    found.update(History.of(filter(is_varying_float, outputs)).steps)
    return model.program.output.unflatten(map(plain, outputs))


def substitutes(model: Traced, rules: Rules) -> tuple[str, ...]:
    """The kinds of operation in the model to which these rules apply, unless it has their slopes built in."""
    # Whether a function is steep depends on the scalars around it.
    scalars = tuple(np.asarray(number).item() if _is_known_scalar(number) else None for number in model.numbers)
    return _substitutes(model.program, scalars, rules._replace(steps=None) if _asks(model) else rules)


def with_asked_substitutes(model: Traced) -> Traced:
    """The model with the slopes of its steps built in, if the user has asked for that."""
    if not _asks(model):
        return model
    found: set[str] = set()
    traced = trace(functools.partial(with_rules, model, Rules(steps=1.0), found=found), *model.argument_shapes)
    return traced.noting(*model.program.substitutions, *sorted(found)) if found else model


def _asks(model: Traced) -> bool:
    return marks.SUBSTITUTE in map(marks.of, jaxprs.equations(model.program.jaxpr))


def _is_known_scalar(number: Any) -> bool:
    return np.ndim(number) == 0 and not is_traced(number) and jax.dtypes.issubdtype(number.dtype, np.number)


@functools.lru_cache(maxsize=8)
def _substitutes(program: Program, scalars: tuple[Any, ...], rules: Rules) -> tuple[str, ...]:
    found: set[str] = set()

    def dry_run(*args: Any) -> None:
        numbers = [arg if known is None else arg.dtype.type(known) for arg, known in zip(args, scalars, strict=False)]
        with_rules(Traced(numbers, program), rules, *args[len(numbers) :], found=found)

    # Most models have none of these, and are spared the dry run.
    has_steps = rules.steps is not None and any(map(step_tracking.may_be_step, jaxprs.equations(program.jaxpr)))
    if has_steps or rules.smoothing is not None:
        jax.eval_shape(dry_run, *(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in program.jaxpr.invars))
    return tuple(sorted(found))


class _Interpreter(NamedTuple):
    rules: Rules
    found: set[str]
    final_sigmoid: JaxprEqn | None

    def evaluate(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxprs.pruned(jaxpr), args, self.run, through=())

    def run(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        with_steps = self.rules.steps is not None
        if not any(isinstance(item, Varying) for item in inputs):
            return step_tracking.constants(equation, inputs) if with_steps else jaxprs.bind(equation, inputs)
        if marks.of(equation) == marks.CONSTANT:
            return [lax.stop_gradient(plain(inputs[0]))]
        rule = step_tracking.rule_for(equation, self.final_sigmoid) if with_steps else None
        if not rule and (called := self._through_call(equation, inputs)) is not None:
            return called
        if not with_steps:
            return self._outputs(equation, inputs)
        inputs = step_tracking.shielded(equation, inputs)
        outputs = self._outputs(equation, inputs)
        return [step_tracking.substituted(equation, inputs, output, self.rules.steps, rule) for output in outputs]

    def _outputs(self, equation: JaxprEqn, inputs: list[Any]) -> list[Varying]:
        primitive, values = equation.primitive, list(map(plain, inputs))
        varying = [item for item in inputs if isinstance(item, Varying)]
        if primitive is p.max_p and self.rules.smoothing is not None and len(varying) == 1 and not varying[0].is_peak:
            (floor,) = (item for item in inputs if item is not varying[0])
            if is_float(varying[0].value) and np.ndim(floor) == 0 and np.size(varying[0].value) > 1:
                self.found.add("ReLU")
                return [Varying(smoothed_max(varying[0].value, floor, self.rules.smoothing))]
        outputs = jaxprs.bind(equation, values)
        keeps_peak = primitive in (*primitives.RESHAPES, p.max_p, p.select_n_p, p.is_finite_p, p.stop_gradient_p)
        is_peak = primitive is p.reduce_max_p or (keeps_peak and all(item.is_peak for item in varying))
        return [Varying(output, is_peak=is_peak) for output in outputs]

    def _through_call(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any] | None:
        """Apply the rules inside an equation that holds others. A user's own derivative rule is left as it is."""
        primitive, inner = equation.primitive, jaxprs.nested(equation)
        if primitive is p.custom_jvp_call_p and self.rules.smoothing is not None:
            return self.evaluate(inner[0], inputs) if jaxprs.known_function(equation) == "relu" else None
        if primitive is primitives.JIT:
            return self.evaluate(inner[0], inputs)
        results: list[Varying] = []
        if primitive is p.scan_p:
            outputs = self._scan(equation, inputs, results)
        elif primitive is p.remat_p:
            outputs = jax.checkpoint(self._function(inner[0], inputs, results))(*map(plain, inputs))
        elif primitive is p.cond_p and not equation.params.get("branches_platforms"):
            branches = [self._function(branch, inputs[1:], results) for branch in inner]
            outputs = lax.switch(plain(inputs[0]), branches, *map(plain, inputs[1:]))
        else:
            return None
        # In a loop, any result may feed any other.
        history = History.of(filter(is_varying_float, results))
        return [Varying(output, history) for output in outputs]

    def _function(self, jaxpr: Any, like: Sequence[Any], results: list[Varying]) -> Callable[..., list[Any]]:
        """On plain arrays, of which those vary that do in `like`. What is known of its outputs goes to `results`."""

        def marked(arg: Any, item: Any) -> Any:
            if isinstance(item, Varying):
                return Varying(arg, item.history)
            return item if np.ndim(item) == 0 else arg  # A scalar stays known.

        def call(*args: Any) -> list[Any]:
            outputs = self.evaluate(jaxpr, list(map(marked, args, like)))
            varying = (item for item in outputs if isinstance(item, Varying))
            results.extend(item._replace(history=item.history._replace(gain=1.0)) for item in varying)
            return list(map(plain, outputs))

        return call

    def _scan(self, equation: JaxprEqn, inputs: list[Any], results: list[Varying]) -> list[Any]:
        (jaxpr,), params = jaxprs.nested(equation), equation.params
        # JAX's versions name the groups of operands differently, but a scanned one always has an axis more.
        body = jaxprs.opened(jaxpr)
        end, carried = (
            sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(*pair, strict=True))
            for pair in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        start, values = end - carried, list(map(plain, inputs))
        history = History.of(inputs)
        carries = (item if isinstance(item, Varying) else Varying(item, history) for item in inputs[start:end])
        call = self._function(jaxpr, [*inputs[:start], *carries, *inputs[end:]], results)

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = call(*values[:start], *carry, *slices)
            return outputs[:carried], outputs[carried:]

        carry, stacked = lax.scan(
            step, values[start:end], values[end:], params["length"], params["reverse"], params["unroll"]
        )
        return [*carry, *stacked]
