"""How a result was obtained."""

import dataclasses
import functools
import importlib.metadata
import re
from typing import Any

import jax
import numpy as np

from cw_jax.core.threat import Inputs, Threat

VERSION = "0.2.0"


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """The attack and its settings in words, the threat model and key as the attack's own arguments, and versions."""

    attack: str
    low: Any
    high: Any
    levels: Any
    confidence: Any
    mask: Any
    channel_axis: int | None
    key: Any  # Its raw data, which `jax.random.wrap_key_data` turns back into a key.
    versions: dict[str, str]

    @classmethod
    def of(cls, attack: object, threat: Threat, inputs: Inputs, key: jax.Array) -> "Record":
        levels = None if threat.intervals is None else threat.intervals + 1
        axis = None if threat.channel_axis is None else threat.channel_axis + 1
        key_data = jax.random.key_data(key)
        return cls(
            describe(attack),
            threat.low,
            threat.high,
            levels,
            inputs.confidence,
            inputs.mask,
            axis,
            key_data,
            versions(),
        )


def describe(part: Any) -> str:
    """Like `repr`, but with the names and captured numbers of functions in place of their addresses."""
    if dataclasses.is_dataclass(part) and type(part).__dict__.get("__str__"):
        return str(part)
    if dataclasses.is_dataclass(part):
        settings = (f"{field.name}={describe(getattr(part, field.name))}" for field in dataclasses.fields(part))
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
