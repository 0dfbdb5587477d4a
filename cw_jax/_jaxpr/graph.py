"""A traced model as a graph of values, which can be read backward from its output."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, marks, primitives
from cw_jax._jaxpr.context import is_traced
from cw_jax._jaxpr.tracing import Traced

COMPARED_DEPTH = 8  # In operations.


@dataclasses.dataclass(eq=False)
class Node:
    operation: Any  # A primitive, or the name of a known function. None for an argument or a number.
    inputs: Sequence["Node"]
    shape: tuple[int, ...]
    value: Any = None
    varies: bool = True
    equation: Any = None
    index: int = 0  # Among the equation's results.

    @classmethod
    def constant(cls, value: Any) -> "Node":
        return cls(None, (), np.shape(value), value, varies=False)

    def known(self) -> np.ndarray | None:
        """The value, unless it depends on the model's arguments or is traced by the user's `jit`."""
        if self.varies or self.equation is None:
            return None if self.varies or is_traced(self.value) else np.asarray(self.value)
        inputs = [node.known() for node in self.inputs]
        return None if any(value is None for value in inputs) else self.computed_now(inputs)

    def computed_now(self, inputs: Sequence[Any]) -> np.ndarray:
        with jax.core.eval_context():
            return np.asarray(jaxprs.bind(self.equation, inputs)[self.index])

    def unshaped(self) -> "Node":
        """What this was before any reshaping, slicing or cast."""
        return self.inputs[0].unshaped() if self.operation in primitives.RESHAPES else self

    def same_as(self, other: "Node", depth: int = COMPARED_DEPTH) -> bool:
        """Whether the two are one value, or plainly computed alike."""
        if self is other or depth == 0:
            return self is other
        if not (self.varies or other.varies):
            mine, theirs = self.known(), other.known()
            return mine is not None and theirs is not None and np.array_equal(mine, theirs)
        if self.operation is None or (self.operation, self.shape) != (other.operation, other.shape):
            return False
        if self.equation and other.equation and self._settings() != other._settings():
            return False
        return all(a.same_as(b, depth - 1) for a, b in zip(self.inputs, other.inputs, strict=False))

    def _settings(self) -> Any:
        return self.index, isinstance(self.operation, str) or jaxprs.fingerprint(list(self.equation.params.items()))


def graph(model: Traced, *args: Any) -> Any:
    """The model's outputs as nodes. Given arguments, the model runs, and each node holds its value."""

    def run(equation: JaxprEqn, operands: list[Any]) -> list[Node]:
        inputs = [item if isinstance(item, Node) else Node.constant(item) for item in operands]
        values = jaxprs.bind(equation, [node.value for node in inputs]) if args else [None] * len(equation.outvars)
        operation, varies = jaxprs.known_function(equation) or equation.primitive, any(node.varies for node in inputs)
        return [
            Node(operation, inputs, getattr(output.aval, "shape", ()), value, varies, equation, index)
            for index, (output, value) in enumerate(zip(equation.outvars, values, strict=True))
        ]

    count = len(model.numbers)
    values = model.operands(args) if args else [*model.numbers, *[None] * len(model.arguments)]
    arguments = (Node(None, (), v.aval.shape, value) for v, value in zip(model.arguments, values[count:], strict=True))
    leaves = [*map(Node.constant, values[:count]), *arguments]
    outputs = jaxprs.evaluate(model.program.jaxpr, leaves, run, (primitives.JIT, primitives.REMAT))
    return model.program.output.unflatten(outputs)


def after_last_weights(output: Node) -> Iterator[JaxprEqn]:
    """The equations between a model's last layers of weights and this output."""
    waiting, seen = [output], {output}
    while waiting:
        node = waiting.pop()
        if not (node.varies and node.equation) or _is_layer(node):
            continue
        yield from jaxprs.within(node.equation)
        floats = (
            source
            for source, atom in zip(node.inputs, node.equation.invars, strict=True)
            if jnp.issubdtype(atom.aval.dtype, jnp.floating)
        )
        waiting += [source for source in dict.fromkeys(floats) if source not in seen]
        seen.update(waiting)


def _is_layer(node: Node) -> bool:
    """A product with weights that are never negative may only average an ensemble, or merge classes."""
    if node.operation is not p.dot_general_p:
        return node.operation in primitives.PRODUCTS or marks.of(node.equation) == marks.LOGITS
    factors = [source.unshaped() for source in node.inputs]
    weights = next((source for source in factors if not source.varies), None)
    if weights is None:
        return not any(source.operation is p.div_p for source in factors)  # A gate's softmax weighs its experts.
    if weights.equation or (values := weights.known()) is None:
        return len(weights.shape) > 1
    return bool((values < 0).any())
