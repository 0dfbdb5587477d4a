"""The JAX side of a PyTorch model: its translation, or host callbacks with the rule that differentiates them."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from cw_jax._jaxpr import marks
from cw_jax._jaxpr.context import is_traced, trace_state
from cw_jax.core.arithmetic import take
from cw_jax.models import tracing_context
from cw_jax.models.pytorch.callbacks import Backward, Forward
from cw_jax.models.pytorch.context import WithContext, packed
from cw_jax.models.pytorch.probe import Probe, why_no_gradient
from cw_jax.models.pytorch.runner import Runner
from cw_jax.models.pytorch.translation import translated
from cw_jax.models.pytorch.translation.graph import Untranslatable

Residuals = tuple[jax.Array, jax.Array]


class TorchModel:
    """Owns the module. Traces and compiled programs, which outlive the model in caches, refer to it weakly."""

    def __init__(self, module: torch.nn.Module, translate: bool) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"from_torch takes a torch.nn.Module; got {type(module).__name__}.")
        if any(weight.is_cuda for weight in module.parameters()):
            # Otherwise JAX takes three quarters of the GPU's memory when it starts.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.module, self.translate = module, translate
        self.with_context: dict[str, TorchModel] = {}

    def __call__(self, x: jax.typing.ArrayLike, *context: Any) -> jax.Array:
        batch = jnp.asarray(x)
        batch = batch if batch.dtype == jnp.float64 else batch.astype(jnp.float32)
        if context:
            return self._in_context((batch, *jax.tree.map(jnp.asarray, context)))
        sample = _sample(batch)
        probe = Probe.of(Runner.of(self.module, sample.dtype), sample)
        if not tracing_context.current().for_search:
            return _called_back(probe, sample, batch)
        try:
            if not self.translate:
                raise Untranslatable("translate is False")
            if tracing_context.current().own_trace != trace_state():
                raise Untranslatable("it is inside your own jit or vmap, where a translation could keep old weights")
            function = translated(probe, np.repeat(sample[None], len(batch), 0))
        except Untranslatable as reason:
            batch = marks.noting(batch, marks.FRAMEWORK, f"PyTorch, called back because {reason}")
            batch = marks.noting(batch, marks.HOST, f"{probe.runner.device} {probe.activations}")
            return _called_back(probe, sample, batch)
        output = function(marks.noting(batch, marks.FRAMEWORK, "PyTorch, translated to JAX"))
        return output if probe.may_squash else marks.as_logits(output)

    def _in_context(self, arguments: tuple[Any, ...]) -> jax.Array:
        form = str(jax.tree.map(lambda leaf: (leaf.shape[1:], leaf.dtype), arguments))
        if form not in self.with_context:
            self.with_context[form] = TorchModel(WithContext(self.module, arguments), self.translate)
        if (tracing := tracing_context.current()).sample is not None:
            tracing = tracing._replace(sample=packed(take((tracing.sample, *tracing.context), None))[0])
        with tracing_context.during(tracing):
            return self.with_context[form](packed(arguments))

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # JAX returns from a call before it has run, so `attack(from_torch(Net()), x)` needs the module a while longer.
        # `exiting` is bound early because this file's globals are gone at exit.
        if not exiting() and (pending := [array for array in jax.live_arrays() if _is_pending(array)]):
            threading.Thread(target=_hold_until_ready, args=(vars(self), pending), daemon=True).start()


def _called_back(probe: Probe, sample: np.ndarray, batch: jax.Array) -> jax.Array:
    logits = _differentiable(probe, sample)(batch)
    # This changes no value. It declares the module's rounding, so that successes allow for it.
    bits = min(probe.mantissa_bits, jnp.finfo(logits.dtype).nmant)
    logits += jax.lax.reduce_precision(jnp.zeros((), logits.dtype), 8, bits)
    if probe.tail:
        return probe.tail(marks.as_logits(logits))
    return logits if probe.may_squash else marks.as_logits(logits)


def _sample(batch: jax.Array) -> np.ndarray:
    """One input on which it is safe to try the module."""
    sample = tracing_context.current().sample
    if sample is None or sample.shape != batch.shape[1:]:
        known = len(batch) > 0 and not is_traced(batch)
        sample = np.asarray(batch)[0] if known else np.full(batch.shape[1:], 0.5)
    return np.array(sample, batch.dtype)


def _differentiable(probe: Probe, sample: np.ndarray) -> Callable[[jax.Array], jax.Array]:
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if probe.double_output else np.float32)
    tracing = tracing_context.current()
    for_verdict = tracing.own_trace is not None and not tracing.for_search
    missing_gradient = functools.cache(lambda: why_no_gradient(probe.runner, sample))

    def forward(x: jax.Array, keep_graph: bool) -> tuple[jax.Array, jax.Array]:
        logits = jax.ShapeDtypeStruct((len(x), *probe.output_shape), dtype)
        tickets = jax.ShapeDtypeStruct((len(x), 2), jnp.int32)
        callback = Forward(probe.runner, sample.ndim, dtype, keep_graph)
        return _call(callback, (logits, tickets), x)

    def remember(x: jax.Array) -> tuple[jax.Array, Residuals]:
        # JAX may ask for this pass and never for its gradient, as for a detector's yes or no.
        logits, tickets = forward(x, keep_graph=not missing_gradient())
        return logits, (x, tickets)

    def backward(residuals: Residuals, cotangent: jax.Array) -> tuple[jax.Array]:
        if missing_gradient() and for_verdict:  # It is asked for only to tell traces apart.
            return (jnp.zeros_like(residuals[0]),)
        if cause := missing_gradient():
            raise ValueError(
                f"The module gives no gradient for its input: {cause} Remove that step, or borrow the gradient of a "
                "similar module that has one: cw.models.bpda(from_torch(module), from_torch(similar)). "
                "Or search without gradients, with cw.models.black_box."
            )
        x, tickets = residuals
        callback = Backward(probe.runner, probe.random)
        return _call(callback, (jax.ShapeDtypeStruct(x.shape, x.dtype),), x, tickets, cotangent)

    apply = jax.custom_vjp(lambda x: forward(x, keep_graph=False)[0])
    apply.defvjp(remember, backward)
    return apply


def _call(callback: Callable[..., object], results: tuple[jax.ShapeDtypeStruct, ...], *args: jax.Array) -> tuple:
    """A float64 crosses as two words: `jax.enable_x64` misses the callback's thread, where JAX would round it."""

    def words(array: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (*array.shape, 2) if array.dtype == jnp.float64 else array.shape
        return jax.ShapeDtypeStruct(shape, jnp.uint32 if array.dtype == jnp.float64 else array.dtype)

    sent = (jax.lax.bitcast_convert_type(arg, words(arg).dtype) for arg in args)
    received = jax.pure_callback(callback, tuple(map(words, results)), *sent, vmap_method="broadcast_all")
    return tuple(map(jax.lax.bitcast_convert_type, received, (result.dtype for result in results)))


def _is_pending(array: jax.Array) -> bool:
    with contextlib.suppress(RuntimeError):  # Another thread has donated it.
        return not array.is_ready()  # type: ignore[attr-defined]
    return False


def _hold_until_ready(held: object, pending: list[jax.Array]) -> None:
    for array in pending:
        with contextlib.suppress(RuntimeError, ValueError):  # The array's owner gets the error.
            array.block_until_ready()
