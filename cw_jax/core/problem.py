"""One input's problem, as an attack sees it: a box, a goal, and a way to try points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax.core.layout import Layout
from cw_jax.core.threat import Inputs, Threat
from cw_jax.goals import Goal
from cw_jax.models.classifier import Classifier
from cw_jax.models.judging import effective_logits

REACH = 100  # An unbounded feature may move this many times the input's size, or the linearised distance.


class Setting(struct.PyTreeNode):
    """What all rows of a call share."""

    model: Classifier
    threat: Threat
    key: jax.Array
    norm: str = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False, default=Layout())

    def draw_key(self, tick: jax.Array | int) -> jax.Array:
        """For a random model's draws: a stream apart from the attack's own noise."""
        return (
            jax.random.fold_in(jax.random.fold_in(self.key, 2**31 - 1), tick) if self.model.draws.random else self.key
        )


class Clean(NamedTuple):
    """One input, and what the first pass through the model tells of it."""

    x: jax.Array
    low: jax.Array  # Finite, and equal to x where masked.
    high: jax.Array
    goal: Goal
    logits: jax.Array
    scale: jax.Array  # Of the margin, before any defence is counted.
    gradient: jax.Array  # Of the margin, with non-finite entries set to 0.
    finite_gradient: jax.Array
    sensitivity: jax.Array  # The change in margin per unit of relative rounding error.
    typical_class: jax.Array  # The class of the median logit, which masked classes and offsets do not distort.


class Probe(NamedTuple):
    """A point that was run through the model."""

    point: jax.Array
    logits: jax.Array
    margin: jax.Array
    shortfall: jax.Array  # To the confidence plus the allowance for rounding. Negative is a success.
    distance: jax.Array  # Infinite unless a success.
    finite: jax.Array

    @property
    def met(self) -> jax.Array:
        return self.distance < jnp.inf


class Problem(NamedTuple):
    setting: Setting
    clean: Clean
    tick: jax.Array | int = 0  # Differs between passes, so that a random model gets fresh draws.

    @classmethod
    def pose(cls, setting: Setting, row: Inputs) -> "Problem":
        """Run the model on one clean input."""
        threat = setting.threat
        x = row.x.astype(threat.work_dtype)

        def look(x: jax.Array) -> Any:
            # Whether a random model is already fooled is a verdict, and takes a verdict's draws.
            outputs = setting.model.replace(thorough=True)(x, setting.draw_key(0))
            mean = jax.lax.stop_gradient(outputs.logits.mean(0))
            label = jnp.argmax(mean) if row.label is None else row.label
            goal = Goal(label.astype(jnp.int32), row.confidence, threat.targeted)
            scale = jnp.abs(goal.margin(mean)) + goal.confidence
            return effective_logits(outputs, goal, setting.model.draws, scale), (goal, scale)

        logits, pull_back, (goal, scale) = jax.vjp(look, x, has_aux=True)
        (gradient,) = pull_back(jax.grad(goal.margin)(logits))
        finite, gradient = jnp.isfinite(gradient).all(), _finite_part(gradient)

        free = True if row.mask is None else row.mask
        low, high = jnp.where(free, jnp.minimum(threat.low, x), x), jnp.where(free, jnp.maximum(threat.high, x), x)
        steepest = jnp.max(jnp.abs(gradient), where=jnp.isinf(jnp.where(gradient > 0, high, low)), initial=0)
        size = jnp.maximum(jnp.max(jnp.abs(x)), _finite_part(norms.ratio(goal.shortfall(logits), steepest, 1)))
        low, high = jnp.where(jnp.isinf(low), x - REACH * size, low), jnp.where(jnp.isinf(high), x + REACH * size, high)

        sensitivity = 2 * norms.distance("l2", gradient * x)
        typical_class = jnp.argsort(logits)[(len(logits) - 1) // 2]
        return cls(setting, Clean(x, low, high, goal, logits, scale, gradient, finite, sensitivity, typical_class))

    @property
    def x(self) -> jax.Array:
        return self.clean.x

    @property
    def channel_axis(self) -> int | None:
        return self.setting.threat.channel_axis

    def clip(self, point: jax.Array) -> jax.Array:
        return jnp.clip(point, self.clean.low, self.clean.high)

    def room(self, direction: jax.Array) -> jax.Array:
        """How far each feature can move from the input in the direction of these signs."""
        return jnp.where(direction > 0, self.clean.high - self.x, self.x - self.clean.low)

    def distance(self, point: jax.Array) -> jax.Array:
        return norms.distance(self.setting.norm, point - self.x, self.channel_axis)

    def noise_key(self, *counters: jax.Array | int) -> jax.Array:
        """A key that depends on these counters, and not on the row's position."""
        key = self.setting.key
        for counter in counters:
            key = jax.random.fold_in(key, counter)
        return key

    def allowance(self, logits: jax.Array) -> jax.Array:
        """The margin that rounding could take away when the model runs in another batch or program."""
        arithmetic, (winner, loser) = self.setting.model.arithmetic, self.clean.goal.contest(logits)
        spread = _finite_part(jnp.max(logits) - logits[self.clean.typical_class])
        size = _finite_part(jnp.abs(logits[winner]) + jnp.abs(logits[loser]))
        return arithmetic.relative_error() * (spread + self.clean.sensitivity) + arithmetic.logit_spacing * size

    def goal(self, logits: jax.Array) -> Goal:
        """The goal with the allowance added to its confidence."""
        return self.clean.goal.replace(confidence=self.clean.goal.confidence + self.allowance(logits))

    def judge(self, point: jax.Array, logits: jax.Array) -> Probe:
        margin, shortfall = self.clean.goal.margin(logits), self.goal(logits).shortfall(logits)
        finite = jnp.isfinite(margin) & ~jnp.isnan(logits).any() & jnp.isfinite(point).all()
        distance = jnp.where((shortfall < 0) & finite, self.distance(point), jnp.inf)
        return Probe(point, logits, margin, shortfall, distance, finite)

    def linearize(self, point: jax.Array) -> tuple[Probe, Callable[[jax.Array], jax.Array]]:
        """Try a point. Also returns the map from weights on the logits to the gradient of their weighted sum."""
        # Round first, so that what is judged is what the user gets back.
        coarse = jnp.finfo(self.setting.threat.model_dtype)
        point = self.clip(point)
        if coarse.dtype != point.dtype:
            point = point.astype(coarse.dtype)
            point = jax.lax.optimization_barrier(point).astype(self.x.dtype)
        logits, pull_back = jax.vjp(self.logits, point)
        return self.judge(point, logits), lambda weights: pull_back(weights)[0]

    def logits(self, point: jax.Array) -> jax.Array:
        outputs = self.setting.model(point, self.setting.draw_key(self.tick))
        return effective_logits(outputs, self.clean.goal, self.setting.model.draws, self.clean.scale)

    def differentiate(self, point: jax.Array, score: Callable[[jax.Array, Goal], jax.Array]) -> tuple[Probe, jax.Array]:
        """Try a point, and take the gradient of `score(logits, goal)` there. Non-finite entries become 0."""
        probe, pull_back = self.linearize(point)
        return checked(probe, pull_back(jax.grad(score)(probe.logits, self.goal(probe.logits))))


def select(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` over a pytree, for a scalar condition."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def closest(probes: Probe) -> Probe:
    """The closest success among probes with any number of leading axes; some failure if there is none."""
    if probes.distance.size == 1:
        return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[probes.distance.ndim :]), probes)
    index = jnp.unravel_index(jnp.argmin(probes.distance), probes.distance.shape)
    return jax.tree.map(lambda leaf: leaf[index], probes)


def checked(probe: Probe, gradient: jax.Array) -> tuple[Probe, jax.Array]:
    """Note a non-finite gradient on its probe, and zero those entries."""
    return probe._replace(finite=probe.finite & jnp.isfinite(gradient).all()), _finite_part(gradient)


def _finite_part(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)
