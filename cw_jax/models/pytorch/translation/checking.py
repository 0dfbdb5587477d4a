"""Comparing a translation's values and gradients with the module's own."""

import dataclasses

import jax
import numpy as np

from cw_jax._jaxpr import context
from cw_jax.models.pytorch.context import WithContext
from cw_jax.models.pytorch.probe import Probe, trial, why_no_gradient
from cw_jax.models.pytorch.translation.graph import Graph, Untranslatable

# Relative errors, in float32 and in TF32. A gradient's is larger because a rounding can switch a ReLU.
VALUE_TOLERANCE, GRADIENT_TOLERANCE = (2e-4, 1e-2), (5e-2, 0.3)
NOISE = 0.05  # Of the input's range. It breaks ties, at which the frameworks may choose different gradients.


def checked(graph: Graph, probe: Probe, batch: np.ndarray) -> Graph:
    runner, random = probe.runner.whole(), np.random.default_rng(0)
    has_gradient = why_no_gradient(runner, batch[0]) is None
    # A module that is cut off from its input as a whole gets the gradient that it would have had.
    graph = dataclasses.replace(graph, detaches=has_gradient)
    x = (batch + NOISE * (random.uniform(batch.min(), batch.max(), batch.shape) - batch)).astype(batch.dtype)
    if isinstance(runner.module, WithContext):
        x[:, runner.module.input_size :] = batch[:, runner.module.input_size :]
    with trial(runner.module):
        output = runner.logits(x).numpy(force=True)
        weights = random.normal(size=output.shape)
        gradient = runner.gradient(*runner.graph(x), weights).numpy(force=True) if has_gradient else None

    @jax.jit
    def translation(arrays: dict[str, jax.Array], x: jax.Array) -> tuple[jax.Array, jax.Array]:
        output, pull_back = jax.vjp(lambda x: graph.run(arrays | indices, False, x), x)
        return output, pull_back(weights.astype(output.dtype))[0]

    arrays = graph.arrays(runner.module)
    indices = {name: arrays.pop(name) for name in list(arrays) if arrays[name].dtype.kind != "f"}
    try:
        with context.outside_traces():
            our_output, our_gradient = jax.device_get(translation(arrays, x))
    except (TypeError, ValueError, NotImplementedError, IndexError) as error:
        raise Untranslatable(f"an operator is used in a form that has no translation ({error})") from None
    if not _close(our_output, output, VALUE_TOLERANCE[probe.uses_tf32]):
        raise Untranslatable("its translation gives other values")
    if gradient is not None and not _close(our_gradient, gradient, GRADIENT_TOLERANCE[probe.uses_tf32]):
        raise Untranslatable("its translation gives another gradient, as it does if a layer has its own backward")
    return graph


def _close(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if ours.shape != theirs.shape or not np.array_equal(finite := np.isfinite(ours), np.isfinite(theirs)):
        return False
    return bool(np.linalg.norm(ours[finite] - theirs[finite]) <= tolerance * np.linalg.norm(theirs[finite]))
