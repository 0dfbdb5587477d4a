"""Every Python example in the docs runs, and every notebook. Blocks on one page share their variables."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for block in BLOCKS[page]:
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(block, variables)
    assert variables["result"].success.any()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_a_picture(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path))
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
