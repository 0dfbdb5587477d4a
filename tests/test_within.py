"""`cw.attacks.within` fools just those inputs whose exact minimum is inside the budget."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from tests import known
from tests.known import MINIMA, ORDERS, X, quick, run, two_classes

within = cw.attacks.within


def assert_decides(result, model, x, least, budget, slack=0.01, **options):
    """Inputs within `slack` below the budget may go either way."""
    assert result.success[least <= budget * (1 - slack)].all() and not result.success[least > budget].any()
    assert np.all(result.status[~result.success] == cw.Status.NOT_FOUND)
    assert np.array_equal(result.x[~result.success], x[~result.success])
    fooled = jax.tree.map(lambda leaf: leaf[result.success], result)
    known.assert_real(fooled, model, x[result.success], **options)
    assert np.all(fooled.distance <= np.float32(budget))


@pytest.mark.parametrize("norm", quick(MINIMA, "linf"))
@pytest.mark.parametrize("classes", quick((2, 10), 10))
def test_linear_models(norm, classes):
    model, x = known.random_linear(1, classes=classes, count=16)
    least = known.exact_distances(norm, model, x)
    for budget in np.sort(least)[[3, 12]] * 1.002:
        assert_decides(run(within(norm, budget), model, x), model, x, least, budget, slack=0.001)


@pytest.mark.slow
def test_among_a_thousand_classes_the_nearest_need_not_be_likely():
    model, x = known.random_linear(2, classes=1000, count=8)
    least = known.exact_distances("linf", model, x)
    budget = np.median(least)
    assert_decides(run(within("linf", budget), model, x), model, x, least, budget)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l1", "l0"])
def test_relu_nets_against_an_exact_solver(norm):
    for seed in range(4):
        random = np.random.default_rng(seed)
        weights = random.normal(size=(6, 8)), random.normal(size=8), random.normal(size=(8, 2))
        model, x = jax.tree_util.Partial(known.relu_net, weights), random.uniform(0, 1, (1, 6)).astype(np.float32)
        label = int(model(x).argmax())
        if np.isfinite(least := known.exact_on_relu_net(norm, weights, x[0], label, 1 - label)):
            assert run(within(norm, 1.02 * least), model, x).success.all()
            assert not run(within(norm, 0.98 * least), model, x).success.any()


@pytest.mark.slow
def test_passes_go_to_the_inputs_near_the_edge():
    x = np.repeat(np.float32([[0.6], [0.5], [0.05]]), 4, 1)
    attack = within("linf", 0.999 / 9)
    easy, edge, far = run(attack, two_classes(), x).passes
    assert easy <= 5 and far <= 70 and 10 * far < edge <= 2002
    assert 5 * edge < run(within("linf", 0.999 / 9, passes=20_000), two_classes(), x).passes[1] <= 20_002
    assert run(within("linf", 0.999 / 9, passes=7), two_classes(), x).passes.max() == 9


@pytest.mark.slow
@pytest.mark.parametrize("norm", MINIMA)
def test_a_target_must_beat_every_class(norm):
    model, x = known.random_linear(3, classes=5)
    least = run(cw.attacks.minimal(norm), model, x, targets=3).distance
    result = run(within(norm, 1.02 * np.median(least)), model, x, targets=3)
    assert result.success[least <= np.median(least)].all() and not result.success[least > 1.3 * np.median(least)].any()
    assert np.all(model(result.x[result.success]).argmax(1) == 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float16])
def test_a_budget_of_whole_levels_is_used_in_full(dtype):
    levels, unit = np.arange(140, 156), 255 if dtype == np.uint8 else 1
    # Each input needs exactly 156 - level levels.
    model = two_classes(-9 * 155.5 / 255, unit=unit)
    x = (np.repeat(levels[:, None], 4, 1) / (255 / unit)).astype(dtype)
    for k in (1, 8, 8.9):
        result = run(within("linf", k * unit / 255), model, x, 0, levels=256)
        assert np.array_equal(result.success, 156 - levels <= k)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l2", "l1", "l0"])
def test_results_on_levels_stay_inside(norm):
    model, x = known.random_linear(4, count=16)
    x = np.round(x * 255).astype(np.float32) / 255
    least = known.exact_distances(norm, model, x)
    result = run(within(norm, budget := np.median(least)), model, x, levels=256)
    assert result.success[least <= 0.98 * budget].all() and np.all(result.distance[result.success] <= 1.00002 * budget)
    np.testing.assert_allclose(result.x * 255, np.round(result.x * 255), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "dtype"), [("l2", np.float16), ("linf", np.float64)])
def test_rounding_never_leaves_the_budget(norm, dtype):
    model, x = known.random_linear(5, count=16)
    x = (0.999 * x.astype(float)).astype(dtype)
    least = known.exact_distances(norm, model, x)
    result = run(within(norm, budget := np.median(least)), model, x)
    assert result.success[least <= 0.97 * budget].all() and result.x.dtype == dtype
    assert np.linalg.norm(result.x.astype(float) - x, ORDERS[norm], axis=1).max() <= budget * (1 + 1e-7)


@pytest.mark.slow
def test_a_mask_a_confidence_an_objective_and_restarts():
    # Without the first feature, a margin of 0.5 takes 1.5 / 5.
    options = {"mask": [0, 1, 1, 1], "confidence": 0.5}
    attack = functools.partial(within, "linf", objective=cw.objectives.f6, restarts=2)
    result = run(attack(0.301), two_classes(), X, **options)
    assert result.success.all() and result.x[0, 0] == 0.5 and result.margin >= 0.5
    assert result.record.attack == "within('linf', 0.301, passes=2000, objective=f6, restarts=2)"
    once, twice = (
        run(build(0.2), two_classes(), X, **options) for build in (functools.partial(within, "linf"), attack)
    )
    assert not twice.success.any() and twice.passes - 2 == 2 * (once.passes - 2)


@pytest.mark.slow
def test_budgets_may_be_traced_or_zero():
    fooled = jax.vmap(lambda budget: within("l2", budget)(two_classes(), X).success[0])(jnp.array([0, 0.199, 0.201]))
    assert fooled.tolist() == [False, False, True]
    assert not run(within("l0", 0.9), two_classes(), X).success.any()
    assert run(within("l2", 0), two_classes(), X, [1]).status == cw.Status.ALREADY


T = two_classes()
HIDDEN = {
    "rounded": lambda x: T(jnp.round(x * 200) / 200),
    "backwards": cw.models.bpda(T, lambda x: -T(x)),
    "flat": cw.models.bpda(T, lambda x: 0 * T(x)),
    "scores": cw.models.black_box(known.margin_in_numpy, output="scores"),
    "labels": cw.models.black_box(lambda x: known.margin_in_numpy(x)[:, 0] > 0),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "norm"), [("rounded", "linf"), ("backwards", "l2"), ("flat", "linf"), ("scores", "l2"), ("labels", "linf")]
)
def test_a_hidden_gradient_does_not_look_like_robustness(name, norm):
    result = run(within(norm, 1.1 * MINIMA[norm]), HIDDEN[name], np.float32([X[0], X[0] / 5]), 0)
    assert result.success.tolist() == [True, False] and result.distance[0] <= 1.1 * MINIMA[norm]
    assert result.passes[0] < 1500


@pytest.mark.slow
def test_a_lucky_draw_does_not_end_the_search():
    def noisy(x, key):
        return T(x + 0.05 * jax.random.normal(key, x.shape))

    # Nine draws in ten are fooled from (1 + 1.28 · 0.25) / 5 = 0.264 on.
    model, x = cw.models.eot(noisy), X - np.linspace(0, 0.005, 8, dtype=np.float32)[:, None]
    assert run(within("l2", 0.3), model, x, 0).success.all()
    assert not run(within("l2", 0.24), model, x, 0).success.any()


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l1", "l0"])
def test_an_adversarially_trained_net_against_its_exact_minima(norm):
    with np.load(Path(__file__).parent / "saved" / "robust-net.npz") as saved:
        model = jax.tree_util.Partial(known.relu_net, [saved[f"arr_{layer}"] for layer in range(3)])
        x, labels, least = saved["x"], saved["labels"], saved[norm]
    for budget in np.quantile(least, [0.25, 0.5, 0.75]) * 1.001:
        assert_decides(run(within(norm, budget), model, x, labels), model, x, least, budget, slack=0.02)


@pytest.mark.parametrize("budget", [-1, np.nan, np.inf, "8/255", [0.1, 0.2], None])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="one finite number"):
        within("linf", budget)


def test_a_fraction_is_refused_on_whole_numbers():
    with pytest.raises(ValueError, match="budget of 8"):
        run(within("linf", 8 / 255), two_classes(), np.uint8(255 * X))
