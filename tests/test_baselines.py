"""The baselines against their definitions, and their failure on a distilled net."""

import itertools

import jax
import numpy as np
import pytest

import cw_jax as cw
from cw_jax.baselines.jsma import _best_pair
from tests import known
from tests.known import BASELINES, X, assert_close_above, quick, run, three_classes, two_classes


@pytest.mark.parametrize(("name", "slack"), [("fgs", 0.011), ("igs", 0.011), ("lbfgs", 0.03)])
def test_optimal_on_a_linear_model(name, slack):
    model, x = known.random_linear(0)
    attack = BASELINES[name]
    assert_close_above(attack(model, x).distance, known.exact_distances(attack.norm, model, x), slack)


@pytest.mark.slow
def test_igs_ends_where_its_number_of_steps_is_a_matter_of_rounding():
    """One of these inputs tries a radius of 48 steps and one float32 rounding."""
    model, x = known.random_linear(0, features=16, classes=4, count=70)
    known.assert_real(run(BASELINES["igs"], model, x), model, x)


def test_deepfool_takes_one_step_to_the_nearest_boundary_not_the_likeliest_class():
    result = BASELINES["deepfool"](three_classes(), X)
    assert result.prediction == 1
    np.testing.assert_allclose(result.distance, 0.2 * 1.02, rtol=1e-3)


def test_fgs_finds_a_window_that_bisection_would_miss():
    def model(x):
        return two_classes()(x) * 0 + np.float32([0, 1]) * (0.03 - abs(x[:, :1] - 0.65))

    assert_close_above(BASELINES["fgs"](model, X).distance, 0.12, 0.011)


@pytest.mark.parametrize("features", [12, 300])
def test_jsma_changes_the_pair_that_brute_force_picks(features):
    weights = np.random.default_rng(features).normal(size=(features, 3))
    alpha, beta = weights[:, 1], weights[:, 0] + weights[:, 2]
    pairs = [list(pair) for pair in itertools.combinations(range(features), 2)]
    best = max(pairs, key=lambda pair: max(alpha[pair].sum(), 0) * max(-beta[pair].sum(), 0))
    bias = np.array([0.01, 0, -50])
    result = BASELINES["jsma"](known.linear(weights, bias), np.zeros((1, features), np.float32), targets=1)
    assert np.flatnonzero(result.x[0]).tolist() == best


def test_jsma_refuses_a_large_image_before_allocating():
    with pytest.raises(ValueError, match="16,384"):
        run(BASELINES["jsma"], lambda x: x[:, 0, 0], np.zeros((1, 224, 224, 3), np.float32))


@pytest.mark.parametrize("name", quick(BASELINES, "fgs"))
def test_saturated_probabilities_stop_each_baseline(name):
    attack = getattr(cw.baselines, name)(probabilities=True)
    assert attack(two_classes(), X).success[0]
    assert not attack(two_classes(scale=1000), X).success[0]
    assert BASELINES[name](two_classes(scale=1000), X).success[0]


@pytest.mark.parametrize("opposition", [-1.0, 0.0, 0.9, 1.0])
def test_jsma_finds_the_pair_that_trying_them_all_does(opposition):
    """The more α and β rise together, the more values contend. Rounding makes ties."""
    random, best_pair = np.random.default_rng(0), jax.jit(_best_pair)
    for _ in range(20):
        alpha = random.normal(size=300).round(1)
        beta = (opposition * alpha + np.sqrt(1 - opposition**2) * random.normal(size=300) - 0.3).round(1)
        alpha[random.random(300) < 0.2] = -np.inf
        scores = np.maximum(alpha[:, None] + alpha, 0) * np.maximum(-beta[:, None] - beta, 0) * (1 - np.eye(300))
        (p, q), found = best_pair(alpha.astype(np.float32), beta.astype(np.float32))
        assert found and scores[p, q] == pytest.approx(scores.max(), rel=1e-4)
