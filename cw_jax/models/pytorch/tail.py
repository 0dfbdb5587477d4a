"""Doing a module's final softmax or sigmoid, and all that follows it, in JAX, where the logits can be recovered."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cw_jax.models.pytorch.interception import SQUASHING, Watcher, name_of

RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "_to_copy", "clone", "alias")
# With PyTorch's names and arguments. Each result is then given the shape and type that it has there.
OPERATORS: dict[str, Callable[..., Any]] = {
    "_softmax": lambda z, axis, half_to_float: jax.nn.softmax(z, axis),
    "_log_softmax": lambda z, axis, half_to_float: jax.nn.log_softmax(z, axis),
    "log_sigmoid_forward": jax.nn.log_sigmoid,
    "sigmoid": jax.nn.sigmoid,
    **{name: getattr(jnp, name) for name in ("tanh", "exp", "log", "log1p", "stack")},
    **dict.fromkeys(RESHAPES, lambda a, *_, **__: a),
    **dict.fromkeys(("mm", "mv", "bmm"), jnp.matmul),
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": jnp.multiply,
    "div": lambda a, b: a / b,
    "neg": jnp.negative,
    "reciprocal": lambda a: 1 / a,
    "clamp": jnp.clip,
    "clamp_min": jnp.maximum,
    "sum": lambda a, axes=None, keepdim=False, dtype=None: a.sum(axes),
    "mean": lambda a, axes=None, keepdim=False, dtype=None: a.mean(axes),
    "cat": jnp.concatenate,
    "permute": jnp.transpose,
    "transpose": jnp.swapaxes,
    "select": lambda a, axis, index: jax.lax.index_in_dim(a, index, axis),
    "slice": lambda a, axis=0, start=None, end=None, step=1: a[
        (*[slice(None)] * (axis % a.ndim), slice(start, end, step))
    ],
}


@dataclasses.dataclass(eq=False)
class Step:
    """How a tensor was made."""

    name: str
    args: tuple  # With a `Step` in place of each tensor.
    kwargs: dict
    value: torch.Tensor
    varies: bool
    place: int = 0  # The number of squashing operators before it.

    @property
    def sources(self) -> list["Step"]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, Step) and leaf.varies]


class Tail(NamedTuple):
    """The end of a trial on a pair of inputs."""

    output: Step
    starts: list[Step]  # The squashing operators with which it begins.
    places: tuple[int, ...]  # For an `Interceptor` of their operands.

    @property
    def widths(self) -> list[int]:
        return [step.value.numel() // 2 for step in self.starts]

    def __call__(self, operands: jax.Array) -> jax.Array:
        return jax.vmap(lambda row: self._on_pair(jnp.stack([row, row]))[0])(operands)

    def _on_pair(self, pair: jax.Array) -> jax.Array:
        parts = jax.lax.split(pair, self.widths, 1)
        given = {start.args[0]: part for start, part in zip(self.starts, parts, strict=True)}

        @functools.cache
        def compute(step: Step) -> jax.Array:
            if step in given or not step.varies:
                value = given[step] if step.varies else jnp.asarray(step.value.detach().cpu().double().numpy())
            else:
                value = OPERATORS[step.name](*tree_map_only(Step, compute, step.args), **step.kwargs)
            dtype = jax.dtypes.canonicalize_dtype(str(step.value.dtype).removeprefix("torch."))
            return value.reshape(step.value.shape).astype(dtype).astype(pair.dtype)

        return compute(self.output)


class TailFinder(Watcher):
    def __init__(self, pair: torch.Tensor) -> None:
        super().__init__()
        self.steps = {id(pair): Step("", (), {}, pair, varies=True)}
        self.squashings = 0
        self.last_write = 0  # The number of squashing operators before the last change in place.
        self.reads_values = False  # Python has seen a value, so another input may take another path.

    def saw(self, operator: torch._ops.OpOverload, args: tuple, kwargs: dict, output: object) -> None:
        name, args = name_of(operator), tree_map_only(torch.Tensor, self._step, args)
        varies = any(isinstance(leaf, Step) and leaf.varies for leaf in tree_leaves(args))
        self.reads_values |= varies and name == "_local_scalar_dense"
        if operator._schema.is_mutable:
            self.last_write = self.squashings
        for tensor in (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)):
            # An array from NumPy may have been computed from the input.
            unknown = torch.Tag.nondeterministic_seeded in operator.tags or (name == "lift_fresh" and tensor.ndim > 0)
            known = name if name in RESHAPES or kwargs.keys() <= {"alpha", "dtype"} else ""
            self.steps[id(tensor)] = Step(known, args, kwargs, tensor, varies or unknown, self.squashings)
        self.squashings += name in SQUASHING

    def _step(self, tensor: torch.Tensor) -> Step:
        return self.steps.setdefault(id(tensor), Step("", (), {}, tensor, varies=False))

    def tail(self, output: torch.Tensor) -> Tail | None:
        """None if the module ends in logits, or in a way that cannot be followed."""

        @functools.cache
        def starts(step: Step) -> frozenset[Step]:
            earlier = list(map(starts, step.sources)) if step.name in OPERATORS else []
            if earlier and all(earlier):
                return frozenset().union(*earlier)
            has_rows = step.value.shape[:1] == (2,)
            return frozenset([step] if step.name in SQUASHING and has_rows and step.place >= self.last_write else [])

        last = self._step(output)
        if self.reads_values or last.name == "_log_softmax" or not starts(last):
            return None
        first = sorted(starts(last), key=lambda step: step.place)
        return Tail(last, first, tuple(step.place - self.squashings for step in first))
