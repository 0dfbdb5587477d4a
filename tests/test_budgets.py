"""`cw.evaluate` at fixed budgets, the folders that it saves, and `cw.compare`."""

import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import binomtest

import cw_jax as cw
from cw_jax import cli
from tests.known import two_classes

pytestmark = pytest.mark.slow

SAVED = Path(__file__).parent / "saved"
# Each image needs exactly 156 - level levels in L∞, and the last is misclassified.
LEVELS = np.array([155, 152, 150, 148, 147, 140, 100, 0, 170, 160])
X, LABELS = np.repeat(LEVELS[:, None] / np.float32(255), 4, 1).astype(np.float32).reshape(-1, 2, 2), [0] * 8 + [1, 0]
MODEL, BUDGETS = two_classes(-9 * 155.5 / 255), [8 / 255, 4 / 255, 16 / 255]
ODD = r"$a_b & <i>|\ 50%"


def evaluate(model=MODEL, **options):
    return cw.evaluate(model, X, LABELS, **{"budgets": {"linf": BUDGETS}, "levels": 256, "progress": False} | options)


@pytest.fixture(scope="module")
def decided():
    return evaluate(class_names=["=dark", "hell & <b>"], model_name="<net>", data_name="ten squares")


@pytest.fixture(scope="module")
def curved():
    return evaluate(two_classes(-9 * 149.5 / 255), norms=["linf", "l2"], budgets={"linf": 2 / 255}, passes=100)


def test_the_budgets_are_decided_and_no_other(decided):
    assert [decided.robust_accuracy("linf", k / 255).value for k in (0, 4, 8, 16)] == [0.9, 0.7, 0.5, 0.2]
    assert decided.robust_accuracy("linf", np.float32(8 / 255)).value == 0.5 and list(decided.results) == ["linf"]
    with pytest.raises(ValueError, match="only 4/255, 8/255, 16/255 was decided, and not 6/255"):
        decided.robust_accuracy("linf", 6 / 255)
    assert "50.0% (23.7% to 76.3%) at 8/255" in repr(decided) and "median" not in repr(decided)
    assert list(decided.by_class("linf")) == [
        {"class": "=dark", "inputs": 9, "clean": 8 / 9, "4/255": 6 / 9, "8/255": 4 / 9, "16/255": 2 / 9},
        {"class": "hell & <b>", "inputs": 1, "clean": 1, "4/255": 1, "8/255": 1, "16/255": 0},
    ]


def test_an_input_that_is_fooled_is_not_attacked_again(decided):
    assert decided.results["linf"].passes[:2].max() <= 5


def test_with_norms_any_budget_can_be_read(curved):
    assert [curved.robust_accuracy("linf", k / 255).value for k in (1, 2, 3, 10)] == [0.6, 0.5, 0.4, 0.3]
    assert curved.budgets == {"linf": [2 / 255]} and "within('linf'" in curved.results["linf"].record.attack


def test_the_report_says_what_was_done(decided):
    page, passes = decided.to_html(), decided.results["linf"].passes.sum()
    for text in ("&lt;net&gt;", "ten squares", "<td>8/255", "hell &amp; &lt;b&gt;", f"{passes:,} with the checks"):
        assert text in page
    outcomes = {check.name: check.outcome for check in decided.checks}
    assert {"gradient masking", "still falling", "failures", "zero gradients"} <= outcomes.keys()
    assert set(outcomes.values()) == {"passed"} and all(f"<td>{name}<td>passed" in page for name in outcomes)


def test_the_checks_catch_an_attack_that_was_misled_and_correct_it():
    evaluation = evaluate(cw.models.bpda(MODEL, lambda x: -MODEL(x)), budgets={"linf": 16 / 255}, passes=5)
    assert "still falling" in {sign.name for sign in evaluation.warnings}
    assert evaluation.robust_accuracy("linf", 16 / 255).value <= 0.3


@pytest.mark.parametrize(
    ("budgets", "error"),
    [(0.1, "name their norms"), ({"l3": 1}, "norm must"), ({"l2": []}, "at least one"), ({"l2": -1}, "finite")],
)
def test_bad_budgets_are_refused(budgets, error):
    with pytest.raises((ValueError, TypeError), match=error):
        evaluate(budgets=budgets)


@pytest.mark.parametrize("name", ["decided", "curved"])
def test_a_folder_opens_whole(name, request, tmp_path):
    (evaluation := request.getfixturevalue(name)).save(tmp_path)
    again = cw.load(tmp_path)
    assert isinstance(again, cw.Evaluation) and again.to_html() == evaluation.to_html()
    assert again.checks == evaluation.checks and np.array_equal(again.x, X)
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, again.results, evaluation.results)))


