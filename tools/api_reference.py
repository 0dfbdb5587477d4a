"""Builds docs/api.md from the docstrings. Run `python -m tools.api_reference` in the root of the checkout."""

import ast
import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from docstring_parser import Docstring, google

import cw_jax as cw

PAGE = Path(__file__).parents[1] / "docs/api.md"
COMMAND = "python -m tools.api_reference"
WIDTH = 100
INTRODUCTION = f"""<!-- Built from the docstrings by `{COMMAND}`. Edit those, not this file. -->

# API reference

The examples assume `import cw_jax as cw`, `import numpy as np`, `import jax` and `import jax.numpy as jnp`.
[Reference](reference.md) has the options that all attacks share, and what they promise."""


def modules() -> dict[str, ModuleType]:
    return {"cw": cw} | {f"cw.{name}": getattr(cw, name) for name in cw.__all__ if inspect.ismodule(getattr(cw, name))}


def entries(prefix: str, module: ModuleType) -> dict[str, object]:
    """A module's functions and then its other names, without those that `cw` itself has."""
    values = {name: getattr(module, name) for name in module.__all__}
    return {
        f"{prefix}.{name}": value
        for name, value in sorted(values.items(), key=lambda item: (not inspect.isfunction(item[1]), item[0]))
        if not inspect.ismodule(value) and (module is cw or getattr(cw, name, None) is not value)
    }


def members(prefix: str, cls: type) -> dict[str, object]:
    """A class's documented properties, and the methods that have `Args` or `Returns`, inherited ones included."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("cw_jax.")]
    found = {name: getattr(value, "__func__", value) for base in bases for name, value in vars(base).items()}
    return {
        f"{prefix}.{name}": value
        for name, value in found.items()
        if (name == "__call__" or not name.startswith("_"))
        and (is_property(value) and value.__doc__ or has_sections(value))
    }


def is_property(value: object) -> bool:
    return isinstance(value, property | functools.cached_property)


def has_sections(value: object) -> bool:
    return inspect.isfunction(value) and bool(docstring(value).meta)


def docstring(value: object) -> Docstring:
    return google.parse(value.__doc__)


def signature(name: str, function: Callable[..., object]) -> str:
    """With no types, and with objects as the source names them, since their reprs differ between versions."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    names = [argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)]
    sources = dict(zip(names[::-1], (arguments.defaults + arguments.kw_defaults)[::-1], strict=False))
    parts, keyword_only = [], False
    for parameter in inspect.signature(function).parameters.values():
        text, default = str(parameter.replace(annotation=parameter.empty, default=parameter.empty)), parameter.default
        if default is not parameter.empty:
            shown = repr(default) if isinstance(default, int | float | str) else ast.unparse(sources[parameter.name])
            text += "=" + shown.replace("'", '"')
        if parameter.kind == parameter.KEYWORD_ONLY and not keyword_only:
            parts.append("*")
        keyword_only = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        parts += [text] * (text not in ("self", "cls"))
    call = f"{name.removesuffix('.__call__')}({', '.join(parts)})"
    return textwrap.fill(call, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def bullet(name: str, description: str | None) -> str:
    return f"- `{name}`" + (f": {' '.join(description.split())}" if description else "")


def prose(parsed: Docstring) -> Iterator[str]:
    yield (parsed.description or "").strip()
    for kind, title in (("param", "Arguments"), ("attribute", "Attributes")):
        if items := [bullet(item.arg_name, item.description) for item in parsed.params if item.args[0] == kind]:
            yield f"**{title}**"
            yield "\n".join(items)
    if parsed.returns:
        yield f"**Returns:** {parsed.returns.description}"
    for example in parsed.examples:
        yield f"```python-console\n{example.description}\n```"


def function_section(heading: str, called: str, function: Callable[..., object]) -> Iterator[str]:
    yield heading
    yield f"```text\n{signature(called, function)}\n```"
    yield from prose(docstring(function))


def class_section(name: str, cls: type) -> Iterator[str]:
    yield f"### `{name}`"
    if any(item.args[0] == "param" for item in docstring(cls).params):
        yield f"```text\n{signature(name, cls.__init__)}\n```"
    yield from prose(docstring(cls))
    public = members(name, cls)
    if properties := [bullet(key.split(".")[-1], value.__doc__) for key, value in public.items() if is_property(value)]:
        yield "**Properties**"
        yield "\n".join(properties)
    for key, value in public.items():
        if not is_property(value):
            on_instance = "self" in inspect.signature(value).parameters
            called = key.replace(name, cls.__name__.lower()) if on_instance else key
            yield from function_section(f"#### `{key}`", called, value)


def constant_docstrings(module: ModuleType) -> dict[str, str]:
    """The string below each assignment, which Python does not keep."""
    return {
        ast.unparse(first.targets[0]): second.value.value
        for first, second in itertools.pairwise(ast.parse(inspect.getsource(module)).body)
        if isinstance(first, ast.Assign) and isinstance(second, ast.Expr) and isinstance(second.value, ast.Constant)
    }


def module_section(prefix: str, module: ModuleType) -> Iterator[str]:
    yield f"## `{prefix}`"
    yield from prose(docstring(module))
    public, described = entries(prefix, module), constant_docstrings(module)
    yield "\n".join(bullet(name, described.get(name.split(".")[-1])) for name in public if not callable(public[name]))
    for name, value in public.items():
        if inspect.isclass(value):
            yield from class_section(name, value)
        elif callable(value):
            yield from function_section(f"### `{name}`", name, value)


def contents() -> str:
    def link(text: str, heading: str) -> str:
        return f"[`{text}`](#{heading.replace('.', '').lower()})"

    rows = ["| Module | Names |", "|---|---|"]
    for prefix, module in modules().items():
        public = entries(prefix, module)
        links = (link(name.split(".")[-1], name if callable(public[name]) else prefix) for name in public)
        rows.append(f"| {link(prefix, prefix)} | {', '.join(links)} |")
    return "\n".join(rows)


def page() -> str:
    sections = (block for prefix, module in modules().items() for block in module_section(prefix, module))
    return "\n\n".join(filter(None, [INTRODUCTION, contents(), *sections])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
