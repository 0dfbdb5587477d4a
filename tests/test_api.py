"""Every public function is documented, and every example in a docstring runs."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from tools.api_reference import docstring, entries, has_sections, members, modules

PUBLIC = {name: value for prefix, module in modules().items() for name, value in entries(prefix, module).items()}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isroutine(value)}
METHODS = {
    name: member
    for prefix, value in PUBLIC.items()
    if inspect.isclass(value)
    for name, member in members(prefix, value).items()
    if has_sections(member)
}
# What compiles an attack or a training step, or downloads a net.
SLOW = re.compile(r"cw\.(attacks|baselines|run|evaluate|ablate|transfer|zoo\.(train|distill|inception_v3))\b")


def source(test):
    return "".join(example.source for example in test.examples)


def examples():
    package = Path(cw.__file__).parent
    for path in sorted(package.rglob("*.py")):
        # Some of the modules with no examples need PyTorch.
        if ">>>" in path.read_text("utf-8"):
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
            for test in doctest.DocTestFinder().find(importlib.import_module(name), globs={}):
                if test.examples:
                    yield pytest.param(test, id=test.name, marks=[pytest.mark.slow] * bool(SLOW.search(source(test))))


@pytest.mark.parametrize("name", FUNCTIONS | METHODS)
def test_the_docstring_matches_the_signature(name):
    function = (FUNCTIONS | METHODS)[name]
    parsed, signature = docstring(function), inspect.signature(function)
    described = {argument.arg_name.lstrip("*") for argument in parsed.params if argument.description}
    assert described == set(signature.parameters) - {"self", "cls"}
    assert bool(parsed.returns) == (signature.return_annotation is not None)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example_calls_the_function(name):
    assert any(f"{name}(" in example.description for example in docstring(FUNCTIONS[name]).examples)


@pytest.mark.parametrize("test", list(examples()))
def test_the_example_gives_what_it_shows(test, tmp_path, monkeypatch):
    if "import torch" in source(test):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    test.globs = {"__name__": "__main__", "cw": cw, "np": np, "jax": jax, "jnp": jnp}
    report = []
    failures = doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed
    assert failures == 0, "".join(report)
