"""`cw.evaluate`: its figures, its warnings, and the files it writes."""

import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binomtest

import cw_jax as cw
from tests import known
from tests.known import assert_close_above, two_classes

T = two_classes()
LEVELS = np.float32([0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.8, 0.9])
X = np.repeat(LEVELS[:, None], 4, 1)
LABELS = np.array([0, 0, 0, 0, 0, 0, 1, 1])  # The model gets 0.7 wrong.
TOO_FEW = 20  # Passes, for `minimal` to turn to its search without gradients.
HOSTILE = ["=1+1", "<script>$\\é$</script>"]


def evaluate(model, *args, **options):
    return cw.evaluate(model, *(args or (X, LABELS, "l2")), **{"passes": 100, "progress": False} | options)


def warnings_of(evaluation):
    return {sign.name: sign.remedy for sign in evaluation.warnings}


@pytest.fixture(scope="module")
def honest():
    names = [f"@{row}<b>.png" for row in range(8)]
    return evaluate(T, X.reshape(8, 2, 2), LABELS, ("l2", "linf"), class_names=HOSTILE, names=names, surrogate=T)


def test_figures_match_the_closed_form(honest):
    correct = np.arange(8) != 5
    assert honest.clean_accuracy == 7 / 8 and honest.distances["l2"][5] == 0
    assert_close_above(honest.distances["linf"][correct], known.exact_distances("linf", T, X)[correct])
    interval = binomtest(3, 8).proportion_ci(method="wilson")
    assert honest.robust_accuracy("linf", 0.3) == pytest.approx((3 / 8, interval.low, interval.high))
    assert [honest.robust_accuracy("l2", budget).value for budget in (0, np.inf)] == [7 / 8, 0]
    assert honest.warnings == [] and "No problem detected" in repr(honest)


