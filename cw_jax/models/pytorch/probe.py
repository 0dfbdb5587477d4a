"""Trial runs of a module while JAX traces it. They leave the module as it was."""

import contextlib
import dataclasses
import itertools
import re
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from cw_jax.models.pytorch.operations import TF32_BITS, Operation, Recorder
from cw_jax.models.pytorch.runner import Runner
from cw_jax.models.pytorch.snapshot import Snapshot
from cw_jax.models.pytorch.tail import Tail

# In the names of operators. A product with a vector may only average an ensemble, so it is not among the first.
WEIGHTS = re.compile(r"mm\b|conv|linear")
SQUASHING = re.compile("sigmoid|softmax|softplus|exp(?!and)|tanh|erf|clamp|minimum")

# Otherwise one trial's snapshot could hold another's changes.
_lock = threading.RLock()


class Trial(NamedTuple):
    operations: list[Operation]
    changed: list[str]  # The names of the module's tensors that the run changed. Filled in when it ends.


class Probe(NamedTuple):
    """What JAX must know of a module in order to trace it."""

    runner: Runner
    output_shape: tuple[int, ...]
    double_output: bool
    mantissa_bits: int  # Of the coarsest float type in use.
    narrow: bool  # Some of its values are stored in a type narrower than float32.
    activations: int  # The values that it computes for one input.
    random: bool
    may_squash: bool  # Its last operations could turn logits into probabilities.
    tail: Tail | None  # If so, those operations, where JAX can take them over. `runner` then stops before them.

    @property
    def uses_tf32(self) -> bool:
        return self.mantissa_bits == TF32_BITS and not self.narrow

    @classmethod
    def of(cls, runner: Runner, sample: np.ndarray) -> "Probe":
        pair = np.stack([sample, sample])
        _refuse_batch_statistics(runner.module)
        with trial(runner.module) as run:
            logits = runner.logits(pair)
        _refuse_training(runner, pair, run)
        if logits.shape[:1] != (2,) or not logits.is_floating_point():
            raise ValueError(
                "The module must return logits, which are floats, with a row for each input. For 2 inputs it returned "
                f"{logits.dtype} of shape {tuple(logits.shape)}."
            )
        shape = tuple(logits.shape[1:])
        input_bits = np.finfo(np.float64 if runner.dtype == torch.float64 else np.float32).nmant
        runner, tail = dataclasses.replace(runner, repeat_lone_row=not _takes_lone_row(runner, sample, shape)), None
        if may_squash := _may_squash(run.operations):
            with trial(runner.module):
                tail = runner.tail(pair)
        return cls(
            dataclasses.replace(runner, intercepted=tail.places) if tail else runner,
            (sum(tail.widths),) if tail else shape,
            logits.dtype == torch.float64,
            min([input_bits, *(operation.mantissa_bits for operation in run.operations)]),
            any(operation.narrow or operation.quantised for operation in run.operations),
            sum(operation.values for operation in run.operations) // len(pair),
            any(operation.random for operation in run.operations),
            may_squash,
            tail,
        )


def _may_squash(operations: list[Operation]) -> bool:
    names = (operation.name for operation in reversed(operations))
    last = list(itertools.takewhile(lambda name: not WEIGHTS.search(name), names))
    return any(map(SQUASHING.search, last)) and last[0] != "aten::_log_softmax"


def why_no_gradient(runner: Runner, sample: np.ndarray) -> str | None:
    """The reason that autograd cannot go from the logits to the input, if there is one."""
    with trial(runner.module) as run:
        try:
            inputs, logits = runner.graph(sample[None])
            steps = steps_between(inputs, logits)
            # For operators outside its core, PyTorch only warns, and leaves their part of the gradient out.
            if steps and not any("NotImplemented" in step.name() for step in steps):
                with contextlib.suppress(TypeError):  # torch.cond's derivative fails while compiling is off.
                    runner.gradient(inputs, logits, np.ones(logits.shape))
                return None
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise
            return f'asked for one, PyTorch says "{str(error).strip().splitlines()[-1]}".'
    if quantised := [operation.name for operation in run.operations if operation.quantised]:
        return f"it is quantised to int8, and {quantised[0]} has no derivative."
    if steps:
        return "it uses an operator that has no derivative."
    return "its forward runs under torch.no_grad() or torch.inference_mode(), calls detach(), or goes through NumPy."


