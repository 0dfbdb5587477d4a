"""PyTorch modules as models, through host callbacks."""

import collections
import itertools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

GRAPHS_KEPT = 4  # A forward pass whose gradient is never asked for would otherwise hold its graph for ever.
MANTISSA_BITS = {"torch.float16": 10, "torch.bfloat16": 7}

_bridges: "weakref.WeakKeyDictionary[Any, _Bridge]" = weakref.WeakKeyDictionary()


def from_torch(module: Any) -> Callable[[jax.Array], jax.Array]:
    """A `torch.nn.Module` in evaluation mode as a model. Inputs keep their layout, so images are usually NCHW.

    The module runs in PyTorch, on its own device and with its current weights, once for each gradient.
    """
    bridge = _bridges.setdefault(module, _Bridge(module))

    def call(callback: Callable[..., Any], shapes: Any, *args: jax.Array) -> Any:
        return jax.pure_callback(callback, shapes, *args, vmap_method="broadcast_all")

    def forward(x: jax.Array, callback: Callable[..., Any]) -> tuple[jax.Array, jax.Array]:
        logits = jax.ShapeDtypeStruct((len(x), *bridge.output_shape(x.shape[1:])), jnp.float32)
        # The row of zeros tells the callback how many leading axes vmap has added.
        return call(callback, (logits, jax.ShapeDtypeStruct((len(x),), jnp.int32)), x, jnp.zeros(len(x)))

    def remember(x: jax.Array) -> tuple[jax.Array, Any]:
        logits, ticket = forward(x, bridge.forward_with_graph)
        return logits, (x, ticket)

    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array]:
        x, ticket = saved
        return (call(bridge.backward, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ticket, cotangent),)

    apply = jax.custom_vjp(lambda x: forward(x, bridge.forward)[0])
    apply.defvjp(remember, backward)

    def model(x: jax.Array) -> jax.Array:
        _require_evaluation_mode(module)
        example = bridge.like_the_module(np.zeros(0, np.float32))
        # This changes no value. It declares the module's rounding, so that successes allow for it: CUDA uses TF32.
        bits = MANTISSA_BITS.get(str(example.dtype), 10 if example.is_cuda else 23)
        return apply(jnp.asarray(x, jnp.float32)) + jax.lax.reduce_precision(jnp.float32(0), 8, bits)

    return model


class _Bridge:
    """One for each module, so that its callbacks compare equal and compiled programs are reused."""

    def __init__(self, module: Any) -> None:
        import torch

        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"from_torch takes a torch.nn.Module; got {type(module).__name__}.")
        self.torch, self.module = torch, weakref.ref(module)
        self.graphs: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self.tickets, self.lock = itertools.count(), threading.Lock()

    def like_the_module(self, values: Any) -> Any:
        module: Any = self.module()
        tensors = (
            tensor for tensor in itertools.chain(module.parameters(), module.buffers()) if tensor.is_floating_point()
        )
        return self.torch.tensor(np.asarray(values)).to(next(tensors, self.torch.zeros(0)))

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        with self.torch.no_grad():
            return tuple(self._run(self.like_the_module(np.zeros((2, *shape), np.float32))).shape[1:])

    def forward(self, x: Any, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        with self.torch.no_grad():
            return _to_numpy(self._run(self._batch(x, rows.ndim)), rows.shape), np.zeros(rows.shape, np.int32)

    def forward_with_graph(self, x: Any, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        graph = self._graph(x, rows.ndim)
        with self.lock:
            ticket = next(self.tickets) % 2**31
            self.graphs[ticket] = graph
            if len(self.graphs) > GRAPHS_KEPT:
                self.graphs.popitem(last=False)
        return _to_numpy(graph[1], rows.shape), np.full(rows.shape, ticket, np.int32)

    def backward(self, x: Any, tickets: Any, cotangent: Any) -> np.ndarray:
        with self.lock:
            graph = self.graphs.pop(int(np.asarray(tickets).flat[0]), None)
        if graph is None or len(graph[0]) != math.prod(tickets.shape):
            graph = self._graph(x, tickets.ndim)
        inputs, logits = graph
        if not logits.requires_grad:
            return np.zeros(x.shape, np.float32)
        weights = self._batch(cotangent, tickets.ndim).to(logits)
        (gradient,) = self.torch.autograd.grad(logits, inputs, weights, materialize_grads=True)
        return _to_numpy(gradient, tickets.shape)

    def _graph(self, x: Any, leading: int) -> tuple[Any, Any]:
        with self.torch.enable_grad():
            inputs = self._batch(x, leading).requires_grad_()
            return inputs, self._run(inputs)

    def _batch(self, values: Any, leading: int) -> Any:
        return self.like_the_module(np.asarray(values).reshape(-1, *values.shape[leading:]))

    def _run(self, inputs: Any) -> Any:
        module: Any = self.module()
        output = module(inputs)
        if not isinstance(output, self.torch.Tensor):
            raise TypeError(
                f"The module must return one tensor of logits, but returned a {type(output).__name__}. "
                "Wrap it in a module that picks out the logits."
            )
        return output


def _to_numpy(tensor: Any, leading: tuple[int, ...]) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().reshape(*leading, *tensor.shape[1:])


def _require_evaluation_mode(module: Any) -> None:
    for name, layer in module.named_modules():
        if layer.training and any(kind in type(layer).__name__ for kind in ("Dropout", "BatchNorm")):
            raise ValueError(
                f"The module's {type(layer).__name__} {name!r} is in training mode. Call module.eval() first."
            )
