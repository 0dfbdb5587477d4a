"""Runs notebooks and keeps their outputs. Run `python -m tools.run_notebooks [NOTEBOOK...]` in the checkout."""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

WIDGET = "application/vnd.jupyter.widget-view+json"


def with_outputs(path: Path) -> nbformat.NotebookNode:
    """Without progress bars, warnings and timings, which belong to one machine."""
    notebook = nbformat.read(path, 4)
    metadata = dict(notebook.metadata, language_info={"name": "python"})
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                out for out in cell.outputs if out.get("name") != "stderr" and WIDGET not in out.get("data", ())
            ]
    notebook.metadata = metadata
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(Path("notebooks").glob("*.ipynb"))):
        nbformat.write(with_outputs(path), path)