@contextlib.contextmanager
def trial(module: torch.nn.Module) -> Iterator[Trial]:
    with _lock:
        snapshot = Snapshot(module)
        recorder = Recorder(snapshot.before_write)
        run = Trial(recorder.operations, [])
        try:
            # Once torch.compile has met a dispatch mode, it never compiles that code again.
            with torch.compiler.set_stance("force_eager"), recorder:
                yield run
        finally:
            run.changed.extend(snapshot.restore())


def _takes_lone_row(runner: Runner, sample: np.ndarray, shape: tuple[int, ...]) -> bool:
    # The same input ran as a pair, so any failure comes from the lost batch axis.
    with trial(runner.module), contextlib.suppress(Exception):
        return runner.logits(sample[None]).shape == (1, *shape)
    return False


def _refuse_batch_statistics(module: torch.nn.Module) -> None:
    for name, layer in _in_training(module):
        scripted = getattr(layer, "original_name", "").startswith(("BatchNorm", "SyncBatchNorm"))
        if scripted or isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            raise ValueError(f"The module's {_title(name, layer)} is in training mode. Call module.eval() first.")


def _refuse_training(runner: Runner, batch: np.ndarray, run: Trial) -> None:
    """Refuse what `module.eval()` would stop. Other noise, and dropout switched back on after it, may be a defence."""
    module = runner.module
    training = _in_training(module)
    dropouts = sum(operation.dropout for operation in run.operations) if getattr(module, "training", False) else 0
    if training and (dropouts or run.changed):
        with trial(module) as evaluated, _evaluation_mode([layer for _, layer in training]):
            runner.logits(batch)
        if updated := [name for name in run.changed if name not in evaluated.changed]:
            raise ValueError(
                f"The module is in training mode, where each call changes {updated[0]!r}. Call module.eval() first."
            )
        if dropouts > sum(operation.dropout for operation in evaluated.operations):
            titles = (_title(name, layer) for name, layer in training)
            raise ValueError(
                f"The module's {next((title for title in titles if 'Dropout' in title), 'dropout')} is in training "
                "mode. Call module.eval() first. If dropout is a defence, then call train() on those layers alone, "
                "and wrap the model in cw.models.eot."
            )
    if any(operation.updates_statistics for operation in run.operations):
        raise ValueError(
            "The module updates running statistics at each call, as in training mode. Call module.eval() before "
            "torch.jit.trace or torch.export, and pass training=False to functional batch norm."
        )


def _in_training(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    # Frozen TorchScript has no mode.
    return [(name, layer) for name, layer in module.named_modules() if getattr(layer, "training", False)]


def _title(name: str, layer: torch.nn.Module) -> str:
    return f"{getattr(layer, 'original_name', type(layer).__name__)} {name!r}"


@contextlib.contextmanager
def _evaluation_mode(layers: list[torch.nn.Module]) -> Iterator[None]:
    """Sets the flags alone, because a module's own `eval` may do more, such as merge weights."""
    try:
        for layer in layers:
            layer.training = False
        yield
    finally:
        for layer in layers:
            layer.training = True


def steps_between(inputs: torch.Tensor, logits: torch.Tensor) -> list[torch.autograd.graph.Node]:
    """Autograd's nodes on the paths from the inputs to the logits."""
    consumers: dict[torch.autograd.graph.Node, list[torch.autograd.graph.Node]] = {}
    waiting = [logits.grad_fn] if logits.grad_fn else []
    while waiting:
        node = waiting.pop()
        for source, _ in node.next_functions:
            if source is not None:
                if source not in consumers:
                    waiting.append(source)
                consumers.setdefault(source, []).append(node)
    waiting, steps = [node for node in consumers if getattr(node, "variable", None) is inputs], []
    while waiting:
        steps.append(node := waiting.pop())
        waiting += consumers.pop(node, [])
    return steps
