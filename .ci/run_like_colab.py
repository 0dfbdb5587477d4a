"""Run notebooks in one kernel that starts as Colab's does. Their first cell installs cw_jax in this environment."""

import argparse
import tempfile
from pathlib import Path

import nbclient
import nbformat

BEFORE = """
from importlib import metadata

import matplotlib.pyplot, numpy, PIL.Image

assert not any(metadata.distributions(name="cw_jax")), "cw_jax is already installed, so the install cell would not run."
"""
AFTER = """
import jax, matplotlib, numpy, PIL

for name, module in {"jax": jax, "matplotlib": matplotlib, "numpy": numpy, "pillow": PIL}.items():
    assert module.__version__ == metadata.version(name), f"{name} was replaced after it was imported."
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("notebooks", type=Path, nargs="+")
    arguments = parser.parse_args()
    cells = [cell for path in arguments.notebooks for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    sources = [cell.source.replace('SOURCE = ""', f"SOURCE = {str(arguments.wheel.resolve())!r}") for cell in cells]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (BEFORE, *sources, AFTER)])
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=900)


if __name__ == "__main__":
    main()
