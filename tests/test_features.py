"""Weights, levels for each feature and one-hot groups, against exact solvers."""

import jax
import numpy as np
import pandas as pd
import pytest

import cw_jax as cw
from tests import exact, known
from tests.exact import assert_near_minima
from tests.known import run

NAMES = [
    "income",
    "debt",
    "rate",
    "children",
    "years",
    "owner",
    "north",
    "south",
    "west",
    "clerk",
    "cook",
    "vet",
    "<b>",
]
LOW, HIGH = np.zeros(13), np.array([1e5, 2e4, 1, 5, 14, *[1] * 8])
LEVELS, ONE_HOT = np.array([0, 0, 0, 6, 8, *[2] * 8]), [[6, 7, 8], [9, 10, 11, 12]]
WEIGHTS = np.array([2e-5, 1e-4, 3, 0.3, 0.1, 0.8, 0.5, 0.5, 0.5, 0.4, 0.4, 0.7, 0.4])
TABLE = {"bounds": (LOW, HIGH), "levels": LEVELS, "one_hot": ONE_HOT}
MINIMAL = cw.attacks.minimal("l2")


def table(seed, count=16):
    """A linear model, rows that it puts in class 0, and the margin that each lacks."""
    random = np.random.default_rng(seed)
    slope = random.normal(size=13) * WEIGHTS
    x = np.array(
        [random.choice(exact.valid_rows(HIGH * random.random(13), LOW, HIGH, LEVELS, ONE_HOT)) for _ in range(60)]
    )
    x, bias = x.astype(np.float32), -np.quantile(x @ slope, 0.9)
    x = x[x @ slope + bias < -0.1][:count]
    return known.linear(np.stack([0 * slope, slope], 1), [0, bias]), x, slope, -(x @ slope + bias)


def minima(norm, x, slope, needs, weights=WEIGHTS):
    rows = zip(needs, np.float64(x), strict=True)
    return np.array(
        [exact.on_a_table(norm, slope, need, row, LOW, HIGH, LEVELS, ONE_HOT, weights) for need, row in rows]
    )


def assert_valid(x):
    steps = x[:, 3:] / HIGH[3:] * (LEVELS[3:] - 1)
    assert np.allclose(steps, steps.round(), atol=1e-6) and np.all((x >= LOW) & (x <= HIGH))
    assert all(np.all(x[:, group].sum(1) == 1) for group in ONE_HOT)


@pytest.mark.slow
@pytest.mark.parametrize("name", known.STRONG)
def test_mixed_levels_and_groups(name):
    model, x, slope, needs = table(0)
    weights = None if "l0" in name else WEIGHTS
    result = run(known.STRONG[name], model, x, weights=weights, **TABLE)
    assert_near_minima(result.distance, minima(result.norm, x, slope, needs))
    assert_valid(result.x)
    change = (1 if weights is None else weights) * (result.x.astype(float) - x)
    np.testing.assert_allclose(result.distance, np.linalg.norm(change, known.ORDERS[result.norm], 1), 1e-5)


@pytest.mark.parametrize("name", ["minimal-linf", "minimal-l1", "l2"])
@pytest.mark.slow
def test_weights(name):
    model, x, slope, needs = table(1)
    result = run(known.STRONG[name], model, x, bounds=(LOW, HIGH), weights=WEIGHTS)
    rows = zip(needs, np.float64(x), strict=True)
    least = [exact.least_change(result.norm, slope, need, LOW - row, HIGH - row, WEIGHTS) for need, row in rows]
    assert_near_minima(result.distance, least)


@pytest.mark.parametrize(("norm", "discrete"), [("l2", True), ("linf", False), ("l1", False), ("l0", True)])
@pytest.mark.slow
def test_a_budget_on_a_table(norm, discrete):
    model, x, slope, needs = table(2)
    options = (TABLE if discrete else {"bounds": (LOW, HIGH)}) | {"weights": None if norm == "l0" else WEIGHTS}
    least = minima(norm, x, slope, needs) if discrete else run(cw.attacks.minimal(norm), model, x, **options).distance
    budget = np.median(least)
    result = run(cw.attacks.within(norm, budget), model, x, **options)
    assert result.success[least < 0.97 * budget + (norm == "l0") / 2].all() and np.all(
        least[result.success] <= 1.01 * budget
    )
    assert np.all(result.distance[result.success] <= budget * (1 + 1e-5))


