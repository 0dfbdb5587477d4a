"""The notebooks run, and their install cell asks pip for the right things. `.ci/run` runs that cell with real pip."""

import configparser
import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement

from tests.known import quick
from tools.run_notebooks import with_outputs

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
RECORDING_PIP = """
import json, pathlib, sys

_, _, _, pins, *requirements = sys.argv
record = {"pins": pathlib.Path(pins).read_text().split(), "requirements": requirements}
pathlib.Path("pip.json").write_text(json.dumps(record))
"""


def install_cell(path):
    return next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


def specifier(name):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    requirements = map(Requirement, setup["options"]["install_requires"].strip().splitlines())
    return next(requirement.specifier for requirement in requirements if requirement.name == name)


def add_package(folder, name, version, module=None):
    module = module or name.replace("-", "_")
    (folder / f"{module}.py").write_text(f"__version_info__ = {tuple(map(int, version.split('.')))}")
    (record := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (record / "top_level.txt").write_text(module)


def run_install_cell(folder, imported="sys", source="cw_jax.whl", pip=RECORDING_PIP):
    """Runs the cell in a Python that sees only the packages in `folder`. Returns its errors, and what pip was given."""
    (folder / "pip.py").write_text(pip)
    cell = install_cell(NOTEBOOKS[0]).replace("%matplotlib inline", "").replace('SOURCE = ""', f"SOURCE = {source!r}")
    command = [sys.executable, "-E", "-S", "-c", f"import {imported}\n{cell}"]
    errors = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    record = folder / "pip.json"
    return errors, json.loads(record.read_text()) if record.exists() else None


def test_every_notebook_starts_with_the_same_install_cell():
    assert len({install_cell(path) for path in NOTEBOOKS}) == 1


@pytest.mark.parametrize(
    ("plugins", "extras"),
    [
        ([], []),
        (["libtpu"], ["jax[tpu]>=0.11.2"]),
        (["jax-cuda12-plugin", "jax-cuda12-pjrt"], ["jax[cuda12]>=0.11.2"]),
        (["jax-cuda13-plugin", "jax-cuda13-pjrt"], ["jax[cuda13]>=0.11.2"]),
    ],
)
def test_the_installed_plugin_is_upgraded_with_jax(plugins, extras, tmp_path):
    for name in ("jax", *plugins):
        add_package(tmp_path, name, "0.7.2")
    assert run_install_cell(tmp_path) == ("", {"pins": [], "requirements": ["cw_jax.whl", *extras]})


def test_only_imported_packages_are_pinned(tmp_path):
    add_package(tmp_path, "numpy", "2.1.3")
    add_package(tmp_path, "pillow", "11.3.0", module="PIL")
    add_package(tmp_path, "scipy", "1.16.3")
    _, asked = run_install_cell(tmp_path, imported="numpy, PIL")
    assert sorted(asked["pins"]) == ["numpy==2.1.3", "pillow==11.3.0"]


@pytest.mark.parametrize("version", ["0.7.2", "0.10.2", "0.11.1", "0.11.2"])
def test_an_imported_jax_is_kept_if_we_allow_it_and_otherwise_needs_a_restart(version, tmp_path):
    add_package(tmp_path, "jax", version)
    errors, asked = run_install_cell(tmp_path, imported="jax")
    if version in specifier("jax"):
        assert (errors, asked["pins"]) == ("", [f"jax=={version}"])
    else:
        assert "Restart the session" in errors.splitlines()[-1] and asked is None


def test_nothing_is_installed_twice(tmp_path):
    add_package(tmp_path, "cw_jax", "0.2.0")
    assert run_install_cell(tmp_path, source="") == ("", None)


def test_a_missing_source_is_named(tmp_path):
    errors, asked = run_install_cell(tmp_path, source="")
    assert "Set SOURCE" in errors.splitlines()[-1] and asked is None


def test_a_failed_install_shows_what_pip_said(tmp_path):
    errors, _ = run_install_cell(tmp_path, pip="raise SystemExit('No space left')")
    assert "AssertionError: No space left" in errors


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_kept_with_its_outputs_and_is_small(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells) and cells[-1].outputs and path.stat().st_size < 400_000


@pytest.mark.parametrize(
    "name", quick([path.stem for path in NOTEBOOKS], optimised=["ablation", "distillation", "parallel_search"])
)
def test_a_notebook_runs_and_shows_a_picture(name):
    if name == "hub_model":
        pytest.importorskip("transformers")
    notebook = with_outputs(ROOT / "notebooks" / f"{name}.ipynb")
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
