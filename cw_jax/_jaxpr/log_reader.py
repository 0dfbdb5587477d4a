"""Following a model's last operations backward from its output, and doing them again in the `log_domain`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as p
from jax.scipy.special import log_ndtr

from cw_jax._jaxpr import jaxprs, primitives
from cw_jax._jaxpr.graph import Node
from cw_jax._jaxpr.log_domain import NEGLIGIBLE, Bounded, others
from cw_jax._jaxpr.marks import borrowing_gradient

# The logarithm of the share of its range that each has covered, and its lower bound. The upper one is 1.
SIGMOIDS: dict[Any, tuple[Callable[[jax.Array], jax.Array], float]] = {
    p.logistic_p: (jax.nn.log_sigmoid, 0),
    p.tanh_p: (lambda z: jax.nn.log_sigmoid(2 * z), -1),
    p.erf_p: (lambda z: log_ndtr(2**0.5 * z), -1),
}
POWERS = {p.sqrt_p: 0.5, p.square_p: 2}
UNCHANGED = (p.convert_element_type_p, p.reduce_precision_p, p.name_p, p.sharding_constraint_p, p.stop_gradient_p)
ONE = Node.constant(np.float32(1))


class Unreadable(Exception):
    """The value is not built from exponentials in a way that can be followed."""


class LogReader:
    def __init__(self) -> None:
        self.read = functools.cache(self._read)
        self.followed: list[Node] = []
        self.normalised = False  # Some value was divided by a sum of which it is a term.
        self.clipped = 0.0  # The most that was cut off the range of a value.

    def _read(self, node: Node) -> Bounded:
        if not node.varies:
            return Bounded.fixed(_known(node))
        self.followed.append(node)
        if node.operation not in RULES:
            raise Unreadable
        return RULES[node.operation](self, node, *node.inputs)

    def logarithm(self, node: Node) -> jax.Array:
        if (logarithm := self.read(node).logarithm()) is None:
            raise Unreadable
        return logarithm

    def sigmoid(self, node: Node, z: Node) -> Bounded:
        (log_share, low), value = SIGMOIDS[node.operation], wide(z.value)
        share = Bounded(np.zeros(node.shape), np.ones(node.shape), log_share(value), log_share(-value))
        return share.times(1 - low).plus(Bounded.fixed(np.array(low)))

    def exp(self, node: Node, z: Node) -> Bounded:
        if (undone := exponential(z)).operation is not p.exp_p:
            with contextlib.suppress(Unreadable):
                if np.isfinite(LogReader().read(undone).high).all():
                    return self.read(undone)
        return Bounded.positive(wide(z.value))

    def product(self, node: Node, a: Node, b: Node) -> Bounded:
        if a.varies and b.varies:
            return Bounded.positive(self.logarithm(a) + self.logarithm(b))
        return self.read(a).times(_known(b)) if a.varies else self.read(b).times(_known(a))

    def quotient(self, node: Node, a: Node, b: Node) -> Bounded:
        if not b.varies:
            return self.read(a).times(1 / _known(b))
        if not a.varies and ((divisor := self.read(b)).low > NEGLIGIBLE).all() and np.isinf(divisor.high).all():
            return Bounded.share(jnp.log(divisor.low), divisor.above).times(_known(a) / divisor.low)
        total = _unguarded(b)
        if total.operation is p.reduce_sum_p and total.inputs[0].same_as(a) and len(axes := _axes(total)) == 1:
            self.normalised = True
            return Bounded.share(self.logarithm(a), others(self.logarithm(a), axes[0]))
        for term, rest in itertools.permutations(total.inputs) if total.operation is p.add_p else ():
            if term.same_as(a):
                return Bounded.share(self.logarithm(a), self.logarithm(rest))
        return Bounded.positive(self.logarithm(a) - self.logarithm(b))

    def power(self, node: Node, base: Node, exponent: Node | None = None) -> Bounded:
        power = _known(exponent) if exponent else POWERS.get(node.operation) or node.equation.params["y"]
        if np.all(power == -1):
            return self.quotient(node, ONE, base)
        return Bounded.positive(power * self.logarithm(base))

    def guard(self, node: Node, *operands: Node) -> Bounded:
        """Clipping just inside the bounds, which only keeps a logarithm finite."""
        value, *limits = sorted(operands, key=lambda operand: not operand.varies)
        bounded = self.read(value)
        for limit in limits:
            self.clipped = max(self.clipped, np.fmin(*(np.abs(_known(limit) - end) for end in bounded[:2])).max())
        if self.clipped > NEGLIGIBLE:
            raise Unreadable
        return bounded

    def borrowed(self, node: Node, value: Node, lender: Node) -> Bounded:
        own, lent = self.read(value), self.read(lender)
        return Bounded(own.low, own.high, *map(borrowing_gradient, own[2:], lent[2:]))

    def weighted_sum(self, node: Node, a: Node, b: Node) -> Bounded:
        (contracted, batched), parts = node.equation.params["dimension_numbers"], []
        free = [len(operand.shape) - len(contracted[0]) - len(batched[0]) for operand in (a, b)]
        # Both get the axes (batch, free in a, free in b, contracted).
        for operand, inner, outer, other in zip((a, b), contracted, batched, (1, 0), strict=True):
            order = (*outer, *(axis for axis in range(len(operand.shape)) if axis not in (*outer, *inner)), *inner)
            added = tuple(len(outer) + other * free[0] + axis for axis in range(free[other]))
            parts.append(Bounded._make(part.transpose(order)[_with_axes(added)] for part in self.read(operand)))
        if a.varies and b.varies:
            if not all((np.abs(part.low) <= NEGLIGIBLE).all() for part in parts):
                raise Unreadable
            terms = Bounded.positive(parts[0].above + parts[1].above)
        else:
            terms = parts[b.varies].times(parts[a.varies].low)
        return terms.summed(tuple(range(-len(contracted[0]), 0)))

    def moved(self, node: Node, *operands: Node) -> Bounded:
        moving = operands[primitives.MOVES[node.operation]]

        def field(index: int, dtype: Any, other: Callable[[Node], Any]) -> list[Any]:
            return [self.read(each)[index].astype(dtype) if each in moving else other(each) for each in operands]

        dtype = jnp.result_type(*(self.read(operand).above for operand in moving))
        bounds = (node.computed_now(field(index, np.float32, _known)) for index in (0, 1))
        logarithms = (jaxprs.bind(node.equation, field(index, dtype, _known))[node.index] for index in (2, 3))
        return Bounded._make([*bounds, *logarithms])


RULES: dict[Any, Callable[..., Bounded]] = {
    **dict.fromkeys(primitives.MOVES, LogReader.moved),
    **dict.fromkeys(UNCHANGED, lambda reader, node, a: reader.read(a)),
    **dict.fromkeys(SIGMOIDS, LogReader.sigmoid),
    **dict.fromkeys((*POWERS, p.pow_p, p.integer_pow_p), LogReader.power),
    **dict.fromkeys((p.max_p, p.min_p, p.clamp_p), LogReader.guard),
    p.exp_p: LogReader.exp,
    p.neg_p: lambda reader, node, a: reader.read(a).times(-1),
    p.add_p: lambda reader, node, a, b: reader.read(a).plus(reader.read(b)),
    p.sub_p: lambda reader, node, a, b: reader.read(a).plus(reader.read(b).times(-1)),
    p.mul_p: LogReader.product,
    p.div_p: LogReader.quotient,
    p.reduce_sum_p: lambda reader, node, a: reader.read(a).summed(_axes(node)),
    p.dot_general_p: LogReader.weighted_sum,
    "borrowing_gradient": LogReader.borrowed,
}


def exponential(node: Node) -> Node:
    """A node for exp(node), in which logarithms are undone."""
    operation, inputs = node.operation, node.inputs
    if not node.varies and (value := node.known()) is not None:
        return Node.constant(np.exp(np.minimum(value, 80)))
    if operation is p.log_p:
        return inputs[0]
    if operation is p.log1p_p:
        return Node(p.add_p, [ONE, *inputs], node.shape)
    if operation is p.neg_p:
        return Node(p.div_p, [ONE, exponential(inputs[0])], node.shape)
    if operation == "logaddexp":
        return Node(p.add_p, list(map(exponential, inputs)), node.shape)
    if operation is p.sub_p and (divisor := exponential(inputs[1])).unshaped().operation is not p.exp_p:
        return Node(p.div_p, [exponential(inputs[0]), divisor], node.shape)
    if operation in (*primitives.MOVES, p.convert_element_type_p):
        moving = inputs[primitives.MOVES.get(operation, slice(None))]
        return dataclasses.replace(node, inputs=[exponential(each) if each in moving else each for each in inputs])
    return Node(p.exp_p, [node], node.shape)


def wide(value: jax.Array) -> jax.Array:
    return value.astype(jnp.promote_types(value.dtype, jnp.float32))


def _known(node: Node) -> np.ndarray:
    if (value := node.known()) is None:
        raise Unreadable
    return value


def _axes(node: Node) -> tuple[int, ...]:
    return tuple(node.equation.params["axes"])


def _with_axes(added: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(None if axis in added else slice(None) for axis in range(max(added, default=-1) + 1))


def _unguarded(node: Node) -> Node:
    """A divisor without its reshaping, and without its guard against zero."""
    node = node.unshaped()
    if node.operation in (p.add_p, p.max_p) and not node.inputs[1].varies:
        return _unguarded(node.inputs[0]) if np.all(np.abs(_known(node.inputs[1])) <= NEGLIGIBLE) else node
    return node
