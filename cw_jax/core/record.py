"""How a result was obtained."""

import dataclasses
import functools
import importlib.metadata
import re
from typing import Any

import chex
import numpy as np

from cw_jax import norms

VERSION = "0.5.0"
BLACK_BOX = "a black box that gives "  # How `substitutions` begins if the model has no gradient at all.


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """The attack and its settings in words, the threat model and key as its arguments, and where it ran."""

    attack: str
    low: chex.Array
    high: chex.Array
    levels: chex.Array | None
    confidence: chex.Array
    mask: chex.Array | None
    channel_axis: int | None
    key: chex.Array  # Its raw data, which `jax.random.wrap_key_data` turns back into a key.
    versions: dict[str, str]
    device: str
    precision: str
    substitutions: str  # The operations for which the attack tried another gradient than the true one.
    advice: str  # What to change if an input was not fooled.
    framework: str = ""  # How a PyTorch module was run, and why.
    goal: str = ""  # Empty for a class to leave or to reach.
    weights: chex.Array | None = None
    one_hot: chex.Array | None = None  # The number of each feature's group, or -1.

    @property
    def has_classes(self) -> bool:
        """Whether a label is one class."""
        return not self.goal or self.goal.startswith("top_k")


def describe(part: Any) -> str:
    """Like `repr`, but with the names and captured numbers of functions in place of their addresses."""
    if dataclasses.is_dataclass(part) and type(part).__dict__.get("__str__"):
        return str(part)
    if dataclasses.is_dataclass(part):
        # The result names a built-in norm itself.
        values = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
        settings = (f"{name}={describe(value)}" for name, value in values.items() if not norms.is_built_in(value))
        return f"{type(part).__name__}({', '.join(settings)})"
    if isinstance(part, tuple):
        return f"{type(part).__name__}({', '.join(map(describe, part))})"
    if hasattr(part, "__qualname__"):
        name, *inside = captured(part)
        return name + (f"[{', '.join(inside)}]" if inside else "")
    if isinstance(part, functools.partial):
        bound = [*map(describe, part.args), *(f"{name}={describe(value)}" for name, value in part.keywords.items())]
        return f"{describe(part.func)}({', '.join(bound)})"
    return describe_plainly(part)


def describe_plainly(value: Any) -> str:
    """`repr` without addresses, which differ from one process to the next."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))


def captured(function: Any) -> list[str]:
    """The function's name, then the functions and numbers that it closes over."""
    return list(dict.fromkeys(_captured(function, depth=8)))


def _captured(value: Any, depth: int) -> list[str]:
    """An optax optimizer keeps its settings in nested closures."""
    if depth == 0:
        return []
    if isinstance(value, tuple | list):
        return [text for item in value for text in _captured(item, depth - 1)]
    texts = [value.__qualname__.split(".<locals>")[0]] if hasattr(value, "__qualname__") else []
    for name, cell in zip(
        getattr(getattr(value, "__code__", None), "co_freevars", ()),
        getattr(value, "__closure__", None) or (),
        strict=True,
    ):
        try:
            item = cell.cell_contents
        except ValueError:  # A variable that is not assigned yet.
            continue
        texts += [f"{name}={item}"] if isinstance(item, int | float | np.number) else _captured(item, depth - 1)
    return texts


@functools.cache
def versions() -> dict[str, str]:
    return {"cw_jax": VERSION} | {name: importlib.metadata.version(name) for name in ("jax", "optax", "flax", "numpy")}
