"""Goals, bounds, masks and levels, on models with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import cw_jax as cw
from tests import known
from tests.known import ALL, STRONG, X, assert_close_above, assert_real, linear, quick, run, three_classes, two_classes

L2 = {"l2": STRONG["l2"], "tanh": cw.attacks.l2(constraint=cw.constraints.tanh), "minimal": STRONG["minimal-l2"]}


@pytest.mark.parametrize("name", quick(L2, "minimal"))
@pytest.mark.parametrize(
    ("model", "x", "options", "minimum"),
    [
        (three_classes(), X, {"targets": 1}, 0.2),
        (three_classes(), X, {"targets": 2}, 0.08**0.5),
        (three_classes(-20_000), X, {"targets": 1}, 0.2),
        (two_classes(), X, {"confidence": 1}, 0.4),
        (two_classes(bias=-1), 0 * X, {}, 0.2),
        (two_classes(), X, {"bounds": (0, [0.6, 1, 1, 1])}, 0.05**0.5),
        (two_classes(), X, {"bounds": ([0.5, 0, 0, 0], [0.5, 1, 1, 1])}, 1 / 3),
        (two_classes(), X, {"bounds": (-np.inf, np.inf)}, 0.2),
        (two_classes(bias=-5004.5), X, {"bounds": (0, np.inf)}, 1000),
    ],
)
def test_known_l2_distances(name, model, x, options, minimum):
    result = run(L2[name], model, x, **options)
    assert_real(result, model, x, np.broadcast_arrays(*options.get("bounds", (0, 1))), options.get("confidence", 0))
    assert_close_above(result.distance, minimum)


@pytest.mark.parametrize("name", quick(STRONG, "minimal-l2", "l2"))
def test_an_impossible_goal(name):
    result = STRONG[name](two_classes(bias=-10), X)
    assert result.status == cw.Status.NOT_FOUND and result.distance == np.inf and np.array_equal(result.x, X)


@pytest.mark.parametrize("name", STRONG)
def test_no_bounds_at_all(name):
    result = STRONG[name](two_classes(), X, bounds=(-np.inf, np.inf))
    assert_close_above(result.distance, known.MINIMA[STRONG[name].norm], 0.12 if name == "linf" else 0.01)


@pytest.mark.parametrize("name", quick(STRONG, "minimal-l2"))
def test_a_zero_gradient_at_the_start(name):
    def model(x):
        return jnp.stack([0 * x[:, 0], jax.nn.relu(x[:, 0] - 0.6) - 0.1], 1)

    assert_close_above(STRONG[name](model, X).distance, 1 if "l0" in name else 0.2, 0.12)


@pytest.mark.slow
def test_bounds_hold_per_channel():
    model, x = linear(np.tile([0, 1], (75, 1)), [0, -45]), np.full((2, 5, 5, 3), 0.5, np.float32)
    result = run(L2["minimal"], model, x, bounds=(0, np.array([0.52, 0.55, 1.0])))
    np.testing.assert_allclose(result.x.max((0, 1, 2)), [0.52, 0.55, 0.73], atol=0.005)


@pytest.mark.slow
def test_integers_where_plain_rounding_fails():
    model, x = two_classes(bias=-9 * 128 - 252.5), np.full((1, 4), 128, np.uint8)
    for attack in L2.values():
        result = run(attack, model, x)
        assert_real(result, model, x, (0, 255))
        assert 2562**0.5 <= result.distance[0] <= 50.81


@pytest.mark.parametrize("name", quick(ALL, "minimal-linf", "deepfool"))
def test_results_lie_on_the_lattice(name):
    model, x = known.random_linear(1)
    x = np.round(x * 15) / np.float32(15)
    result = ALL[name](model, x, levels=16)
    assert_real(result, model, x)
    np.testing.assert_allclose(result.x * 15, np.round(result.x * 15), atol=1e-5)
    exact = known.exact_distances(ALL[name].norm, model, x)
    if name == "minimal-linf":
        np.testing.assert_allclose(result.distance, np.ceil(exact * 15) / 15, rtol=1e-5)
    if name == "minimal-l0":
        assert np.array_equal(result.distance, exact)


@pytest.mark.slow
def test_a_repair_that_fails_is_a_failure():
    def model(x):
        # Fooled only between two of the levels.
        return jnp.stack([0 * x[:, 0], 0.1 - jnp.abs(x[:, 0] - 0.75)], 1)

    assert L2["l2"](model, X).success[0]
    result = L2["l2"](model, X, levels=3)
    assert result.status == cw.Status.NOT_FOUND and np.array_equal(result.x, X)


@pytest.mark.parametrize(
    ("attack", "net"),
    [
        (cw.attacks.l2(steps=30), "mnist"),
        (cw.attacks.linf(steps=40), "mnist-distilled"),
    ],
)
@pytest.mark.slow
@pytest.mark.optimised
def test_all_nine_targets_survive_png_files(attack, net, tmp_path):
    model, (x, labels) = cw.zoo.load(net), cw.zoo.digits(1)
    cases = cw.target_cases(attack, lambda x: model(x / 255), np.uint8(np.round(255 * x)), labels, progress=False)
    assert cases.worst.success.all()
    for image, target in zip(cases.every.x[0], cases.every.label[0], strict=True):
        Image.fromarray(image[..., 0]).save(tmp_path / "digit.png")
        assert model(np.asarray(Image.open(tmp_path / "digit.png"))[None, ..., None] / 255).argmax() == target


@pytest.mark.parametrize("norm", ["l0", "l1"])
@pytest.mark.slow
def test_a_gradient_that_promises_far_too_much(norm):
    weights = np.stack([np.zeros(2000), np.linspace(0.5, 1, 2000)], 1)
    real, x = linear(weights, [0, -300]), np.zeros((1, 2000), np.float32)
    result = cw.attacks.minimal(norm)(cw.models.bpda(real, lambda x: 1e4 * real(x)), x)
    assert_close_above(result.distance, known.exact_distances(norm, real, x), 0.05)
