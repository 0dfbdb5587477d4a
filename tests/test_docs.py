"""Every Python example in the docs runs, and the API reference is current. Blocks on a page share their variables."""

import os
import re
from pathlib import Path

import pytest

from tests.known import quick
from tools import api_reference

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", quick(BLOCKS, "README.md", optimised=["scale.md", "training.md", "your-model.md"]))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CW_JAX_CACHE_DIR", os.environ["CW_JAX_CACHE_DIR"])  # An example sets it.
    variables = {}
    for block in BLOCKS[page]:
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(block, variables)
    assert variables["result"].success.any()
    if page == "training.md":  # Without the attack, the same net keeps under a third.
        assert variables["result"].success.mean() < 0.5 and variables["model"].layers[1].mean[...].any()


def test_the_api_reference_is_current():
    current = api_reference.PAGE.read_text("utf-8") == api_reference.page()
    assert current, f"docs/api.md is out of date. Rebuild it with `{api_reference.COMMAND}`."
