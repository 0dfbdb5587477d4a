"""Goals other than one class, against exact solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from tests import exact, known
from tests.exact import assert_near_minima
from tests.known import X, assert_close_above, quick, run

ATTACKS = {name: attack for name, attack in known.STRONG.items() if "l0" not in name}
MINIMAL = ATTACKS["minimal-l2"]
RANDOM = np.random.default_rng(0)
WEIGHTS, ROWS = RANDOM.normal(size=(30, 6)), RANDOM.uniform(-0.1, 1.1, (8, 30)).clip(0, 1).astype(np.float32)
MODEL = known.linear(WEIGHTS, -0.5 * WEIGHTS.sum(0))
LOGITS = np.asarray(MODEL(ROWS))
TAGS = np.int32(LOGITS > 0)


def slack(name):
    """The paper's attacks follow whichever way leads first, and do not compare them."""
    return 0.03 if "minimal" in name else 0.15


def ranks(logits, labels):
    return np.sum(logits > np.take_along_axis(np.asarray(logits), labels[:, None], 1), 1)


@pytest.mark.parametrize("name", quick(ATTACKS, "minimal-l2"))
def test_leaving_the_top_k(name):
    labels = LOGITS.argmax(1)
    result = run(ATTACKS[name], MODEL, ROWS, labels, goal=cw.goals.top_k(3))
    minima = [exact.leaving_top_k(result.norm, MODEL, *row, 3) for row in zip(ROWS, labels, strict=True)]
    assert_near_minima(result.distance, minima, slack(name))
    assert np.all(ranks(MODEL(result.x), labels) >= 3) and "top_k(3)" in str(result)


@pytest.mark.parametrize("name", ["minimal-l1", "minimal-linf", "l2"])
@pytest.mark.slow
def test_entering_the_top_k(name):
    targets = LOGITS.argmin(1)
    result = run(ATTACKS[name], MODEL, ROWS, targets=targets, goal=cw.goals.top_k(2))
    minima = [exact.entering_top_k(result.norm, MODEL, *row, 2) for row in zip(ROWS, targets, strict=True)]
    assert_near_minima(result.distance, minima, slack(name))
    assert np.all(ranks(MODEL(result.x), targets) < 2)


@pytest.mark.parametrize("name", ["minimal-l2", "linf"])
@pytest.mark.slow
def test_flipping_any_tag(name):
    result = run(ATTACKS[name], MODEL, ROWS, TAGS, goal=cw.goals.multilabel())
    minima = [
        min(exact.reaching_tags(result.norm, MODEL, x, 1 - tags, [tag]) for tag in range(6))
        for x, tags in zip(ROWS, TAGS, strict=True)
    ]
    assert_near_minima(result.distance, minima, slack(name))
    assert np.array_equal(result.prediction, MODEL(result.x) > 0) and np.all((result.prediction != TAGS).any(1))


@pytest.mark.parametrize("name", ["minimal-l1", "minimal-linf", "l2"])
@pytest.mark.slow
def test_reaching_a_set_of_tags(name):
    wanted = TAGS ^ np.int32([1, 0, 1, 0, 0, 1])
    result = run(ATTACKS[name], MODEL, ROWS, targets=wanted, goal=cw.goals.multilabel())
    minima = [exact.reaching_tags(result.norm, MODEL, *row) for row in zip(ROWS, wanted, strict=True)]
    assert_near_minima(result.distance, minima, slack(name))
    assert np.array_equal(MODEL(result.x) > 0, wanted)


def above(output, label):
    return output - label - 0.5


@pytest.mark.parametrize("name", quick(["minimal-linf", "linf"], "minimal-linf"))
def test_a_regression_margin(name):
    result = run(ATTACKS[name], lambda x: MODEL(x)[:, 0], ROWS, LOGITS[:, 0], goal=above)
    assert_near_minima(result.distance, [exact.least_change(result.norm, WEIGHTS[:, 0], 0.5, -x, 1 - x) for x in ROWS])
    np.testing.assert_allclose(result.prediction, MODEL(result.x)[:, 0], atol=1e-5)
    assert np.array_equal(result.label, LOGITS[:, 0])


@pytest.mark.parametrize("name", ["minimal-l2", "l2"])
@pytest.mark.slow
def test_an_embedding_leaves_its_own_place_where_the_gradient_is_undefined(name):
    def moved(output, label):
        return jnp.linalg.norm(output - label) - 0.3

    result = run(ATTACKS[name], lambda x: (x * np.float32([1, 3, 1, 1])).reshape(-1, 2, 2), X, goal=moved)
    assert_close_above(result.distance, 0.1, 0.03)
    assert result.label.shape == result.prediction.shape == (1, 2, 2)


