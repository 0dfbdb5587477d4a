"""A module's graph of core ATen operators, and a signature that changes whenever the graph would."""

import contextlib
import hashlib
import io
import logging
import warnings
from collections.abc import Hashable, Iterator

import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from cw_jax.models.pytorch.interception import Watcher
from cw_jax.models.pytorch.probe import steps_between, trial
from cw_jax.models.pytorch.runner import Runner
from cw_jax.models.pytorch.snapshot import Snapshot
from cw_jax.models.pytorch.translation.graph import Graph, Untranslatable, weights_of

aten = torch.ops.aten
# PyTorch would unroll the recurrent layers, and drop `detach`.
KEPT_WHOLE = (aten.lstm.input, aten.gru.input, aten.linear.default, aten.detach.default)


class _AsCalled(torch.nn.Module):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.module, self.apply_module = runner.module, runner.apply

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.apply_module(x.clone())


def exported(runner: Runner, batch: np.ndarray) -> Graph:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in runner.module.modules()):
        raise Untranslatable("it is TorchScript")
    decompositions = torch.export.default_decompositions()
    for operator in KEPT_WHOLE:
        decompositions.pop(operator)
    snapshot = Snapshot(runner.module)
    try:
        with _quietly(), runner.modes(gradients=True, autocast={}):
            program = torch.export.export(_AsCalled(runner), (runner.tensor(batch),))
            program = program.run_decompositions(decompositions)
    except Exception as error:  # The module's own code runs here, on tensors that hold no values.
        cause = str(error).strip().partition("\n")[0][:200]
        raise Untranslatable(f"torch.export failed with {type(error).__name__}: {cause}") from None
    finally:
        snapshot.restore()
    if any(output.kind != OutputKind.USER_OUTPUT for output in program.graph_signature.output_specs):
        raise Untranslatable("it changes its own state when called")
    weights, constants = {}, {}
    for given in program.graph_signature.input_specs:
        if given.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            weights[given.arg.name] = given.target.removeprefix("module.")
        elif given.kind == InputKind.CONSTANT_TENSOR:
            constants[given.arg.name] = program.constants[given.target].detach().clone()
    return Graph.of(program.graph, weights, constants)


def signature(runner: Runner, batch: np.ndarray) -> Hashable:
    """Of the operations that the module runs now. Its weights count by name, and other tensors by value."""
    inputs = runner.tensor(batch)
    digester = _Digester(weights_of(runner.module) | {"the input": inputs})
    with trial(runner.module), runner.modes(gradients=False, autocast={}), digester.watching():
        digester.describe(runner.apply(inputs))
    # The same operations have another derivative under no_grad, or inside an autograd.Function.
    steps: tuple[type, ...] = ()
    with trial(runner.module), contextlib.suppress(RuntimeError):
        steps = tuple(map(type, steps_between(*runner.graph(batch))))
    return digester.digest.hexdigest(), steps, repr(runner), runner.device, jnp.result_type(float)


class _Digester(Watcher):
    def __init__(self, named: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.digest, self.count = hashlib.sha256(), 0
        self.names = WeakTensorKeyDictionary({tensor: name for name, tensor in named.items()})

    def saw(self, operator: torch._ops.OpOverload, args: tuple, kwargs: dict, output: object) -> None:
        self.describe((operator, args, kwargs))
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor):
                self.names[tensor] = self.count = self.count + 1

    def describe(self, tree: object) -> None:
        self.digest.update(repr(tree_map_only(torch.Tensor, self._name, tree)).encode())

    def _name(self, tensor: torch.Tensor) -> str:
        if tensor not in self.names:
            content = tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
            self.names[tensor] = hashlib.sha256(content).hexdigest()
        return f"{self.names[tensor]} {tensor.dtype} {tensor.shape}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export prints its graph and pages of advice."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
