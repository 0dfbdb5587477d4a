"""Running an exported graph in JAX. What does not depend on the input is computed in PyTorch, and becomes a weight."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx.node import Node, map_aggregate, map_arg

from cw_jax.models.pytorch.translation.operators import rule_for


class Untranslatable(Exception):
    """Its message ends the sentence "The module is called back because ..."."""


class Name(str):
    """Stands for the value of an earlier step."""


class Step(NamedTuple):
    name: str
    operator: Callable[..., Any]
    arguments: Any  # A tuple and a dict, which hold a `Name` for each tensor.
    varies: bool  # With the input.
    dtype: torch.dtype | None  # Of its result, if that is one tensor.


@dataclasses.dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]
    input: str
    output: str
    weights: dict[str, str]  # Their names in the module, by their names here.
    constants: dict[str, torch.Tensor]
    detaches: bool = True  # Whether `detach` stops the gradient.

    @classmethod
    def of(cls, graph: torch.fx.Graph, weights: dict[str, str], constants: dict[str, torch.Tensor]) -> "Graph":
        *_, source = graph.find_nodes(op="placeholder")
        ((result,),), varying, steps = graph.output_node().args, {source}, []
        for node in graph.nodes:
            if node.op in ("placeholder", "output") or not node.users:
                continue
            if isinstance(node.target, str | torch._ops.HigherOrderOperator):
                raise Untranslatable("it holds a subgraph, as torch.cond does")
            if not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
                if rule_for(node.target) is None:
                    raise Untranslatable(f"{node.target} has no translation")
            arguments = map_arg((node.args, node.kwargs), _name)
            dtype = getattr(node.meta.get("val"), "dtype", None)
            steps.append(Step(node.name, node.target, arguments, node in varying, dtype))
        return cls(tuple(steps), source.name, result.name, weights, constants)

    def with_weights_of(self, module: torch.nn.Module, tf32: bool) -> Callable[[jax.Array], jax.Array]:
        return functools.partial(self.run, self.arrays(module), tf32)

    def arrays(self, module: torch.nn.Module) -> dict[str, Any]:
        """Every value that does not vary with the input, and is used by one that does."""
        held = weights_of(module)
        values = {name: held[own].detach() for name, own in self.weights.items()} | self.constants
        used: dict[str, Any] = {}
        for step in self.steps:
            if step.varies:
                _looked_up(step.arguments, lambda name: name in values and used.setdefault(name, values[name]))
            else:
                args, kwargs = _looked_up(step.arguments, values.__getitem__)
                values[step.name] = step.operator(*args, **kwargs)
        return {name: tensor.numpy(force=True) for name, tensor in used.items()}

    def run(self, arrays: dict[str, Any], tf32: bool, x: jax.Array) -> jax.Array:
        values = arrays | {self.input: x}
        # With the module's own precision, the allowance for rounding covers the module's verdict.
        with jax.default_matmul_precision("tensorfloat32") if tf32 else contextlib.nullcontext():
            for step in filter(lambda step: step.varies, self.steps):
                args, kwargs = _looked_up(step.arguments, values.__getitem__)
                skipped = step.operator is torch.ops.aten.detach.default and not self.detaches
                value = args[0] if skipped else rule_for(step.operator)(*args, **kwargs)  # type: ignore[misc]
                values[step.name] = value if step.dtype is None else jnp.asarray(value, _in_jax(step.dtype))
        return values[self.output]


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    return dict(itertools.chain(*named))


def _name(node: Node) -> Name:
    return Name(node.name)


def _looked_up(arguments: Any, look_up: Callable[[str], Any]) -> Any:
    return map_aggregate(arguments, lambda item: look_up(item) if isinstance(item, Name) else item)


def _in_jax(dtype: torch.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(str(dtype).removeprefix("torch."))
