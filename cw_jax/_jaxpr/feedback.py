"""Whether a traced model's outputs come only from black boxes, which have no gradient."""

from typing import Any, Literal

import jax

from cw_jax._jaxpr import jaxprs, marks, primitives
from cw_jax._jaxpr.tracing import Traced

Feedback = Literal["gradients", "scores", "labels"]

RICHEST_FIRST: tuple[Feedback, ...] = ("gradients", "scores", "labels")
MARK = "cw_black_box_"


def declare(logits: jax.Array, feedback: Feedback) -> jax.Array:
    """Mark the output of a black box, so that it is recognised inside any wrapper."""
    return marks.noting(logits, MARK, feedback)


def feedback_of(model: Traced) -> Feedback:
    """The richest feedback on any path from the input to the logits."""
    jaxpr = model.program.jaxpr
    found = _carried(jaxpr, [{"gradients"} if atom is model.arguments[0] else set() for atom in jaxpr.invars])[0]
    return next((feedback for feedback in RICHEST_FIRST if feedback in found), "gradients")


def _carried(jaxpr: Any, inputs: list[set[str]]) -> list[set[str]]:
    """For each output, the kinds of feedback that reach it."""
    kinds = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        given = [kinds.get(id(atom), set()) for atom in equation.invars]
        if equation.primitive in (primitives.JIT, primitives.REMAT):
            outputs = _carried(jaxprs.opened(jaxprs.nested(equation)[0]), given)
        else:
            declared = set(marks.notes(jaxprs.within(equation), MARK))
            # A user's own derivative rule gives a gradient to whatever it holds.
            hides = declared and equation.primitive not in primitives.CUSTOM_RULES
            outputs = [declared if hides else set().union(*given)] * len(equation.outvars)
        kinds.update(zip(map(id, equation.outvars), outputs, strict=True))
    return [kinds.get(id(atom), set()) for atom in jaxpr.outvars]
