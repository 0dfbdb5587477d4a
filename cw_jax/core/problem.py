"""One input's problem, as an attack sees it: a box, a goal, a norm, and a way to try points."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax._jaxpr.gradient_rules import Rules
from cw_jax._jaxpr.rounding import FLOAT16
from cw_jax.core import allowance
from cw_jax.core.arguments import require_like
from cw_jax.core.arithmetic import finite_part, select, take
from cw_jax.core.clean import Clean, as_given
from cw_jax.core.lanes import Lanes
from cw_jax.core.setting import Setting
from cw_jax.core.table import Changes
from cw_jax.goals import Goal
from cw_jax.models.judging import Outputs, effective_logits
from cw_jax.norms import Norm


class Probe(NamedTuple):
    """A point that was run through the model.

    Attributes:
        point: What the model saw, which is inside the bounds.
        logits: The model's output there.
        margin: The attacker's lead in logits.
        shortfall: The margin still missing, including κ and the allowance for rounding. Negative is a success.
        distance: From the input. Infinite unless the point is a success.
        finite: False if the point, its logits or its gradient had a NaN or an infinity.
    """

    point: jax.Array
    logits: jax.Array
    margin: jax.Array
    shortfall: jax.Array
    distance: jax.Array
    finite: jax.Array

    @property
    def met(self) -> jax.Array:
        """Whether the point is a success."""
        return self.distance < jnp.inf

    @classmethod
    def of(cls, goal: Goal, point: jax.Array, logits: jax.Array, distance: jax.Array) -> "Probe":
        margin, shortfall = goal.margin(logits), goal.shortfall(logits)
        finite = jnp.isfinite(margin) & ~jnp.isnan(logits).any()
        return cls(point, logits, margin, shortfall, jnp.where((shortfall < 0) & finite, distance, jnp.inf), finite)


class Problem(struct.PyTreeNode):
    """What the engine gives an attack for one input: `x`, the box from `low` to `high`, the `norm`, and the model."""

    setting: Setting
    norm: Norm
    clean: Clean
    tick: jax.Array | int = 0  # Differs between passes, so that a random model gets fresh draws.
    rules: Rules | None = None  # For the gradient. Values are always the true model's.
    start: Probe | None = None  # For `init`: the user's point to start from, already tried.
    lanes: Lanes = struct.field(pytree_node=False, default=Lanes(1))
    verdict_draws: bool = struct.field(pytree_node=False, default=False)

    @property
    def x(self) -> jax.Array:
        """The clean input."""
        return self.clean.x

    @property
    def low(self) -> jax.Array:
        """The lower bounds. They are finite, and equal to `x` where it is masked."""
        return self.clean.low

    @property
    def high(self) -> jax.Array:
        """The upper bounds."""
        return self.clean.high

    def attempt(self, point: jax.Array) -> Probe:
        """Run the model on a point. This is one pass.

        Args:
            point: Shaped like `x`. It is clipped to the box first.

        Returns:
            The probe.
        """
        return self.linearize(point)[0]

    def differentiate(
        self, point: jax.Array, objective: Callable[[jax.Array, Goal], jax.Array]
    ) -> tuple[Probe, jax.Array]:
        """Run the model on a point, and take a gradient there. This is one pass.

        Args:
            point: Shaped like `x`. It is clipped to the box first.
            objective: `f(logits, goal)`, such as one of `cw.objectives`.

        Returns:
            The probe, and the gradient of the objective, with non-finite entries set to 0.
        """
        probe, pull_back = self.linearize(point)
        return checked(probe, pull_back(jax.grad(objective)(probe.logits, self.goal(probe.logits))))

    def noise_key(self, *counters: jax.Array | int) -> jax.Array:
        """A key for the attack's own noise, which does not depend on the input's place in the batch.

        Args:
            *counters: Whole numbers, such as the step. Other numbers give another key.

        Returns:
            A JAX key.
        """
        key = self.setting.key
        for counter in counters:
            key = jax.random.fold_in(key, counter)
        return key

    @property
    def incumbent(self) -> Probe:
        own = unchanged(self.setting, self.clean)
        return own if self.start is None else select(self.start.distance < own.distance, self.start, own)

    @property
    def changes(self) -> Changes:
        assert self.setting.threat.table is not None
        return Changes(self.setting.threat.table.laid_out(self.flatten), self.x, self.low - self.x, self.high - self.x)

    def flatten(self, values: jax.Array) -> jax.Array:
        """From the shape of the model's input to that of `x`."""
        return values

    def clip(self, point: jax.Array) -> jax.Array:
        return jnp.clip(point, self.low, self.high)

    def room(self, direction: jax.Array) -> jax.Array:
        """How far each feature can move from the input in the direction of these signs."""
        return jnp.where(direction > 0, self.high - self.x, self.x - self.low)

    def distance(self, point: jax.Array) -> jax.Array:
        return self.norm.distance(point - self.x)

    def goal(self, logits: jax.Array) -> Goal:
        return with_allowance(self.setting, self.clean, logits)

    def linearize(self, point: jax.Array) -> tuple[Probe, Callable[[jax.Array], jax.Array]]:
        """Try a point. Also returns the map from weights on the logits to the gradient of their weighted sum."""
        require_like("A point to try must be shaped like the input", point, self.x)
        threat, defined = self.setting.threat, ~jnp.isnan(point)
        point = self.clip(jnp.where(defined, point, self.x))
        if threat.has_valid_rows:
            changes = self.changes
            point = jnp.where(changes.table.intervals > 0, self.x + changes.nearest(point - self.x), point)
        elif threat.model_dtype != point.dtype and threat.table is None:
            point = threat.returned(point).astype(point.dtype)
        logits, pull_back = jax.vjp(self.logits, point)
        probe = Probe.of(self.goal(logits), point, logits, self.distance(point))
        probe, factor = probe._replace(finite=probe.finite & defined.all()), self.clean.loss_scale
        if self.setting.model.precision.roundoff == FLOAT16:
            return probe, lambda weights: pull_back(factor * weights)[0] / factor
        return probe, lambda weights: pull_back(weights)[0]

    def logits(self, point: jax.Array) -> jax.Array:
        key, point = self.setting.draw_key(self.tick), as_given(self.setting.threat, self.clean.given, point)
        outputs = self.setting.model(point, key, self.clean.context, verdict=self.verdict_draws, rules=self.rules)
        return self.effective(outputs)

    def effective(self, outputs: Outputs) -> jax.Array:
        return effective_logits(outputs, self.clean.goal, self.setting.model.draws, self.clean.scale)


def with_allowance(setting: Setting, clean: Clean, logits: jax.Array) -> Goal:
    """The input's goal, with the allowance for rounding added to its confidence."""
    extra = clean.allowance + allowance.of_outputs(setting, clean.goal, logits)
    return clean.goal.replace(confidence=clean.goal.confidence + extra)


def unchanged(setting: Setting, clean: Clean) -> Probe:
    """The clean input itself."""
    return Probe.of(with_allowance(setting, clean, clean.logits), clean.x, clean.logits, jnp.zeros((), clean.x.dtype))


def closest(probes: Probe) -> Probe:
    """The closest success among probes with any number of leading axes; some failure if there is none."""
    if probes.distance.size == 1:
        return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[probes.distance.ndim :]), probes)
    return take(probes, jnp.unravel_index(jnp.argmin(probes.distance), probes.distance.shape))


def checked(probe: Probe, gradient: jax.Array) -> tuple[Probe, jax.Array]:
    """Note a non-finite gradient on its probe, and zero those entries."""
    return probe._replace(finite=probe.finite & jnp.isfinite(gradient).all()), finite_part(gradient)
