"""`cw.ablate`, `cw.transfer` and their tables."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import cw_jax as cw
from tests.known import X, assert_close_above, compilations, observed, three_classes, two_classes

PAIR = np.r_[X, X - 0.1]  # At L2 distances 0.2 and 0.38.


def ablate(*args, **settings):
    return cw.ablate(*args, progress=False, **settings)


@pytest.mark.slow
def test_a_row_for_each_setting_and_input():
    def doubled(logits, goal):
        return 2 * cw.objectives.f6(logits, goal)

    grid = ablate(two_classes(), PAIR, objective=[cw.objectives.f6, doubled], confidence=np.arange(2.0))
    assert grid.table["objective"].tolist() == ["f6"] * 4 + ["doubled"] * 4
    assert_close_above(grid.table["distance"], np.tile([0.2, 0.38, 0.4, 0.58], 2))
    (row,) = grid.summary.where(objective="doubled", confidence=1)
    assert (row["case"], row["success"]) == ("untargeted", 1)
    assert [row["distance"], row["error"]] == pytest.approx([0.49, 0.09], rel=0.02)
    assert "doubled" in repr(grid) and grid.to_pandas().shape == (8, 10)


@pytest.mark.slow
def test_numeric_settings_share_a_program():
    model = two_classes()
    ablate(model, X, optimizer=[optax.adam(0.5)], search=cw.search.fixed(3.0))
    with compilations() as seen:
        grid = ablate(
            model,
            X,
            optimizer=[optax.adam(0.01), optax.adam(0.02)],
            search={c: cw.search.fixed(c) for c in (0.001, 1.0)},
            steps=range(100, 300, 100),
            confidence=[0, 0.5],
        )
    assert seen == [] and len(set(grid.summary["optimizer"])) == 2
    assert grid.summary.where(search=1.0)["success"].all()


@pytest.mark.slow
def test_target_cases_and_another_attack():
    grid = ablate(three_classes(), X, attack=cw.attacks.minimal, norm=["l2"], passes=np.array([100]), cases=True)
    assert len(grid.table.where(passes=100)) == 3 and len(grid.table.where(passes=7)["distance"]) == 0
    assert grid.table["case"].tolist() == ["best", "average", "worst"]
    assert_close_above(grid.table["distance"][::2], np.array([0.2, 0.08**0.5]))


def test_failures_stay_out_of_the_mean():
    (row,) = ablate(two_classes(), PAIR, mask=[[1], [0]]).summary
    assert row["success"] == 0.5 and row["distance"] == pytest.approx(0.2, rel=0.01)


@pytest.mark.slow
def test_a_grid_resumes_and_grows(tmp_path):
    batches = []
    model = observed(two_classes(), batches.append)
    first, spent = ablate(model, X, confidence=[0, 1], checkpoint=tmp_path), sum(batches)
    second = ablate(model, X, confidence=[2, 0, 1.0], checkpoint=tmp_path)
    assert second.table.rows[1:] == first.table.rows and sum(batches) < 1.7 * spent


def test_ctrl_c_keeps_the_finished_settings():
    def interrupted(logits, goal):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        ablate(two_classes(), X, objective=[cw.objectives.f6, interrupted])
    assert caught.value.result.summary["objective"].tolist() == ["f6"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": []}, "no values"),
        ({"steps": [10, 0]}, "steps must be"),
        ({"objectives": [cw.objectives.f6]}, "objectives"),
        ({"attack": cw.attacks.l2(), "steps": 10}, "built already"),
        ({"attack": "l2"}, "builds one"),
        ({"steps": range(1, 200), "confidence": range(200)}, "limit"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ablate(lambda x: pytest.fail("the model ran"), X, **settings)


def test_names_stay_text(tmp_path):
    table = cw.Table([{"name": "=1+1", "value": -1.5}, {"name": '<b>é,"', "value": np.inf}])
    table.to_csv(tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv").values.tolist() == [["'=1+1", -1.5], ['<b>é,"', np.inf]]
    assert "<b>" not in table._repr_html_()


@pytest.mark.slow
def test_transfer_needs_the_margin_that_the_receiver_adds():
    x, labels = np.r_[X, X, X + 0.4], [0, 0, 0]
    receivers = {
        "stricter": two_classes(bias=-6.5),
        "guarded": cw.models.guarded(two_classes(), lambda x, logits: logits[:, 1] < 1),
    }
    table = cw.transfer(two_classes(), receivers, x, labels, confidences=[0.5, 1.5, 9], progress=False)
    assert table["inputs"].tolist() == [2] * 6
    assert table.where(receiver="stricter")["targeted"].tolist() == [0, 1, 0]
    assert table.where(receiver="guarded")["untargeted"].tolist() == [1, 0, 0]
    assert table.where(confidence=9)["crafted"].tolist() == [0, 0]


def test_transfer_tells_targeted_from_untargeted():
    source, receiver = three_classes(), lambda x: three_classes()(x)[:, jax.numpy.array([0, 2, 1])]
    (row,) = cw.transfer(source, receiver, X, [0], targets=1, confidences=[0.1], progress=False)
    assert (row["untargeted"], row["targeted"]) == (1, 0)
    with pytest.raises(ValueError, match="classes"):
        cw.transfer(source, two_classes(), X, [0])