def by_brightness(x):
    """Each pixel's class is 0 below 0.5 and 1 above. Class 2 never wins."""
    return jnp.concatenate([0.5 - x, x - 0.5, 0 * x - 1], -1)


IMAGES = RANDOM.uniform(0.02, 0.98, (2, 5, 6, 1)).astype(np.float32)
MAPS = np.int32(IMAGES[..., 0] > 0.5)
MAPS[1, 0] = 255


def least_for_pixels(norm, share):
    gaps = (np.sort(np.abs(image - 0.5)[labels != 255].ravel()) for image, labels in zip(IMAGES, MAPS, strict=True))
    return [np.linalg.norm(own[: int(np.ceil(share * len(own) - 1e-9))], known.ORDERS[norm]) for own in gaps]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minimal-l2", "minimal-l0", "linf", "l0"])
def test_a_share_of_the_pixels(name):
    result = run(known.STRONG[name], by_brightness, IMAGES, MAPS, goal=cw.goals.segmentation(0.8, ignore=255))
    assert_near_minima(result.distance, least_for_pixels(result.norm, 0.8), 0.15)
    wrong = (result.prediction != MAPS) & (MAPS != 255)
    assert np.all(wrong.sum((1, 2)) >= [24, 20]) and np.array_equal(result.label, MAPS)


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.slow
def test_a_budget_for_a_map_on_levels(norm):
    x, options = (
        np.round(IMAGES * 255) / np.float32(255),
        {"goal": cw.goals.segmentation(0.8, ignore=255), "levels": 256},
    )
    least = least_for_pixels(norm, 0.8)
    for budget, fooled in ((1.05 * max(least), True), (0.95 * min(least), False)):
        result = run(cw.attacks.within(norm, budget, passes=300), by_brightness, x, MAPS, **options)
        assert np.all(result.success == fooled) and np.all(result.distance[result.success] <= budget)


