"""Tracing Flax NNX modules that update themselves harmlessly, as a recurrent net does when its zeros take a key."""

import copy
import functools
import types
from typing import Any

import jax
from flax import nnx

DEPTH = 6  # Of wrappers around a module.


def with_copied_modules(model: Any, key: jax.Array | None, depth: int = DEPTH) -> Any:
    """The same callable, with a copy in place of each NNX module that it holds. With a `key`, they draw from that."""

    def visit(value: Any) -> Any:
        return with_copied_modules(value, key, depth - 1)

    if isinstance(model, nnx.Module):
        return nnx.clone(model) if key is None else _reseeded(nnx.clone(model), key)
    if depth == 0 or isinstance(model, type | types.ModuleType):
        return model
    if type(model) in (list, tuple):
        return type(model)(map(visit, model))
    if type(model) is dict:
        return {name: visit(value) for name, value in model.items()}
    if isinstance(model, functools.partial):
        return functools.partial(visit(model.func), *visit(model.args), **visit(model.keywords))
    if isinstance(model, types.MethodType):
        return types.MethodType(model.__func__, visit(model.__self__))
    if isinstance(model, types.FunctionType):
        used = model.__globals__.keys() & model.__code__.co_names
        names = model.__globals__ | {name: visit(model.__globals__[name]) for name in used}
        cells = tuple(types.CellType(visit(cell.cell_contents)) for cell in model.__closure__ or ())
        function = types.FunctionType(model.__code__, names, model.__name__, visit(model.__defaults__), cells)
        function.__kwdefaults__ = model.__kwdefaults__
        vars(function).update(vars(model))
        return function
    if modules := {
        name: value for name, value in getattr(model, "__dict__", {}).items() if isinstance(value, nnx.Module)
    }:
        model = copy.copy(model)
        vars(model).update(visit(modules))
    return model


def _reseeded(module: nnx.Module, key: jax.Array) -> nnx.Module:
    streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream))
    for number, stream in enumerate(streams):
        stream.key.set_value(jax.random.fold_in(key, number))
    return module
