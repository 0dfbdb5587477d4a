"""Small helpers on arrays and pytrees."""

import math

import jax
import jax.numpy as jnp


def ratio(numerator: jax.Array, denominator: jax.Array, otherwise: jax.Array | float = 0.0) -> jax.Array:
    """The quotient where the denominator is positive."""
    return jnp.where(denominator > 0, numerator / denominator, otherwise)


def finite_part(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def select[Tree](condition: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over a pytree, for a scalar condition."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def take[Tree](tree: Tree, index: object) -> Tree:
    """These rows of every array in a pytree."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def power_of_two(least: float) -> int:
    """Rounding sizes up lets calls of different sizes share compiled programs."""
    return 1 << max(math.ceil(least) - 1, 0).bit_length()