FORMS = {
    "channels first": lambda x: {"out": jnp.moveaxis(by_brightness(x), -1, 1)},
    "a saturated softmax": lambda x: jax.nn.softmax(1000 * by_brightness(x)),
    "one logit": lambda x: x[..., 0] - 0.5,
    "one probability": lambda x: jax.nn.sigmoid(1000 * (x - 0.5)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_the_forms_of_a_segmentation(form):
    result = run(ATTACKS["minimal-linf"], FORMS[form], IMAGES, MAPS, goal=cw.goals.segmentation(0.8, ignore=255))
    assert_near_minima(result.distance, least_for_pixels("linf", 0.8))


@pytest.mark.slow
def test_a_target_map_and_the_models_own():
    attack, goal = ATTACKS["minimal-linf"], cw.goals.segmentation(1.0)
    result = run(attack, by_brightness, IMAGES, targets=np.ones((2, 5, 6), int), goal=goal)
    assert_near_minima(result.distance, (0.5 - IMAGES).max((1, 2, 3)))
    for model in (by_brightness, FORMS["one logit"]):
        result = run(attack, model, IMAGES, goal=goal)
        assert_near_minima(result.distance, np.abs(0.5 - IMAGES).max((1, 2, 3)))


@pytest.mark.slow
def test_tags_as_saturated_probabilities():
    goal = cw.goals.multilabel()
    expected = run(MINIMAL, MODEL, ROWS, goal=goal).distance
    result = run(MINIMAL, lambda x: jax.nn.sigmoid(100 * MODEL(x)), ROWS, TAGS.astype(bool), goal=goal)
    np.testing.assert_allclose(result.distance, expected, rtol=0.01)


GOALS = {
    "top_k": (MODEL, ROWS, LOGITS.argmax(1), cw.goals.top_k(2)),
    "multilabel": (MODEL, ROWS, TAGS, cw.goals.multilabel()),
    "segmentation": (by_brightness, IMAGES, MAPS, cw.goals.segmentation(0.8, ignore=255)),
    "margin": (lambda x: MODEL(x)[:, :1], ROWS, LOGITS[:, 0], above),
}


@pytest.mark.parametrize("name", GOALS)
@pytest.mark.slow
def test_each_goal_is_evaluated_saved_and_resumed(name, tmp_path):
    model, x, labels, goal = GOALS[name]
    least = run(ATTACKS["minimal-linf"], model, x, labels, goal=goal).distance
    budget = float(np.mean(np.sort(least)[len(x) // 2 - 1 :][:2]))
    options = {"norms": "l2", "budgets": {"linf": budget}, "checkpoint": tmp_path / "checkpoint", "progress": False}
    evaluation = cw.evaluate(model, x, labels, goal=goal, **options)
    assert evaluation.clean_accuracy == 1 and evaluation.robust_accuracy("linf", budget).value == 0.5
    assert evaluation.warnings == []
    evaluation.save(tmp_path / "report")
    loaded = cw.load(tmp_path / "report")
    assert loaded.to_html() == evaluation.to_html() and loaded.results["l2"].record.goal in loaded.to_html()
    again = cw.evaluate(model, x, labels, goal=goal, **options)
    assert np.array_equal(again.results["l2"].x, evaluation.results["l2"].x)


@pytest.mark.parametrize("name", ["multilabel", "margin"])
@pytest.mark.slow
def test_a_goal_under_jit_on_levels_and_with_defences(name):
    model, x, labels, goal = GOALS[name]
    x = np.round(x * 255) / np.float32(255)
    plain = jax.jit(lambda x, labels: MINIMAL(model, x, labels, goal=goal, levels=256))(x, labels)
    assert plain.success.all() and np.allclose(np.round(255 * plain.x), 255 * plain.x, atol=1e-3)
    noisy = cw.models.eot(lambda x, key: model(x + 1e-3 * jax.random.normal(key, x.shape)))
    result = run(MINIMAL, cw.models.guarded(noisy, lambda x, _: x.reshape(len(x), -1).sum(1)), x, labels, goal=goal)
    assert result.success.all() and result.distance.mean() < 1.3 * plain.distance.mean()


@pytest.mark.parametrize("name", [name for name in known.BASELINES if name != "jsma"])
@pytest.mark.slow
def test_the_baselines_take_a_goal(name):
    assert run(known.BASELINES[name], MODEL, ROWS, TAGS, goal=cw.goals.multilabel()).success.all()


@pytest.mark.slow
def test_a_black_box_regressor():
    result = run(MINIMAL, cw.models.black_box(lambda x: x @ [4, 2, 2, 1]), X, [4.5], goal=above)
    assert_close_above(result.distance, 0.1, 0.05)


@pytest.mark.slow
def test_a_checkpoint_knows_its_goal(tmp_path):
    def within_reach(by):
        return run(MINIMAL, MODEL, ROWS, goal=lambda output, label: output[0] - label[0] - by, checkpoint=tmp_path)

    within_reach(0.5)
    with pytest.raises(ValueError, match="differs in its settings"):
        within_reach(0.6)


@pytest.mark.parametrize(
    ("model", "x", "labels", "goal", "message"),
    [
        (MODEL, ROWS, None, cw.goals.top_k(6), "more than 6 classes"),
        (MODEL, ROWS, None, cw.goals.multilabel, "must be built"),
        (MODEL, ROWS, None, "top5", "one of cw.goals"),
        (MODEL, ROWS, TAGS + 1, cw.goals.multilabel(), "0 or 1"),
        (MODEL, ROWS, TAGS[:, 0], cw.goals.multilabel(), r"must be \(8, 6\)"),
        (MODEL, ROWS, LOGITS, above, r"one float.*shape \(6,\)"),
        (MODEL, ROWS, LOGITS[:3], above, "a row for each"),
        (by_brightness, IMAGES, MAPS, None, "goal of its own"),
        (by_brightness, IMAGES, MAPS, cw.goals.segmentation(), "row 1.*ignore=255"),
        (by_brightness, IMAGES[:, :3, :3], MAPS[:, :3, :3], cw.goals.segmentation(), "class_axis"),
        (lambda x: x, IMAGES[..., 0], None, cw.goals.segmentation(), "Cannot tell which axis"),
        (cw.models.black_box(lambda x: x), ROWS, None, cw.goals.multilabel(), "black box cannot"),
    ],
)
def test_a_bad_goal_names_its_cause(model, x, labels, goal, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(MINIMAL, model, x, labels, goal=goal)


def test_what_needs_classes_refuses_another_goal():
    with pytest.raises(ValueError, match="JSMA.*top_k"):
        run(cw.baselines.jsma(), MODEL, ROWS, goal=cw.goals.top_k(2))
    with pytest.raises(ValueError, match="target_cases.*multilabel"):
        cw.target_cases(MINIMAL, MODEL, ROWS, goal=cw.goals.multilabel())
