"""Imports run one way, in the order that docs/internals.md gives."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_module_imports_from_a_later_row():
    table = (ROOT / "docs/internals.md").read_text("utf-8").split("## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    rank = {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}
    for path in (ROOT / "cw_jax").glob("**/*.py"):
        own = path.relative_to(ROOT / "cw_jax").parts[0].removesuffix(".py")
        if not own.startswith("__"):
            found = re.findall(r"from cw_jax(?:\.(\w+)| import (.*))", path.read_text("utf-8"))
            imported = {name for module, names in found for name in re.findall(r"\w+", module or names)}
            assert {name for name in imported if rank[name] > rank[own]} == set(), path


def test_only_one_folder_touches_the_less_stable_interfaces_of_jax():
    for path in (ROOT / "cw_jax").glob("**/*.py"):
        unstable = r"primitive\.name" if "_jaxpr" in path.parts else r"\bjax\.(extend|core|_src)|\.jaxpr\b|\.aval\b"
        assert not re.search(unstable, path.read_text("utf-8")), path
