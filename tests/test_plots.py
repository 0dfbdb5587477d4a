"""Figures show in scripts and notebooks."""

import io

import nbclient
import nbformat
import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

import cw_jax as cw
from tests.known import X, run, two_classes

SETUP = """
import cw_jax as cw, numpy as np
x = np.full((1, 2, 2, 1), 0.5, np.float32)
evaluation = cw.evaluate(lambda x: x.sum((1, 2, 3)) - 2.5, x, [0], "l2", passes=100, progress=False)
result = evaluation.results["l2"]
"""


@pytest.mark.slow
def test_pyplot_holds_a_figure_only_while_it_is_shown(monkeypatch):
    x = X.reshape(1, 2, 2, 1)
    evaluation, before, shown = cw.evaluate(two_classes(), x, [0], "l2", passes=100), pyplot.get_fignums(), []
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()))
    evaluation.to_html()
    figures = [
        evaluation.plot_accuracy(),
        evaluation.plot_examples("l2"),
        cw.plots.examples(x, evaluation.results["l2"]),
    ]
    assert pyplot.get_fignums() == before
    for figure in figures * 2:
        figure.show()
        assert np.asarray(Image.open(io.BytesIO(figure._repr_png_()))).std() > 0
    assert shown == figures * 2 and pyplot.get_fignums() == before


def test_only_images_are_drawn():
    with pytest.raises(ValueError, match=r"shape \(1, 4\)"):
        cw.plots.examples(X, run(cw.attacks.minimal("l2", passes=100), two_classes(), X))


@pytest.mark.slow
@pytest.mark.parametrize("first_cell", ["", "%matplotlib inline"])
def test_each_figure_shows_once_in_a_notebook(first_cell, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    pictures_by_cell = [
        (first_cell, 0),
        (SETUP, 0),
        ("cw.plots.examples(x, result)", 1),
        ("evaluation.plot_accuracy()", 1),
        ("evaluation.plot_accuracy().show()", 1),
        ("figure = evaluation.plot_examples('l2'); evaluation.save('report')", 0),
        ("figure.show(); cw.plots.examples(x, result).show()", 2),
        ("figure", 1),
        ("from matplotlib import pyplot; assert not pyplot.get_fignums()", 0),
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code, _ in pictures_by_cell])
    cells = nbclient.execute(notebook, cwd=str(tmp_path)).cells
    pictures = [sum("image/png" in output.get("data", ()) for output in cell.outputs) for cell in cells]
    assert pictures == [count for _, count in pictures_by_cell]
