"""The host side of a PyTorch model: forward and backward passes on NumPy arrays.

A ticket, of which each row has one, is the number of an autograd graph and of the row in it.
"""

import dataclasses
import itertools
import math
import threading
import weakref

import numpy as np
import torch

from cw_jax.models.pytorch.runner import Runner

GRAPHS_KEPT = 4  # A forward pass whose gradient is never asked for would otherwise hold its graph for ever.

Graph = tuple[torch.Tensor, torch.Tensor]

# Graphs hold weights, so they go with their module and not with the compiled programs.
_graphs: "weakref.WeakKeyDictionary[torch.nn.Module, dict[int, Graph]]" = weakref.WeakKeyDictionary()
_numbers, _lock, _running = itertools.count(), threading.Lock(), threading.RLock()


# Callbacks compare by value, which bound methods do not, so that compiled programs are reused.
@dataclasses.dataclass(frozen=True)
class Forward:
    runner: Runner
    input_rank: int  # Of one input. The other axes are the batch and those that vmap has added.
    logit_dtype: np.dtype
    keep_graph: bool

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = _from_jax(x)
        leading = x.shape[: x.ndim - self.input_rank]
        batch, number = _rows(x, leading), 0
        if self.keep_graph:
            _, logits = graph = self.runner.graph(batch)
            number = _keep(self.runner.module, graph)
        else:
            # Each core takes its own verdicts, and a module need not be safe for threads.
            with _running:
                logits = self.runner.logits(batch)
        tickets = _tickets(number, len(batch))
        return _for_jax(_to_numpy(logits, self.logit_dtype), leading), _for_jax(tickets, leading)


@dataclasses.dataclass(frozen=True)
class Backward:
    runner: Runner
    random: bool

    def __call__(self, x: np.ndarray, tickets: np.ndarray, cotangent: np.ndarray) -> tuple[np.ndarray]:
        leading = tickets.shape[:-1]
        batch, weights, tickets = (_rows(_from_jax(values), leading) for values in (x, cotangent, tickets))
        number = int(tickets[0, 0])
        with _lock:
            graph = _graphs.get(self.runner.module, {}).pop(number, None)
        if graph is not None and tickets.tobytes() == _tickets(number, len(graph[0])).tobytes():
            gradient = self.runner.gradient(*graph, weights)
        elif graph is not None and self.random and (tickets[:, 0] == number).all():
            gradient = self._from_same_draw(graph, tickets[:, 1], weights)
        else:
            gradient = self.runner.gradient(*self.runner.graph(batch), weights)
        return (_for_jax(_to_numpy(gradient, batch.dtype), leading),)

    def _from_same_draw(self, graph: Graph, rows: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        """For several cotangents to a row, as in a Jacobian. One large batch would be quicker, but would draw anew."""
        inputs, logits = graph
        gradient, waiting = inputs.new_empty((len(rows), *inputs.shape[1:])), np.arange(len(rows))
        while len(waiting):
            distinct, first = np.unique(rows[waiting], return_index=True)
            cotangent = np.zeros(logits.shape, weights.dtype)
            cotangent[distinct] = weights[waiting[first]]
            gradient[waiting[first]] = self.runner.gradient(inputs, logits, cotangent, retain_graph=True)[distinct]
            waiting = np.delete(waiting, first)
        return gradient


def _keep(module: torch.nn.Module, graph: Graph) -> int:
    with _lock:
        graphs, number = _graphs.setdefault(module, {}), next(_numbers) % 2**31
        graphs[number] = graph
        if len(graphs) > GRAPHS_KEPT:
            del graphs[next(iter(graphs))]
    return number


def _tickets(number: int, count: int) -> np.ndarray:
    tickets = np.full((count, 2), number, np.int32)
    tickets[:, 1] = np.arange(count)
    return tickets


def _from_jax(values: np.ndarray) -> np.ndarray:
    """Joins pairs of words into float64."""
    values = np.asarray(values)
    return np.ascontiguousarray(values).view(np.float64)[..., 0] if values.dtype == np.uint32 else values


def _rows(values: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    return values.reshape(math.prod(leading), *values.shape[len(leading) :])


def _for_jax(rows: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    """The reverse of `_from_jax` and `_rows`."""
    values = rows.reshape(*leading, *rows.shape[1:])
    return values[..., None].view(np.uint32) if values.dtype == np.float64 else values


def _to_numpy(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    return tensor.detach().to("cpu", getattr(torch, dtype.name)).numpy()
