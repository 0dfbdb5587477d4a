"""Catching the operands of a module's last softmax or sigmoid, below TorchScript and with their autograd history."""

import collections
import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cw_jax.models.pytorch.operations import with_tensor_constants

SQUASHING = ("_softmax", "_log_softmax", "log_sigmoid_forward", "sigmoid", "tanh", "exp")


class Watcher(TorchDispatchMode):
    """Calls `saw` after each operator that runs on this thread."""

    supports_higher_order_operators = True

    def saw(self, operator: torch._ops.OpOverload, args: tuple, kwargs: dict, output: object) -> None:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: torch._ops.OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        output = func(*with_tensor_constants(func, args), **(kwargs or {}))
        self.saw(func, args, kwargs or {}, output)
        return output

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Fused operators could not be seen.
        with torch.compiler.set_stance("force_eager"), torch.jit.optimized_execution(False), self:
            yield


class Interceptor(Watcher):
    def __init__(self, places: tuple[int, ...]) -> None:
        """`places` count the squashing operators from the end, so they are negative."""
        super().__init__()
        self.places = places
        self.latest: collections.deque[torch.Tensor] = collections.deque(maxlen=-min(places))

    def saw(self, operator: torch._ops.OpOverload, args: tuple, kwargs: dict, output: object) -> None:
        if name_of(operator) in SQUASHING:
            self.latest.append(args[0])

    def operands(self, rows: int) -> torch.Tensor:
        """Side by side, with a row for each input."""
        return torch.cat([self.latest[place].reshape(rows, -1) for place in self.places], 1)


def name_of(operator: torch._ops.OpOverload) -> str:
    return operator._schema.name.partition("::")[2]