def test_a_damaged_folder_names_the_cause(decided, tmp_path):
    with pytest.raises(FileNotFoundError, match="no summary.json"):
        cw.load(tmp_path)
    decided.save(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text("utf-8"))
    for change, error, cause in (
        ({"format_version": 99}, NotImplementedError, "Upgrade"),
        ({"inputs": 3}, ValueError, "numbers of inputs"),
    ):
        (tmp_path / "summary.json").write_text(json.dumps(summary | change))
        with pytest.raises(error, match=cause):
            cw.load(tmp_path)


@pytest.mark.parametrize("resaved", [False, True])
def test_a_version_1_folder_opens(resaved, tmp_path):
    folder = shutil.copytree(SAVED / "version-1" / "folder", tmp_path / "old")
    if resaved:
        head, *rows = csv.reader((folder / "inputs.csv").read_text("utf-8-sig").splitlines())
        rows = [[*row[:5], row[5].upper(), row[6], row[7].replace(".", ","), *row[8:]] for row in rows[::-1]]
        with (folder / "inputs.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=";").writerows([head, *rows])
    old, summary = cw.load(folder), json.loads((folder / "summary.json").read_text("utf-8"))
    old.save(tmp_path / "new")
    for evaluation in (old, cw.load(tmp_path / "new")):
        for norm, figures in summary["norms"].items():
            for point in figures["robust_accuracy"]:
                assert evaluation.robust_accuracy(norm, point["budget"])._asdict().items() <= point.items()
        assert (evaluation.class_names, evaluation.names[4]) == (["=low", 'hé, "high"'], "-4.png")
        assert [sign._asdict() for sign in evaluation.warnings] == summary["warnings"]
        with pytest.raises(ValueError, match="lacks the inputs"):
            evaluation.plot_examples("l2")


def test_a_version_2_folder_opens():
    evaluation = cw.load(SAVED / "version-2" / "folder")
    assert evaluation.robust_accuracy("linf", 8 / 255).value == 0.5 and np.array_equal(evaluation.x, X)


def test_models_are_compared_in_one_table(decided, curved, tmp_path):
    decided.save(tmp_path)
    table = cw.compare({ODD: tmp_path, "=other": curved}, budgets={"linf": [2 / 255, 8 / 255]})
    first, second = table
    interval = binomtest(5, 10).proportion_ci(method="wilson")
    assert (first["linf 8/255 low"], first["linf 8/255 high"]) == pytest.approx(interval)
    assert (first["linf 2/255"], second["linf 2/255"], second["linf 8/255"]) == (None, 0.5, 0.4)
    latex = table.to_latex(tmp_path / "table.tex")
    assert latex == (tmp_path / "table.tex").read_text("utf-8") and r"$\ell_\infty$ 8/255 \\" in latex
    assert r"\$a\_b \& \textless{}i\textgreater{}\textbar{}\textbackslash{} 50\% & 10 &" in latex
    assert r"& -- & 50.0 {\scriptsize [23.7, 76.3]} \\" in latex
    assert r"\$a\_b \& \<i\>\|\\ 50%" in table.to_markdown() and "<i>" not in table._repr_html_()
    assert "'=other" in table.to_csv()
    assert [name for name in cw.compare({"a": decided, "b": curved}).columns if name.endswith("/255")] == [
        f"linf {k}/255" for k in (2, 4, 8, 16)
    ]
    with pytest.raises(ValueError, match="None of the evaluations"):
        cw.compare({"a": decided}, budgets={"l1": 1})


def test_plots_draw_in_the_axes_given(decided, curved, tmp_path):
    table, figure = cw.compare({ODD: decided, "_other": curved}), Figure()
    axes = figure.subplots(1, 5)
    assert (
        table.plot(axes[:2]) is decided.plot_accuracy(ax=axes[2]) is decided.plot_examples("linf", ax=axes[3]) is figure
    )
    assert [text.get_text() for text in axes[0].get_legend().get_texts()] == [ODD, "_other"]
    assert "8/255" in [text.get_text() for text in axes[2].get_xticklabels()] and len(axes[3].child_axes) == 21
    with pytest.raises(ValueError, match="one for each"):
        table.plot(axes[4])
    table.plot(axes[4], norm="l2").savefig(tmp_path / "figure.png")


def test_the_command_takes_budgets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    np.savez("data.npz", x=np.uint8([[128] * 4, [250] * 4]), y=[0, 1])
    command = ["evaluate", "--model", "tests.known:two_classes", "--data", "data.npz", "--out", "report", "--quiet"]
    assert cli.main([*command, "--budget", "linf=27/255,28/255", "--budget", "Linf=0.5"]) == 0
    evaluation = cw.load("report")
    assert [evaluation.robust_accuracy("linf", budget).value for budget in (27 / 255, 28 / 255, 0.5)] == [1, 0.5, 0]
    assert (evaluation.model_name, evaluation.data_name) == ("tests.known:two_classes", "data.npz")
    for bad in ("8/255", "linf=8/0", "linf=-1", "l3=1"):
        with pytest.raises(SystemExit):
            cli.main([*command, "--budget", bad])
        assert "such as linf=8/255" in capsys.readouterr().err