@pytest.mark.parametrize("name", ["minimal-l2", "minimal-l0", "linf"])
@pytest.mark.slow
def test_only_categories_may_change_and_the_model_sees_only_valid_rows(name):
    random, seen = np.random.default_rng(0), []
    weights = random.normal(size=(13, 12)) / HIGH[:, None], random.normal(size=12), random.normal(size=(12, 2))
    x, mask = table(0)[1], np.arange(13) >= 6
    mask[8] = False

    def model(x):
        jax.debug.callback(lambda x: seen.append(np.reshape(x, (-1, 13))), x)
        return known.relu_net(weights, x)

    def least(row):
        rows = exact.valid_rows(row, LOW, HIGH, LEVELS * mask | 2 * (np.arange(13) == 8), ONE_HOT)
        rows = rows[rows[:, 8] == row[8]]
        other = known.relu_net(weights, rows).argmax(1) != known.relu_net(weights, row[None]).argmax()
        return np.linalg.norm(rows - row, known.ORDERS[result.norm], 1)[other].min(initial=np.inf)

    result = run(known.STRONG[name], model, x, mask=mask, **TABLE)
    np.testing.assert_allclose(result.distance, list(map(least, x)), 1e-5)
    assert result.success.any() and np.array_equal(result.x[:, ~mask], x[:, ~mask])
    assert_valid(np.concatenate(seen)[np.concatenate(seen).any(1)])


@pytest.mark.parametrize("output", ["scores", "labels"])
@pytest.mark.slow
def test_a_black_box_on_a_table(output):
    _, x, slope, needs = table(0)
    bias = -needs[0] - x[0] @ slope
    model = cw.models.black_box(lambda x: x @ slope + bias if output == "scores" else np.int32(x @ slope + bias > 0))
    result = run(cw.attacks.minimal("l2", passes=3000), model, x, weights=WEIGHTS, **TABLE)
    assert_near_minima(result.distance, minima("l2", x, slope, needs), 0.1 if output == "scores" else 0.25)
    assert_valid(result.x)


@pytest.mark.slow
def test_whole_numbers_stay_whole_and_a_traced_call_agrees():
    model, x = known.two_classes(unit=100), np.full((1, 4), 50, np.int16)
    result = run(cw.attacks.minimal("l1"), model, x, bounds=(0, 100), weights=[3, 1, 2, 1])
    assert result.x.dtype == np.int16 and result.distance == 51 and result.x.tolist() == [[50, 100, 50, 51]]
    traced = jax.jit(lambda x, w: cw.attacks.minimal("l1")(model, x, bounds=(0, 100), weights=w))
    assert traced(x, np.float32([3, 1, 2, 1])).distance == 51


@pytest.mark.slow
def test_the_report_names_the_columns(tmp_path):
    model, x, slope, needs = table(0)
    frame = pd.DataFrame(x, columns=NAMES).astype(dict.fromkeys(NAMES[5:], bool))
    options = TABLE | {"one_hot": [NAMES[6:9], NAMES[9:]], "weights": WEIGHTS, "checkpoint": tmp_path / "checkpoint"}
    evaluation = cw.evaluate(model, frame, [0] * len(x), "l1", budgets={"l2": 0.5}, progress=False, **options)
    assert_near_minima(evaluation.distances["l1"], minima("l1", x, slope, needs))
    assert evaluation.warnings == []
    evaluation.save(tmp_path / "report")
    loaded = cw.load(tmp_path / "report")
    row, record = loaded.closest_rows("l1")[0], loaded.results["l1"].record
    (column, *_) = np.flatnonzero(loaded.results["l1"].x[row] != loaded.x[row])
    assert f"{NAMES[column]}: {loaded.x[row, column]:.7g} →" in loaded.to_html() and "<b>:" not in loaded.to_html()
    assert np.array_equal(record.levels, LEVELS) and np.allclose(record.weights, WEIGHTS) and record.one_hot[12] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"levels": [0, 2]}, "levels has shape"),
        ({"levels": LEVELS + 1}, "0, for a continuous feature"),
        ({"levels": LEVELS + 2 * (LEVELS == 0)}, r"x\[0, 0\].*not on one of the levels"),
        ({"bounds": (0, np.inf)}, "finite bounds"),
        ({"one_hot": [6, 7, 8]}, "list groups"),
        ({"one_hot": [["north", "south"]]}, "DataFrame"),
        ({"one_hot": [[6, 7, 13]]}, "index 13"),
        ({"one_hot": [[6, 7], [7, 8]]}, "twice"),
        ({"one_hot": [[6, 7]]}, r"\[6, 7\] are \[0. 0.\].*Exactly one"),
        ({"weights": WEIGHTS * 0}, "use mask"),
        ({"weights": [1, 2]}, "weights has shape"),
    ],
)
def test_a_bad_table_names_its_cause(changes, message):
    model, x, *_ = table(0)
    with pytest.raises(ValueError, match=message):
        run(MINIMAL, model, x, **TABLE | changes)


def test_l0_refuses_weights():
    with pytest.raises(ValueError, match="L0.*no weights"):
        run(cw.attacks.l0(), known.two_classes(), known.X, weights=2)
