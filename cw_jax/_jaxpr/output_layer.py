"""Whether a model's last operations turn logits into probabilities, and if so, the logits."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as p

from cw_jax._jaxpr import primitives
from cw_jax._jaxpr.graph import Node, after_last_weights
from cw_jax._jaxpr.log_domain import NEGLIGIBLE
from cw_jax._jaxpr.log_reader import LogReader, Unreadable, exponential, wide

TOTALS = (1, 100)  # Probabilities and percentages.


class OutputLayer(NamedTuple):
    """What the operations after the last weights could do."""

    squashes: bool  # Squeeze a logit into [0, 1].
    takes_logarithm: bool

    @classmethod
    def of(cls, output: Node) -> "OutputLayer":
        used = {equation.primitive for equation in after_last_weights(output)}
        takes_logarithm = bool(used & {*primitives.LOGARITHMS})
        # A log-softmax over several classes is as good as the logits.
        shifted = takes_logarithm and output.shape[1] > 1 and output.unshaped().operation is p.sub_p
        return cls(not shifted and bool(used & {*primitives.SQUASHING, *primitives.callbacks()}), takes_logarithm)


class Recovered(NamedTuple):
    logits: jax.Array
    half: Any  # The output that stands for a probability of 0.5.
    independent: Any  # Each output has a sigmoid of its own, so several can round to 1, or all to 0.
    spacing: float  # Of the coarsest float type in which the probabilities are computed.
    least: float  # The least probability that can be told from 0.


def recover(output: Node, takes_logarithm: bool) -> Recovered | None:
    """None if the outputs are bounded, but no probabilities. Raises `Unreadable` if the trace does not tell."""
    if takes_logarithm:
        with contextlib.suppress(Unreadable):
            if recovered := _recover(exponential(output), output):
                return recovered._replace(half=np.log(recovered.half))
    return _recover(output, output)


def _recover(node: Node, output: Node) -> Recovered | None:
    reader, classes = LogReader(), node.shape[1]
    bounded = reader.read(node)
    low, high, used = bounded.low, bounded.high, {each.operation for each in reader.followed}
    total = next((total for total in TOTALS if bounded.spans(total)), None)
    if total is None:
        # Without a known total, only the order of several outputs can be trusted.
        shares = reader.normalised or (np.isinf(high).any() and (node is output or p.div_p in used))
        if low.min() < -NEGLIGIBLE or not (shares or high.max() <= 1 + NEGLIGIBLE):
            return None
        if not shares or classes == 1 or np.ptp(low) > 0:
            raise Unreadable
    # Two joined outputs are a probability and its complement.
    paired = classes == 2 and bool(used & {*primitives.JOINS})
    independent = total is not None and classes > 1 and not (reader.normalised or paired)
    logits = bounded.above - bounded.below if independent or classes == 1 else _before_softmax(node, reader)

    types = [jnp.finfo(each.value.dtype) for each in (output, *reader.followed) if each.value is not None]
    spacing, least = max(float(kind.eps) for kind in types), max(float(kind.tiny) for kind in types)
    # A guard against log(0) blurs the smallest probabilities, as a subtraction does, and may move the boundary.
    least = max(least, spacing * (1 if used & {p.tanh_p, p.erf_p, p.sub_p} else low.max()), reader.clipped)
    if total is not None:
        spacing += (np.abs(low + high - total).max() if classes == 1 else classes * np.ptp(low)) / total
    return Recovered(logits, (total or 1) / 2, independent, float(spacing), float(least))


def _before_softmax(node: Node, reader: LogReader) -> jax.Array:
    """The logarithms, if possible without the shift that normalises them, which would change a saliency map."""
    while node.operation in (p.reshape_p, p.convert_element_type_p) and node.inputs[0].shape == node.shape:
        node = node.inputs[0]
    if node.operation is p.div_p and node.inputs[0].operation is p.exp_p:
        powers, divisor = node.inputs
        if powers.shape == node.shape and divisor.shape[1:] == (1,):
            return wide(powers.inputs[0].value)
    return reader.read(node).above
