"""Going on from given examples, and the history of a search."""

import jax
import numpy as np
import pytest

import cw_jax as cw
from cw_jax import cli
from tests import known
from tests.known import MINIMA, X, assert_close_above, quick, run

T = known.two_classes()
FAR = np.ones_like(X)
# Only a tiny region, which no gradient points to, fools this model.
NEEDLE = np.float32([[0.25, 0.75, 0.5, 0.375]])


def haystack(x):
    return jax.nn.relu(0.01 - abs(x - NEEDLE).max(1, keepdims=True)) - 0.001


@pytest.mark.parametrize("name", quick(["minimal-l2", "minimal-linf", "minimal-l1", "l2", "l0"], "minimal-l2"))
def test_a_success_is_kept_and_improved(name):
    result = run(known.STRONG[name], haystack, X, start=NEEDLE)
    assert result.success.all() and result.distance <= np.linalg.norm((NEEDLE - X)[0], known.ORDERS[result.norm])
    if name in known.MINIMAL:
        assert result.distance < 0.99 * np.linalg.norm((NEEDLE - X)[0], known.ORDERS[result.norm])


@pytest.mark.parametrize("name", ["minimal-l2", "minimal-l0", "linf"])
@pytest.mark.slow
def test_a_poor_or_invalid_start_does_no_harm(name):
    starts = np.concatenate([FAR, X, 0 * X, 7 * FAR, np.nan * X])
    result = run(known.STRONG[name], T, np.repeat(X, 5, 0), start=starts)
    assert_close_above(result.distance, MINIMA[result.norm], 0.03)


@pytest.mark.slow
def test_an_example_with_no_room_for_rounding_is_kept():
    start = np.float32([[0.75 + 1e-6, 0.5, 0.5, 0.5]])
    assert np.array_equal(run(cw.attacks.minimal("l1", passes=100), T, X, start=start).x, start)


@pytest.mark.parametrize("levels", [None, 9])
@pytest.mark.slow
def test_a_start_counts_only_inside_the_budget_and_the_mask(levels):
    inside, outside = (cw.attacks.within("linf", budget) for budget in (0.25, 0.2))
    result = run(inside, haystack, X, start=NEEDLE, levels=levels)
    assert np.array_equal(result.x, NEEDLE) and result.passes < 5
    assert not run(outside, haystack, X, start=NEEDLE, levels=levels).success
    assert not run(inside, haystack, X, start=NEEDLE, levels=levels, mask=[0, 1, 1, 1]).success


@pytest.mark.slow
def test_a_black_box_a_table_and_jit_take_a_start():
    attack = cw.attacks.minimal("l2", passes=200)
    labels = cw.models.black_box(lambda x: np.int32(abs(x - NEEDLE).max(1) < 0.01), output="labels", classes=2)
    assert run(attack, labels, X, start=NEEDLE).distance < np.linalg.norm(NEEDLE - X)
    result = run(attack, haystack, X, start=NEEDLE, levels=[5, 5, 0, 0], weights=[1, 2, 3, 4])
    assert_close_above(result.distance, np.linalg.norm([0.25, 0.5, 4 * 0.116]))
    assert jax.jit(lambda start: attack(haystack, X, start=start).success)(NEEDLE)


def test_what_takes_no_start_says_so():
    with pytest.raises(ValueError, match="DeepFool.*takes no start"):
        run(cw.baselines.deepfool(), T, X, start=FAR)
    with pytest.raises(ValueError, match=r"start.*shape of x"):
        run(cw.attacks.l2(), T, X, start=FAR[0])


@pytest.mark.slow
def test_going_on_is_closer_than_starting_again(mnist):
    (x, labels), attack = cw.zoo.digits(8), cw.attacks.minimal("l1", passes=30)
    first = run(attack, mnist, x, labels)
    second = run(attack, mnist, x, labels, start=first)
    assert np.all(second.distance <= first.distance) and second.distance.mean() < 0.98 * first.distance.mean()


@pytest.mark.slow
def test_an_evaluation_goes_on_from_python_and_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_build", lambda name: haystack)
    first = cw.evaluate(haystack, X, [0], "l2", passes=10, start=NEEDLE, progress=False)
    second = cw.evaluate(haystack, X, [0], "l2", budgets={"linf": 0.3}, start=first, history=True, progress=False)
    assert second.distances["l2"] <= first.distances["l2"] < 1 and second.robust_accuracy("linf", 0.3).value == 0
    with pytest.raises(ValueError, match="other inputs"):
        cw.evaluate(haystack, X / 2, [0], "l2", start=first)
    second.save("report")
    np.savez("data.npz", x=X, y=[0])
    cli.main(
        [
            "evaluate",
            "--model",
            "m:f",
            "--data",
            "data.npz",
            "--norm",
            "l2",
            "--start",
            "report",
            "--out",
            "report",
            "--overwrite",
            "--history",
        ]
    )
    assert cw.load("report").distances["l2"] <= second.distances["l2"]
    assert "Distance against passes" in (tmp_path / "report" / "report.html").read_text("utf-8")


def test_the_history_is_what_each_step_had_reached(tmp_path):
    (model, x), attack = known.random_linear(0, count=2), cw.attacks.minimal("l2", passes=100)
    result = run(attack, model, x, history=True)
    passes, distance = result.history
    assert np.array_equal(passes[:, -1], result.passes) and np.array_equal(distance[:, -1], result.distance)
    assert np.isinf(distance[:, 0]).all() and np.all(distance[:, 1:] <= distance[:, :-1])
    assert np.all(distance[:, 1] > distance[:, -1]) and np.isfinite(distance[:, 20]).all()
    cw.save(tmp_path / "result", result)
    assert np.array_equal(cw.load(tmp_path / "result").history.distance, distance)


@pytest.mark.parametrize("name", ["minimal-linf", "l2", "igs"])
@pytest.mark.slow
def test_the_history_matches_a_loop_of_ones_own_and_changes_nothing(name, tmp_path):
    stepper, reached = known.ALL[name].stepper(T, X), {}
    state = stepper.init()
    while state.running.any():
        state = stepper.step(state)
        reached[int(state.passes[0])] = float(state.best.distance[0])
    result, plain = run(known.ALL[name], T, X, history=True, checkpoint=tmp_path), run(known.ALL[name], T, X)
    marks = [
        (at, distance) for at, distance in zip(*(part[0] for part in result.history), strict=True) if at in reached
    ]
    np.testing.assert_allclose([distance for _, distance in marks], [reached[at] for at, _ in marks], 0.01)
    assert len(marks) > 5 and plain.history is None and np.array_equal(plain.x, result.x)
    resumed = run(known.ALL[name], T, X, history=True, checkpoint=tmp_path)
    assert np.array_equal(resumed.history.distance, result.history.distance)


@pytest.mark.slow
def test_an_ablation_plots_its_histories():
    ablation = cw.ablate(T, X, attack=cw.attacks.minimal, passes=[20, 100], history=True, progress=False)
    axes = ablation.plot_history().axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["passes=20", "passes=100"]
    assert [line.get_xdata()[-1] for line in axes.lines] == [22, 102]
    grid = cw.ablate(
        T, X, attack=cw.attacks.minimal(passes=20), levels=[0, 3, 3, 0], weights=[1, 2, 2, 1], progress=False
    )
    assert len(grid.summary) == 1
    with pytest.raises(ValueError, match="history=True"):
        cw.plots.history(run(cw.attacks.minimal(passes=20), T, X))
