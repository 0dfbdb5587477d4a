"""Running a module on any thread as its caller would run it."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from cw_jax.models.outputs import logits_in
from cw_jax.models.pytorch.interception import Interceptor
from cw_jax.models.pytorch.tail import Tail, TailFinder


@dataclasses.dataclass(frozen=True)
class Runner:
    """A module and how to call it. Equal runners share compiled programs, and checkpoints digest the repr."""

    reference: "weakref.ref[torch.nn.Module]" = dataclasses.field(repr=False)
    device: torch.device = dataclasses.field(repr=False)
    dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]  # For each device type on which it is enabled.
    inference_weights: bool = dataclasses.field(repr=False)
    recurrent: bool = dataclasses.field(repr=False)  # cuDNN gives no gradient for such layers in evaluation mode.
    repeat_lone_row: bool = False  # For a module in which squeeze() would drop a batch axis of length 1.
    # Of the squashing operators whose operands are returned in place of the output. See `Tail`.
    intercepted: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def of(cls, module: torch.nn.Module, input_dtype: np.dtype) -> "Runner":
        """Call it on the user's thread, since autocast is local to a thread."""
        weights = [*module.parameters(), *module.buffers()]
        if any(map(torch.nn.parameter.is_lazy, weights)):
            raise ValueError("The module has lazy layers with no weights yet. Load its weights, or run it once, first.")
        floats = (
            tensor
            for tensor in itertools.chain(weights, _frozen_weights(module))
            if tensor.is_floating_point() and tensor.element_size() > 1
        )
        like = next(floats, torch.from_numpy(np.zeros(0, input_dtype)))
        enabled = filter(torch.is_autocast_enabled, _device_types(like.device))
        autocast = tuple((device_type, torch.get_autocast_dtype(device_type)) for device_type in enabled)
        inference = any(map(torch.is_inference, weights))
        recurrent = like.is_cuda and any(isinstance(layer, torch.nn.RNNBase) for layer in module.modules())
        return cls(weakref.ref(module), like.device, like.dtype, autocast, inference, recurrent)

    @property
    def module(self) -> torch.nn.Module:
        if (module := self.reference()) is None:
            raise ReferenceError(
                "The PyTorch module has been freed. Keep it, or what from_torch returned, while in use."
            )
        return module

    def whole(self) -> "Runner":
        """One that returns the module's own output."""
        return dataclasses.replace(self, intercepted=())

    def logits(self, batch: np.ndarray) -> torch.Tensor:
        with self.modes(gradients=False, autocast=dict(self.autocast)):
            return self.apply(self.tensor(batch))

    def tail(self, pair: np.ndarray) -> Tail | None:
        finder = TailFinder(inputs := self.tensor(pair))
        with self.modes(gradients=False, autocast=dict(self.autocast)), finder.watching():
            output = self.apply(inputs)
        return finder.tail(output)

    def graph(self, batch: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The inputs and the logits, with autograd's record between them."""
        weights = _CopyInferenceTensors() if self.inference_weights else contextlib.nullcontext()
        with self.modes(gradients=True, autocast=dict(self.autocast)), weights:
            inputs = self.tensor(batch).requires_grad_()
            # The module may normalise its input in place, which autograd forbids on a leaf.
            return inputs, self.apply(inputs.clone())

    def gradient(
        self, inputs: torch.Tensor, logits: torch.Tensor, cotangent: np.ndarray, retain_graph: bool = False
    ) -> torch.Tensor:
        with self.modes(gradients=False, autocast={}):
            weights = torch.tensor(cotangent, dtype=logits.dtype, device=logits.device)
            return torch.autograd.grad(logits, inputs, weights, retain_graph=retain_graph)[0]

    def tensor(self, batch: np.ndarray) -> torch.Tensor:
        return torch.tensor(batch, dtype=self.dtype, device=self.device)

    def apply(self, inputs: torch.Tensor) -> torch.Tensor:
        repeated = self.repeat_lone_row and len(inputs) == 1
        batch = torch.cat([inputs, inputs]) if repeated else inputs
        if self.intercepted:
            with (interceptor := Interceptor(self.intercepted)).watching():
                self.module(batch)
            output = interceptor.operands(len(batch))
        else:
            output = logits_in(self.module(batch))
        if not isinstance(output, torch.Tensor):
            raise TypeError(
                f"The module must return one tensor of logits, but returned a {type(output).__name__}. "
                "Wrap it in a module that picks out the logits."
            )
        return output[:1] if repeated else output

    @contextlib.contextmanager
    def modes(self, gradients: bool, autocast: dict[str, torch.dtype]) -> Iterator[None]:
        """A callback may run on a new thread or on the user's, so no mode is left to the thread."""
        with contextlib.ExitStack() as stack:
            # Logits alone are taken as the user takes them, since cuDNN may round them to TF32.
            if self.recurrent and gradients:
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            for device_type in _device_types(self.device):
                if (dtype := autocast.get(device_type)) or torch.is_autocast_enabled(device_type):
                    # The cache of cast weights is shared with the user's own autocast block.
                    stack.enter_context(torch.autocast(device_type, dtype, dtype is not None, cache_enabled=False))
            yield


class _CopyInferenceTensors(torch.overrides.TorchFunctionMode):
    """Autograd refuses weights that were made under `torch.inference_mode`, but takes copies of them."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        def ordinary(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().clone() if tensor.is_inference() else tensor

        args, kwargs = tree_map_only(torch.Tensor, ordinary, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _device_types(device: torch.device) -> list[str]:
    return sorted({"cpu", device.type})


def _frozen_weights(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Freezing TorchScript turns its weights into constants of the graph, and removes `training`."""
    for layer in module.modules():
        if isinstance(layer, torch.jit.ScriptModule) and not hasattr(layer, "training") and hasattr(layer, "graph"):
            graph = layer.graph
            constants = (node.output().toIValue() for node in graph.findAllNodes("prim::Constant"))
            # A traced Python number is a float64 tensor with no axes.
            yield from [value for value in constants if isinstance(value, torch.Tensor) and value.ndim]