def test_files_keep_names_as_text_and_are_not_replaced(honest, tmp_path):
    honest.save(tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script>" not in page and "&lt;script&gt;" in page and "<b>.png" not in page
    assert page.count('src="data:image/png') == 3 and "http" not in page.replace(" ", "").split("base64")[0]
    rows = list(csv.DictReader((tmp_path / "inputs.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 16 and (rows[0]["class"], rows[0]["name"], rows[5]["status"]) == (
        "'=1+1",
        "'@0<b>.png",
        "ALREADY",
    )
    assert json.loads((tmp_path / "summary.json").read_text("utf-8"))["norms"]["l2"]["statuses"]["FOUND"] == 7
    assert np.array_equal(cw.load(tmp_path / "l2.npz").x, honest.results["l2"].x)
    assert honest._repr_html_().startswith("<iframe")
    with pytest.raises(FileExistsError):
        honest.save(tmp_path)


@pytest.mark.slow
def test_a_gradient_that_no_rule_repairs_is_called_out():
    evaluation = evaluate(cw.models.bpda(T, lambda x: 0 * T(x)), surrogate=T, passes=TOO_FEW)
    assert "bpda" in warnings_of(evaluation)["zero gradients"]
    assert any("surrogate" in sign.finding for sign in evaluation.warnings)
    # What beat the attack is kept.
    assert evaluation.distances["l2"][4] < 0.21


@pytest.mark.slow
def test_by_default_a_misleading_gradient_does_not_change_the_answer(honest):
    evaluation = evaluate(cw.models.bpda(T, lambda x: -T(x)), passes=None)
    np.testing.assert_allclose(evaluation.distances["l2"], honest.distances["l2"], rtol=0.03)


@pytest.mark.slow
def test_misleading_gradients_are_called_out():
    backwards = cw.models.bpda(T, lambda x: -T(x))
    evaluation = evaluate(backwards, passes=TOO_FEW)
    assert {"failures", "gradient masking"} <= set(warnings_of(evaluation))
    assert evaluation.results["l2"].success.all()


@pytest.mark.parametrize(("labels", "accuracy"), [(0, 0.6), (1, 0.4)])
@pytest.mark.slow
def test_a_random_models_accuracy_is_its_share_of_correct_draws(labels, accuracy):
    def right_in_three_of_five(x, key):
        return T(x) * jnp.where(jax.random.uniform(key, (len(x), 1)) < 0.6, 1, -1)

    evaluation = evaluate(cw.models.eot(right_in_three_of_five), X - X / 2, labels, "l2")
    assert evaluation.clean_accuracy == pytest.approx(accuracy, abs=0.03)
    assert evaluation.robust_accuracy("l2", 0.1).value <= evaluation.clean_accuracy


@pytest.mark.slow
def test_a_rejected_input_is_not_correct():
    evaluation = evaluate(cw.models.guarded(T, lambda x, logits: 0.15 - x[:, 0]))
    assert evaluation.clean_accuracy == evaluation.robust_accuracy("l2", 0.1).value == 1 / 8


@pytest.mark.slow
def test_uint8_data_for_a_model_of_unit_inputs_is_refused():
    pixels, labels = np.uint8([[200, 20], [10, 90], [99, 3], [0, 255]]), [0, 1, 0, 1]
    with pytest.raises(ValueError, match="x / 255"):
        evaluate(lambda x: 2 * x, pixels, labels, "linf")
    with pytest.raises(ValueError, match="x / 255"):
        evaluate(lambda x: 2 * x, pixels[1::2], 1, "linf")
    evaluation = evaluate(lambda x: 2 * x, pixels, labels, "linf", bounds=(0, 255))
    assert evaluation.distances["linf"].tolist() == [91, 41, 49, 128]
    with pytest.raises(ValueError, match="own units"):
        evaluation.robust_accuracy("linf", 0.3)
    assert evaluate(lambda x: 2 * x + np.float32([9, 0]), pixels, labels, "linf").clean_accuracy == 1


@pytest.mark.slow
def test_unit_data_with_pixel_bounds_is_called_out():
    with pytest.warns(UserWarning, match=r"\[0, 1\].*\(0, 255\)"):
        assert "units" in warnings_of(evaluate(T, bounds=(0, 255)))


@pytest.mark.parametrize("stored", [np.float16, lambda x: np.float32(np.round(x, 5))])
@pytest.mark.slow
def test_budgets_are_compared_in_levels(stored):
    levels = np.arange(140, 156)
    # Each input needs exactly 156 - level levels.
    evaluation = evaluate(
        two_classes(-9 * 155.5 / 255), stored(np.repeat(levels[:, None], 4, 1) / 255), 0, "linf", levels=256
    )
    assert [evaluation.robust_accuracy("linf", k / 255).value for k in range(17)] == [1 - k / 16 for k in range(17)]


@pytest.mark.slow
def test_a_model_that_rounds_coarsely_is_called_out():
    evaluation = evaluate(lambda x: (T(x) + 30).astype(jnp.bfloat16))
    assert "float32" in warnings_of(evaluation)["coarse rounding"]


@pytest.mark.slow
def test_a_short_budget_and_wrong_labels_are_called_out():
    assert "near chance" in warnings_of(evaluate(T, X, 1 - LABELS, "l2"))

    def curved(x):
        return jnp.stack([0 * x[:, 0], jnp.exp(T(x)[:, 1]) - 1], 1)

    assert "passes" in warnings_of(evaluate(curved, X[:5], LABELS[:5], "l2", passes=3))["still falling"]


def test_numerical_trouble_is_not_counted_as_robust():
    evaluation = evaluate(two_classes(bias=np.nan))
    assert evaluation.robust_accuracy("l2", 0.1).value == 0 and "non-finite values" in warnings_of(evaluation)
    assert "Warning" in evaluation.to_html()


@pytest.mark.slow
def test_further_attacks_are_merged_per_input():
    evaluation = evaluate(T, X, LABELS, "l2", attacks=[cw.baselines.deepfool(overshoot=1.0)])
    assert_close_above(evaluation.distances["l2"][4], 0.2)
    assert "DeepFool" in evaluation.results["l2"].record.attack


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, LABELS, "l3"), {}, "norm"),
        ((X[:0], LABELS[:0]), {}, "no inputs"),
        ((X, LABELS), {"class_names": ["a"]}, "class_names"),
        ((np.zeros((1, 20_000), np.float32), [0]), {"attacks": [cw.baselines.jsma()]}, "JSMA-Z"),
        ((np.broadcast_to(X[0], (2**29, 4)), 0), {}, "limit"),
    ],
)
def test_bad_calls_fail_before_any_work(arguments, options, message):
    with known.compilations() as seen, pytest.raises(ValueError, match=message):
        evaluate(lambda x: T(x[:, :4]), *arguments, **options)
    assert not any("advance" in str(entry) for entry in seen)


@pytest.mark.slow
def test_a_small_transformer():
    from flax import nnx

    rngs = nnx.Rngs(0)
    embed, head = nnx.Linear(4, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)
    attend, norm = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)

    def model(x):
        tokens = embed(x - 0.5)
        return head((tokens + attend(norm(tokens))).mean(1))

    x = np.asarray(jax.random.uniform(jax.random.key(0), (4, 6, 4)))
    known.assert_real(known.run(cw.attacks.minimal("l2", passes=100), model, x), model, x)
