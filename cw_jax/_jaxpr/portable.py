"""Saying what a program is in words that mean the same in another process.

Only what comes from `PACKAGES` can be named, since their code is part of the key. A user's class or function may have
changed under the same name.
"""

import dataclasses
import enum
import functools
import hashlib
import importlib
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.tree_util import PyTreeDef

LIBRARIES = ("cw_jax", "jax", "jaxlib", "flax", "optax", "chex", "numpy")
PACKAGES = ("builtins", *LIBRARIES)
COMPILER_FLAGS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
ATOMS = (types.NoneType, bool, int, float, str, bytes)
SAID_BY_REPR = ("Mesh", "AbstractMesh", "NamedSharding", "PartitionSpec", "P", "UnspecifiedValue", "FTTuple")
# Read now, so that it is of the code that runs even if the files change later.
SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("[!.]*.py"))))).digest()


class NotPortable(Exception):
    pass


def digest(value: Any) -> str:
    """Of the value, and of the code and flags that would compile it. Raises `NotPortable`."""
    flags = [os.environ.get(name) for name in COMPILER_FLAGS]
    return hashlib.sha256(repr((SOURCE, _versions(), flags, _described(value))).encode()).hexdigest()


def encoded(structure: PyTreeDef, known: PyTreeDef) -> Any:
    """For JSON. A node that is also in `known` is given by its place there. Raises `NotPortable`."""
    nodes = list(_nodes(known))

    def encode(part: PyTreeDef) -> Any:
        if (node := part.node_data()) is None:
            return None
        (kind, data), children = node, list(map(encode, part.children()))
        if data is None or type(data) in (tuple, list) and all(type(item) in (str, bool, int) for item in data):
            return {"class": _name(kind), "data": data, "children": children}
        if node in nodes:
            return {"place": nodes.index(node), "children": children}
        raise NotPortable(kind)

    return encode(structure)


def decoded(encoding: Any, known: PyTreeDef) -> PyTreeDef:
    """This looks classes up among the imported modules, and calls nothing that the encoding names."""
    nodes = list(_nodes(known))

    def decode(part: Any) -> PyTreeDef:
        if part is None:
            return jax.tree.structure(0)
        if "place" in part:
            node = nodes[part["place"]]
        else:
            kind, data = _named(part["class"]), part["data"]
            node = kind, data if data is None or kind is dict else tuple(data)
        children = list(map(decode, part["children"]))
        return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node, children)

    return decode(encoding)


def _nodes(structure: PyTreeDef) -> Iterator[Any]:
    yield structure.node_data()
    for child in structure.children():
        yield from _nodes(child)


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS or isinstance(value, np.dtype | np.generic):
        return value
    if kind in (tuple, list):
        return tuple(map(_described, value))
    if isinstance(value, Primitive):
        if value not in _own_primitives():
            raise NotPortable(value)
        return value.name
    if isinstance(value, type | types.FunctionType):
        return _name(value)
    if kind is PyTreeDef:
        return _described((value.node_data(), value.children()))
    if kind in (jax.core.ShapedArray, jax.ShapeDtypeStruct):
        return value.shape, str(value.dtype), value.weak_type, repr(value.sharding)
    name = _name(kind)
    if isinstance(value, enum.Enum) or kind.__module__.startswith("jax") and kind.__name__ in SAID_BY_REPR:
        return name, repr(value)
    if dataclasses.is_dataclass(value):
        return name, _described([getattr(value, field.name) for field in dataclasses.fields(value) if field.compare])
    if isinstance(value, tuple):
        return name, _described(tuple(value))
    if kind is frozenset:
        return name, sorted(repr(_described(item)) for item in value)
    raise NotPortable(kind)


def _name(code: Any) -> str:
    name = f"{code.__module__}:{code.__qualname__}"
    if _named(name) is not code:
        raise NotPortable(name)
    return name


def _named(name: str) -> Any:
    if name == "builtins:NoneType":
        return types.NoneType
    module, _, path = name.partition(":")
    if module.partition(".")[0] not in PACKAGES or (found := getattr(sys.modules.get(module), path, None)) is None:
        raise NotPortable(name)
    return found


@functools.cache
def _own_primitives() -> frozenset[Primitive]:
    """JAX exports only some of them."""
    modules = [vars(module).copy() for name, module in sys.modules.copy().items() if name.startswith("jax._src.")]
    return frozenset(member for module in modules for member in module.values() if issubclass(type(member), Primitive))


@functools.cache
def _versions() -> list[str]:
    return [sys.version, *(importlib.import_module(name).__version__ for name in LIBRARIES)]
