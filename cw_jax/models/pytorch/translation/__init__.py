"""A PyTorch module as a JAX function: `exporting` gives its graph, `graph` runs it, and `checking` compares the two."""

import collections
import threading
from collections.abc import Callable, Hashable

import jax
import numpy as np

from cw_jax.models.pytorch.probe import Probe
from cw_jax.models.pytorch.translation.checking import checked
from cw_jax.models.pytorch.translation.exporting import exported, signature
from cw_jax.models.pytorch.translation.graph import Graph, Untranslatable

GRAPHS_KEPT = 16

# Exporting takes seconds. A module that cannot be translated has the reason in place of its graph.
_graphs: collections.OrderedDict[Hashable, Graph | str] = collections.OrderedDict()
_lock = threading.RLock()


def translated(probe: Probe, batch: np.ndarray) -> Callable[[jax.Array], jax.Array]:
    """For batches shaped like this one, with the weights that the module has now. Raises `Untranslatable`."""
    runner = probe.runner.whole()
    if probe.random:
        raise Untranslatable("it draws random numbers")
    if probe.narrow:
        raise Untranslatable("it computes in half precision or int8, which JAX would round in another way")
    if probe.may_squash and not probe.tail:
        raise Untranslatable("its last layer may give probabilities, in a form that cannot be followed")
    if runner.device.type != "cpu" and jax.default_backend() == "cpu":
        raise Untranslatable(f"it is on {runner.device}, and this JAX has only the CPU")
    with _lock:
        if (key := signature(runner, batch)) not in _graphs:
            try:
                _graphs[key] = checked(exported(runner, batch), probe, batch)
            except Untranslatable as reason:
                _graphs[key] = str(reason)
        _graphs.move_to_end(key)
        graph = _graphs[key]
        if len(_graphs) > GRAPHS_KEPT:
            _graphs.popitem(last=False)
    if isinstance(graph, str):
        raise Untranslatable(graph)
    return graph.with_weights_of(runner.module, probe.uses_tf32)
