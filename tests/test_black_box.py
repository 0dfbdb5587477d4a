"""Models with no gradient, and the search that serves them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import cw_jax as cw
from cw_jax import cli
from cw_jax.core.threat import Sample
from cw_jax.models import black_box
from cw_jax.models.classifier import Classifier
from experiments.benchmark.stumps import Stumps
from tests.known import BASELINES, MINIMA, PAPER, X, quick

WEIGHTS = np.array([4.0, 2, 2, 1])
ROWS = np.float32([[0.5] * 4, [0.9] * 4, [0.1, 0.2, 0.3, 0.4]])
UNBOUNDED = (-np.inf, np.inf)


def score(x):
    """At X, the distances are MINIMA."""
    return x @ WEIGHTS - 5.5


def label(x):
    return score(x) > 0


def probability(x):
    return 1 / (1 + np.exp(-score(x)))


def attack(norm, model, x=X, labels=None, passes=1000, **options):
    return cw.run(cw.attacks.minimal(norm, passes=passes), model, x, labels, progress=False, **options)


def feedback(model):
    return Classifier.of(
        model, jax.ShapeDtypeStruct((4,), np.float32), Sample(X[0], 0.0, 1.0, ()), cw.Goal(None, None, False)
    ).feedback


def test_each_kind_of_output_is_recognised():
    kinds = {
        "scores": [score, probability, lambda x: np.stack([1 - probability(x), probability(x)], 1)],
        "labels": [label, lambda x: label(x).astype(float), lambda x: list(2 * label(x))],
    }
    for kind, functions in kinds.items():
        for predict in functions:
            model = black_box(predict).tried_on(ROWS, ROWS.dtype)
            assert model.reading.feedback == kind
            assert np.sign(model.answers).tolist() == [0, 1, 0]


def test_infinite_scores_give_a_finite_margin():
    logits = black_box(lambda x: np.where(x[:, :2] > 0.15, 0, -np.inf))(ROWS)
    assert np.isfinite(logits).all() and logits[2, 0] < logits[2, 1] == logits[0, 0]


def test_a_model_that_mixes_rows_is_called_on_one_at_a_time():
    def quantised(x):
        scale = x.max() / 15
        return score(np.round(x / scale) * scale).squeeze()

    alone = np.array([quantised(row[None]) for row in ROWS])
    assert not np.allclose(quantised(ROWS), alone)
    assert np.asarray(black_box(quantised)(ROWS))[:, 1] == pytest.approx(alone)


def test_a_black_box_is_recognised_inside_wrappers_unless_they_give_it_a_gradient():
    model, smooth = black_box(score), lambda x: jnp.stack([0 * x[:, 0], score(x)], 1)
    assert feedback(jax.jit(lambda x: 2 * model(x / 2))) == "scores"
    assert feedback(jax.jit(cw.models.bpda(model, smooth))) == feedback(smooth) == "gradients"


@pytest.mark.parametrize("name", PAPER | BASELINES)
def test_attacks_that_need_gradients_refuse(name):
    with pytest.raises(ValueError, match=f"(?i){name}.* needs gradients.*cw.attacks.minimal"):
        cw.run((PAPER | BASELINES)[name], black_box(score), X)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (black_box(lambda x: np.where(label(x), "yes", "no")), {}, "labels such as 'no'.*classes="),
        (black_box(lambda x: np.where(label(x), "yes", "no"), classes=["no", "maybe"]), {}, "'yes' is not one of"),
        (black_box(lambda x: [score(x), score(x)]), {}, "must return one array"),
        (black_box(lambda x: x, classes=3), {}, "4 classes, but 3"),
        (black_box(label), {"confidence": 1.0}, "only labels"),
        (black_box(lambda x: x @ np.ones(5)), {}, "matmul"),
    ],
)
def test_a_bad_black_box_gets_a_clear_error(model, options, message):
    with pytest.raises(ValueError, match=message):
        attack("l2", model, **options)


@pytest.mark.parametrize("norm", quick(MINIMA, "l2"))
def test_scores_lead_to_the_minimum_of_a_linear_model(norm):
    result = attack(norm, black_box(probability))
    assert MINIMA[norm] <= result.distance[0] <= 1.02 * MINIMA[norm]
    assert label(result.x).all() and result.record.substitutions == "a black box that gives scores"


@pytest.mark.slow
@pytest.mark.parametrize("norm", MINIMA)
def test_a_forest_of_stumps_is_solved_to_within_a_tenth(norm):
    model, x = Stumps.random(7, 10, 50), np.random.default_rng(7).random((16, 10), np.float32)
    result = attack(norm, black_box(model.scores), x, passes=5000)
    excess = result.distance / [model.minimum(point, norm) for point in x] - 1
    assert np.all(model.labels(result.x) != model.labels(x))
    assert excess.min() > -1e-5 and excess.mean() < 0.1


@pytest.mark.slow
def test_a_tie_is_no_success_and_exact_zeros_do_not_inflate_the_distance():
    def two_trees(x):
        votes = np.mean([x[:, 0] > 0.6, x[:, 0] > 0.7], 0)
        return np.stack([1 - votes, votes], 1)

    assert 0.2 <= attack("linf", black_box(two_trees)).distance[0] < 0.201
    assert attack("linf", black_box(two_trees), bounds=(0, 0.65)).status[0] == cw.Status.NOT_FOUND


@pytest.mark.slow
def test_labels_alone_reach_a_named_target_on_an_unbounded_table():
    x, classes = load_iris(return_X_y=True)
    x, names = x * [1, 1000, 1, 0.001], np.array(["setosa", "versicolor", "virginica"])
    forest, rows = RandomForestClassifier(5, random_state=0).fit(x, names[classes]), x[[0, 10, 100, 120]]
    result = attack("l2", black_box(forest.predict), rows, targets=1, bounds=UNBOUNDED, mask=[0, 1, 1, 1], passes=500)
    assert result.success.all() and np.all(forest.predict(result.x) == "versicolor")
    assert result.x.dtype == np.float64 and np.array_equal(result.x[:, 0], rows[:, 0])


@pytest.mark.slow
def test_a_confidence_is_reached_at_the_least_distance():
    x, classes = load_iris(return_X_y=True)
    model, rows = LogisticRegression().fit(x, classes == 2), x[[0, 60]]
    result = attack("l2", black_box(model.decision_function), rows, bounds=UNBOUNDED, confidence=2.0)
    least = (2 - model.decision_function(rows)) / np.linalg.norm(model.coef_)
    assert np.all((least <= result.distance) & (result.distance < 1.02 * least))


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "feedback", "least"), [("linf", score, 28), ("l1", label, 63)])
def test_integer_inputs_stay_integers(norm, feedback, least):
    def predict(x):
        assert x.dtype == np.uint8
        return feedback(x / 255)

    result = attack(norm, black_box(predict), np.full((1, 4), 128, np.uint8))
    assert least <= result.distance[0] <= 1.02 * least and label(result.x / 255).all()


@pytest.mark.slow
def test_a_users_norm_works():
    class Weighted(cw.Norm):
        name = "weighted"

        def distance(self, delta):
            return jnp.linalg.norm(delta * jnp.array([4.0, 1, 1, 1]))

    assert 1 <= attack(Weighted(), black_box(score)).distance[0] * np.sqrt(10) < 1.03


@pytest.mark.slow
def test_rows_share_each_call_and_do_not_affect_each_other():
    sizes, x = [], np.random.default_rng(0).random((128, 4), np.float32)
    model = black_box(lambda x: sizes.append(len(x)) or label(x))
    result = attack("l2", model, x, passes=200)
    assert 200 <= sizes.count(128) < 205 and len(sizes) < 310
    assert np.array_equal(attack("l2", model, x[::-1], passes=200).x, result.x[::-1])


@pytest.mark.slow
def test_a_late_error_reaches_the_user():
    calls = iter(range(999))
    with pytest.raises(Exception, match="ZeroDivisionError"):
        attack("l2", black_box(lambda x: score(x) + 0 / (100 - next(calls))))


@pytest.mark.slow
def test_a_checkpoint_resumes_and_knows_its_model(tmp_path):
    calls = []
    model = black_box(lambda x: calls.append(0) or label(x))
    first = attack("l2", model, checkpoint=tmp_path)
    calls.clear()
    assert np.array_equal(attack("l2", model, checkpoint=tmp_path).x, first.x) and len(calls) < 100
    with pytest.raises(ValueError, match="differs in its model"):
        attack("l2", black_box(lambda x: score(x) > 0.9), checkpoint=tmp_path)


LABELS_ONLY = black_box(label)


@pytest.mark.slow
def test_the_command_evaluates_a_black_box(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=ROWS[:2], y=[0, 1])
    model = "tests.test_black_box:LABELS_ONLY"
    assert (
        cli.main(
            ["evaluate", "--model", model, "--data", "data.npz", "--norm", "l2", "--out", "out", "--passes", "500"]
        )
        == 0
    )
    assert cw.load("out/l2.npz").distance == pytest.approx([0.2, 0.52], rel=0.02)
    assert "a black box that gives labels" in (tmp_path / "out/summary.json").read_text()
