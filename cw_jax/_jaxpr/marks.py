"""Notes that a wrapper leaves in a model's trace. None of them changes a value."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

CONSTANT, LENDER, LOGITS, SUBSTITUTE = "cw_constant", "cw_lender", "cw_logits", "cw_substitute"
# Kinds of note: how a model from another framework is run; and, if by a callback, its device and its activations.
FRAMEWORK, HOST = "cw_framework: ", "cw_host: "


def constant(x: jax.Array) -> jax.Array:
    """`stop_gradient` that the gradient rules leave alone, so that a user's own substitute stands."""
    return jax.lax.stop_gradient(checkpoint_name(x, CONSTANT))


def lending(x: jax.Array) -> jax.Array:
    """From here to `borrowing_gradient`, the gradient is the user's own choice."""
    return checkpoint_name(x, LENDER)


@jax.custom_jvp
def borrowing_gradient(value: jax.Array, lender: jax.Array) -> jax.Array:
    return value


@borrowing_gradient.defjvp
def _borrowed(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    value, lender = primals
    return value, jnp.where(jnp.isfinite(lender), tangents[1], 0).astype(value.dtype)


def as_logits(x: jax.Array) -> jax.Array:
    """For the output of a callback, which could otherwise be a probability."""
    return checkpoint_name(x, LOGITS)


def asking_for_substitutes(x: jax.Array) -> jax.Array:
    return checkpoint_name(x, SUBSTITUTE)


def noting(x: jax.Array, kind: str, text: str) -> jax.Array:
    return checkpoint_name(x, kind + text)


def notes(equations: Iterable[JaxprEqn], kind: str) -> list[str]:
    return [name.removeprefix(kind) for name in filter(None, map(of, equations)) if name.startswith(kind)]


def of(equation: JaxprEqn) -> str | None:
    return equation.params["name"] if equation.primitive is p.name_p else None
