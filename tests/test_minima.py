"""Attacks against minima from closed forms and from an exact solver."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from tests.known import (
    ALL,
    MINIMAL,
    PAPER,
    STRONG,
    assert_close_above,
    assert_real,
    exact_distances,
    exact_on_relu_net,
    linear,
    quick,
    random_linear,
    relu_net,
    run,
)


@pytest.mark.parametrize("name", quick(STRONG, "minimal-linf"))
def test_linear_model_with_a_box_and_a_target(name):
    attack, ratios = STRONG[name], []
    for seed in range(4):
        model, x = random_linear(seed)
        result = attack(model, x, targets=1 - model(x).argmax(1))
        assert_real(result, model, x)
        ratios.append(result.distance / exact_distances(attack.norm, model, x))
    if name == "l0":
        assert np.min(ratios) >= 1 and np.mean(ratios) <= 1.3
    else:
        assert_close_above(ratios, 1, {"linf": 0.12, "minimal-l0": 1e-6}.get(name, 0.01))


@pytest.mark.parametrize("name", quick(MINIMAL, "minimal-l0"))
def test_minimal_finds_the_nearest_of_ten_classes(name):
    attack = MINIMAL[name]
    for seed in range(3):
        model, x = random_linear(seed, features=200, classes=10)
        assert_close_above(
            attack(model, x).distance, exact_distances(attack.norm, model, x), 1e-6 if "l0" in name else 0.01
        )


@pytest.mark.parametrize("attack", [PAPER["l0"], MINIMAL["minimal-l0"]])
@pytest.mark.slow
def test_l0_counts_a_pixel_once(attack):
    # Each value buys at most 0.5 of the 2.2 needed: five values, or two pixels of three.
    model, x = linear(np.tile([0, 1], (75, 1)), [0, -39.7]), np.full((1, 5, 5, 3), 0.5, np.float32)
    assert attack(model, x).distance == 2
    assert attack(model, x.transpose(0, 3, 1, 2)).distance == 2
    assert attack(model, x, channel_axis=None).distance == 5


@pytest.mark.slow
@pytest.mark.optimised
def test_l0_rounds_stay_practical_on_a_large_image():
    weights = np.zeros((299 * 299 * 3, 2))
    weights[:, 1] = np.random.default_rng(0).normal(size=len(weights))
    model, x = linear(weights, [0, -weights.sum() / 2 - 200]), np.full((1, 299, 299, 3), 0.5, np.float32)
    gains = np.sort(np.abs(weights[:, 1]).reshape(-1, 3).sum(1) / 2)[::-1]
    result = PAPER["l0"](model, x)
    assert_close_above(result.distance, np.searchsorted(np.cumsum(gains), 200) + 1, 0.3)
    assert result.passes[0] < 2000


@pytest.mark.parametrize("norm", ["linf", "l1", "l0"])
@pytest.mark.slow
def test_minimal_matches_an_exact_solver_on_a_relu_net(norm):
    random = np.random.default_rng(0)
    first = random.normal(size=(8, 10))
    weights = (first, -0.5 * first.sum(0), random.normal(size=(10, 3)))
    model = jax.tree_util.Partial(relu_net, jax.tree.map(jnp.float32, weights))
    x = random.uniform(size=(8, 8)).astype(np.float32)
    exact = [
        min(exact_on_relu_net(norm, weights, row, label, target) for target in range(3) if target != label)
        for row, label in zip(x, np.asarray(model(x).argmax(1)), strict=True)
    ]
    ratios = np.asarray(cw.attacks.minimal(norm)(model, x).distance) / exact
    assert ratios.min() > 0.999 and ratios.mean() < 1.02


@pytest.mark.slow
@pytest.mark.optimised
def test_targeted_minimal_keeps_up_with_the_papers_attack_on_every_target(mnist):
    x, labels = cw.zoo.digits(2)
    quick, long = (
        cw.target_cases(attack, mnist, x, labels, progress=False).every.distance
        for attack in (cw.attacks.minimal("l2", passes=100), cw.attacks.l2(steps=40))
    )
    assert np.max(quick / long) < 1.15 and np.mean(quick / long) < 1.02


@pytest.mark.slow
def test_l0_finds_one_large_change_where_the_l2_minimum_is_many_small_ones():
    def model(x):
        return jnp.stack([jnp.ones(len(x)), 0.08 * x[:, 1:].sum(1) + 0.03 * x[:, 0] + 1.5 * x[:, 0] ** 2], 1)

    assert cw.attacks.l0()(model, np.zeros((1, 60), np.float32)).distance[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l1", "l0"])
def test_minimal_stays_strong_on_an_adversarially_trained_net(norm):
    """`experiments/train_robust.py` made the net, and solved for its minima."""
    with np.load(Path(__file__).parent / "saved" / "robust-net.npz") as saved:
        model = jax.tree_util.Partial(relu_net, [saved[f"arr_{layer}"] for layer in range(3)])
        ratios = cw.attacks.minimal(norm, passes=300)(model, saved["x"], saved["labels"]).distance / saved[norm]
    assert ratios.min() > 0.999 and ratios.mean() < 1.03


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
@pytest.mark.optimised
def test_each_attack_as_users_compile_it(name, mnist):
    x, labels = cw.zoo.digits(2)
    assert_real(run(ALL[name], mnist, x, labels, levels=256), mnist, x)
