"""A user's model in the form that compiled attacks take."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cw_jax._jaxpr import analysis, marks, rounding
from cw_jax._jaxpr.feedback import Feedback, feedback_of
from cw_jax._jaxpr.gradient_rules import Rules, substitutes, with_rules
from cw_jax._jaxpr.tracing import Traced
from cw_jax.core.arithmetic import take
from cw_jax.core.threat import Sample
from cw_jax.goals import Goal
from cw_jax.models.batch import Model, key_shape, trace_batch
from cw_jax.models.defences import Defended, Draws
from cw_jax.models.judging import Outputs


class Classifier(struct.PyTreeNode):
    """The model on one input. Attacks vmap it, so nothing can flow between rows."""

    single: Traced
    draws: Draws = struct.field(pytree_node=False)
    precision: rounding.Precision = struct.field(pytree_node=False)
    calls_back: bool = struct.field(pytree_node=False)
    steps: tuple[str, ...] = struct.field(pytree_node=False)  # The kinds of operation that hide the gradient.
    feedback: Feedback = struct.field(pytree_node=False)  # What an attack can learn from a pass.
    reads_logits: bool = struct.field(pytree_node=False)  # As the goal does.

    @classmethod
    def of(cls, model: Model, example: jax.ShapeDtypeStruct, sample: Sample, goal: Goal) -> "Classifier":
        single = trace_batch(model, 1, example, sample, goal, for_search=True)
        calls_back, defended = analysis.calls_back(single), Defended.of(model)
        # Without its key a JAX model cannot vary between draws, and must pass the checks on a fixed model.
        random = defended.random and (calls_back or analysis.uses_argument(single, 1))
        draws = Draws.of(defended if random else Defended(model))
        steps = substitutes(single, Rules(steps=1.0))
        return cls(
            single, draws, rounding.Precision.of(single), calls_back, steps, feedback_of(single), goal.reads_logits
        )

    @property
    def classes(self) -> int:
        return self.output_shape[-1]

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Of the logits that a goal receives."""
        shape = self.single.output.logits.shape[1:]
        return (*shape[:-1], max(2, shape[-1])) if self.reads_logits else (math.prod(shape) + 1,)

    def require_gradients(self, attack: str) -> None:
        if self.feedback != "gradients":
            raise ValueError(f"{attack} needs gradients, and a black box has none. Use cw.attacks.minimal.")

    @property
    def may_mislead(self) -> bool:
        """Whether the gradient could be at odds with the model's values."""
        return bool(self.steps) or not analysis.is_plain(self.single)

    @property
    def framework(self) -> str:
        """How the parts that are not written in JAX are run."""
        return "; ".join(dict.fromkeys(analysis.notes(self.single, marks.FRAMEWORK)))

    @property
    def hosted(self) -> list[tuple[str, int]]:
        """For each PyTorch module that is called back, its device and the number of values that one pass computes."""
        notes = map(str.split, analysis.notes(self.single, marks.HOST))
        return [(device, int(values) * self.draws.per_pass) for device, values in notes]

    @property
    def has_kinks(self) -> bool:
        return bool(substitutes(self.single, Rules(smoothing=1.0)))

    @property
    def relu_layers(self) -> int:
        return analysis.relu_layers(self.single)

    @property
    def activations(self) -> list[int]:
        """The number of values in each intermediate array of one pass."""
        return [size * self.draws.per_pass for size in analysis.activation_sizes(self.single)]

    @property
    def kept_for_gradient(self) -> int:
        """About how many values one pass holds at a time."""
        return analysis.kept_for_gradient(self.single) * self.draws.per_pass

    @property
    def weights(self) -> int:
        return sum(map(np.size, self.single.numbers))

    def __call__(
        self, x: jax.Array, key: jax.Array, context: Any = (), *, verdict: bool = False, rules: Rules | None = None
    ) -> Outputs:
        """With a leading axis of draws: those of one pass, or as many as a `verdict` takes."""
        model = self.single if rules is None else functools.partial(with_rules, self.single, rules)
        return take(self.sample(model, x[None], key, take(context, None), verdict), 0)

    def measuring_rounding(self, x: jax.Array, key: jax.Array, context: Any, variance: jax.Array) -> Outputs:
        """A verdict's outputs, whose gradient for `variance` measures rounding. A random model's noise hides that."""
        measuring = functools.partial(rounding.measuring, self.single, self.precision, variance)
        model = self.single if self.draws.random else measuring
        return take(self.sample(model, x[None], key, take(context, None), True), 0)

    def sample(
        self, model: Callable[..., Outputs], batch: jax.Array, key: jax.Array, context: Any, verdict: bool
    ) -> Outputs:
        """Run a trace of this model. Outputs have leading axes (rows, draws), and then `output_shape`."""

        def draw(key: jax.Array) -> Outputs:
            # A callback may draw its own noise. Tying its input to the key stops vmap and XLA from merging the
            # draws, and changes no value: no square is 2 modulo 4.
            return model(jnp.where(key[0] * key[0] == 2, 0, batch) if self.calls_back else batch, key, context)

        shape, repeats = key_shape().shape, self.draws.repeats if verdict else 1
        if self.draws.random:
            # The rows of one callback may share their noise, as under a random crop, so a verdict calls it for each.
            groups = (self.draws.per_verdict, 1) if verdict and self.calls_back else (repeats, self.draws.per_pass)
            keys, group = jax.random.bits(key, (*groups, *shape), jnp.uint32), jax.vmap(draw)
            # Recomputing each group for the gradient keeps memory at that of one.
            grouped = jax.lax.map(jax.checkpoint(group), keys) if len(keys) > 1 else jax.vmap(group)(keys)
            outputs = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2).swapaxes(0, 1), grouped)
        else:
            outputs = take(model(batch, jnp.zeros(shape, jnp.uint32), context), np.s_[:, None])
        (logits, acceptance, probabilities), dtype = outputs, jnp.promote_types(batch.dtype, jnp.float32)
        logits = logits.astype(dtype) if self.reads_logits else logits.astype(dtype).reshape(*logits.shape[:2], -1)
        edge = (int(logits.shape[-1] == 1), 0) if self.reads_logits else (0, 1)
        logits = jnp.pad(logits, [*[(0, 0)] * (logits.ndim - 1), edge])
        acceptance = acceptance if acceptance is None or acceptance.dtype == bool else acceptance.astype(dtype)
        return Outputs(logits, acceptance, jax.tree.map(lambda leaf: leaf.astype(dtype), probabilities))
