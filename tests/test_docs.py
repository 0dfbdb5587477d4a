"""Every Python example in the docs runs. Blocks on one page share their variables."""

import re
from pathlib import Path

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
