"""Goals that are met once enough of their conditions hold."""

import jax
import jax.numpy as jnp

from cw_jax.goals.classes import Goal


class BeyondClasses(Goal):
    """To objectives and baselines, such a goal is a contest between two classes: met, and not met."""

    def is_correct(self, logits: jax.Array) -> jax.Array:
        return (self.margin(logits) <= 0) & ~jnp.isnan(logits).any()

    def rival_count(self, output_shape: tuple[int, ...]) -> int:
        return 1

    def rivals(self, logits: jax.Array, count: int) -> jax.Array:
        return jnp.zeros(count, jnp.int32)

    def toward(self, logits: jax.Array, rival: jax.Array) -> jax.Array:
        return logits

    def shortfalls(self, logits: jax.Array) -> jax.Array:
        return self.shortfall(logits)[None]

    def contest(self, logits: jax.Array, rival: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        return jnp.int32(1), jnp.int32(0)

    def handicapped(self, logits: jax.Array) -> jax.Array:
        return jnp.pad(-self.shortfall(logits)[None], (1, 0))

    def probability(self, logits: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(self.log_odds(logits))

    def log_odds(self, logits: jax.Array) -> jax.Array:
        return -self.shortfall(logits)


class Conditions(BeyondClasses):
    def margins(self, logits: jax.Array) -> jax.Array:
        """A vector with one for each condition, which is −inf for those that never count."""
        raise NotImplementedError

    def deciding(self, margins: jax.Array) -> jax.Array:
        """The least of the best margins, taking as many as must be positive."""
        raise NotImplementedError

    def margin(self, logits: jax.Array) -> jax.Array:
        """Its gradient is the mean over the conditions still to be met, so that one step serves them all."""
        margins = self.margins(logits)
        deciding, unmet = self._unmet(margins)
        mean = jnp.sum(jnp.where(unmet, margins, 0)) / jnp.maximum(unmet.sum(), 1)
        return deciding + (mean - jax.lax.stop_gradient(mean))

    def averaged(self, logits: jax.Array) -> jax.Array:
        return jnp.maximum(self._unmet(self.margins(logits))[1].sum(dtype=logits.dtype), 1)

    def assured_margin(self, logits: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
        weights = jax.grad(lambda logits: self.margins(logits).sum())(jax.lax.stop_gradient(logits))
        return self.margin(jnp.where(weights > 0, lower, upper))

    def shortfalls(self, logits: jax.Array) -> jax.Array:
        margins = self.margins(logits)
        needed = margins >= self.deciding(jax.lax.stop_gradient(margins))
        return jnp.where(needed, self.confidence - margins, -jnp.inf)

    def _unmet(self, margins: jax.Array) -> tuple[jax.Array, jax.Array]:
        deciding = self.deciding(margins := jax.lax.stop_gradient(margins))
        unmet = (margins >= deciding) & (margins <= jnp.maximum(self.confidence, deciding))
        return deciding, unmet & jnp.isfinite(margins)
