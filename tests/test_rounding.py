"""The allowance for rounding, the precision of accelerators, and extreme scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image, ImageOps

import cw_jax as cw
from cw_jax._jaxpr import jaxprs, primitives, rounding
from cw_jax.execution import programs
from tests import known
from tests.known import MINIMA, STRONG, X, assert_close_above, assert_real, linear, run, two_classes

ATTACK = cw.attacks.minimal("l2", passes=100)
T = two_classes()


def in_a_loop(model):
    """The same model, with its layers hidden from the analysis of rounding."""
    return lambda x: jax.lax.map(model, x[None])[0]


@pytest.mark.parametrize("wrap", [lambda model: model, pytest.param(in_a_loop, marks=pytest.mark.slow)])
def test_masked_classes_change_nothing(wrap):
    whole, x = known.random_linear(0, classes=10)
    exact = known.exact_distances("l2", linear(whole.args[0][:, :4], whole.args[1][:4]), x)
    for value in (-1e4, -1e6, -1e9, np.finfo(np.float32).min, -np.inf):
        model = linear(whole.args[0], whole.args[1] + np.where(np.arange(10) < 4, 0, value))
        assert_close_above(run(ATTACK, wrap(model), x).distance, exact)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("model", "slack"), [(lambda x: T(x - 10_000), 0.01), (two_classes(bias=-90_005.5), 0.04)], ids=["centred", "raw"]
)
def test_features_far_from_zero(model, slack, dtype):
    x, bounds = (X + 10_000).astype(dtype), (10_000, 10_001)
    result = run(ATTACK, model, x, bounds=bounds)
    assert_real(result, model, x, bounds)
    assert_close_above(result.distance, 0.2, slack + 0.01 * (dtype == np.float64))
    assert result.distance[0] / 0.2 - 1 < result.allowance[0] + 0.01


@pytest.mark.slow
def test_float64_arithmetic_gets_a_float64_allowance():
    with jax.enable_x64(True):
        result = run(
            ATTACK, lambda x: x @ np.array([4.0, 2, 2, 1]) - 9e9 - 5.5, np.float64(X) + 1e9, bounds=(1e9, 1e9 + 1)
        )
    assert_close_above(result.distance, 0.2, 0.002)
    assert result.record.precision == "float64"


def test_float64_that_float32_cannot_resolve_is_refused():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ATTACK(T, np.float64(X) + 1e9, bounds=(1e9, 1e9 + 1))


@pytest.mark.parametrize(("wrap", "dtype"), [(lambda model: model, np.float64), (in_a_loop, np.float32)])
@pytest.mark.slow
def test_a_frozen_timestamp(wrap, dtype):
    def model(x):
        return T(x[:, :4]) + (x[:, 4:] - 1.7e9) / 86_400 * np.float32([0, 1])

    x, bounds = np.c_[X, 1.7e9].astype(dtype), (0, [1, 1, 1, 1, 2e9])
    assert_close_above(run(ATTACK, wrap(model), x, bounds=bounds, mask=[1, 1, 1, 1, 0]).distance, 0.2, 0.015)


@pytest.mark.parametrize("wrap", [jax.checkpoint, in_a_loop])
@pytest.mark.slow
def test_an_offset_that_never_reaches_the_half_precision_layers(wrap):
    layer = wrap(lambda x: x.astype(jnp.bfloat16) @ T.args[0].astype(jnp.bfloat16))
    result = run(ATTACK, lambda x: layer(x - 100.5) - np.float32([0, 1]), X + 100, bounds=(100, 101))
    assert result.distance[0] == pytest.approx(0.2, rel=0.06)


@pytest.mark.slow
def test_tanh_in_a_very_wide_box_and_a_tie_in_none():
    assert_close_above(run(cw.attacks.l2(constraint=cw.constraints.tanh), T, X, bounds=(0, 1e12)).distance, 0.2, 0.02)
    assert run(ATTACK, two_classes(bias=0), 0 * X, [0], bounds=(-np.inf, np.inf)).distance[0] < 0.01


def test_a_large_allowance_is_never_silent():
    result = run(ATTACK, lambda x: (T(x) + 30).astype(jnp.bfloat16), X)
    assert 1 / (1 - result.allowance[0]) == pytest.approx(result.distance[0] / 0.2, rel=0.15)
    assert "rounding makes up" in repr(result) and result.record.precision == "bfloat16"
    assert "rounding" not in repr(run(ATTACK, T, X))


def on_an_accelerator(model, bits):
    """The model with the factors of each product cut to this many mantissa bits, unless it asks for full precision."""

    def run_equation(equation, inputs):
        if (
            equation.primitive in primitives.PRODUCTS
            and equation.params["precision"] != (jax.lax.Precision.HIGHEST,) * 2
        ):
            inputs = [jax.lax.reduce_precision(factor, 8, bits) for factor in inputs]
        return jaxprs.bind(equation, inputs)

    return lambda x: jaxprs.evaluate(jax.make_jaxpr(lambda x: model(x))(x), [x], run_equation)[0]


@pytest.fixture
def device_roundoff(monkeypatch):
    """Makes the library size its allowance for another platform."""

    def pretend(roundoff):
        monkeypatch.setattr(rounding, "product_roundoff", lambda: np.float32(roundoff))
        monkeypatch.setenv("CW_JAX_CACHE_MB", "0")  # The cache of programs cannot see a patch.
        programs.forget()

    yield pretend
    programs.forget()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "bits", "roundoff"), [("mnist", 7, rounding.BFLOAT16), ("mnist-distilled", 10, rounding.TF32)]
)
def test_successes_survive_reduced_precision_where_it_is_chosen(net, bits, roundoff, device_roundoff):
    model, (x, labels), attack = cw.zoo.load(net), cw.zoo.digits(8), cw.attacks.minimal("l2", passes=50)
    full = run(attack, model, x, labels)
    device_roundoff(roundoff)
    with jax.default_matmul_precision("bfloat16"):
        result = run(attack, model, x, labels)
    assert "reduced" in result.record.precision and full.record.precision == "float32"
    # The same hardware may take another kernel for another batch, which rounds elsewhere or not at all.
    for rerun in (on_an_accelerator(model, bits), on_an_accelerator(model, bits + 1), model):
        assert_real(result, rerun, x)
    assert np.mean(result.distance / full.distance) < 1.06


@pytest.mark.slow
def test_inception_knows_a_uniform_and_is_fooled_as_closely_on_an_emulated_tpu(device_roundoff):
    with Image.open(cbook.get_sample_data("grace_hopper.jpg")) as photo:
        x = np.asarray(ImageOps.fit(photo, (299, 299)))[None] / np.float32(255)
    net, attack = cw.zoo.inception_v3(), cw.attacks.minimal("l2", passes=10)
    forward, military_uniform = jax.jit(lambda net, x: net(x)[0]), 652
    assert (logits := np.asarray(forward(net, x))).argmax() == military_uniform
    # A small margin is where an allowance would show most.
    handicap = (np.ptp(np.sort(logits)[-2:]) - 0.1) * (logits == logits.max())

    def model(x):
        return net(x) - handicap

    on_cpu = run(attack, model, x)
    assert np.argmax(forward(net, on_cpu.x) - handicap) != military_uniform
    device_roundoff(rounding.BFLOAT16)
    on_tpu = run(attack, on_an_accelerator(model, 7), x)
    assert on_tpu.distance[0] == pytest.approx(on_cpu.distance[0], rel=0.02) and on_tpu.allowance[0] < 0.02


@pytest.mark.slow
def test_products_are_lowered_for_a_tpu_at_full_precision():
    def model(x):
        return jax.jit(jnp.dot)(x, T.args[0]) + T.args[1]

    module = jax.export.export(jax.jit(lambda x: ATTACK(model, x).x), platforms=["tpu"])(X).mlir_module()
    products = [line for line in module.splitlines() if "dot_general" in line and "stablehlo" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert ATTACK(model, X).record.device == jax.devices()[0].device_kind


@pytest.mark.parametrize("name", known.quick([*STRONG, "fgs", "igs"], "l2", "minimal-l2"))
def test_extreme_scales_within_the_stated_range(name):
    attack = known.ALL[name]

    def check(model, x, bounds, unit=1):
        minimum = MINIMA[attack.norm] * (1 if "l0" in name else unit)
        assert_close_above(run(attack, model, x, bounds=bounds).distance, minimum, 0.12 if name == "linf" else 0.015)

    for bounds in ((-1e12, 1e12), (0, 1e12), (-3e38, 3e38)):
        check(T, X, bounds)
    for unit in (1e-12, 1e12):
        check(two_classes(unit=unit), X * np.float32(unit), (0, unit), unit)
    for scale in (1e-12, 1e12):
        check(two_classes(scale=scale), X, (0, 1))


@pytest.mark.parametrize("name", known.MINIMAL)
@pytest.mark.slow
def test_a_wide_bound_is_searched_to_its_end(name):
    def model(x):
        return jnp.log1p(x[:, 0]) - 10

    result = run(known.ALL[name], model, np.zeros((1, 4), np.float32), bounds=(0, 1e6))
    assert_close_above(result.distance, 1 if "l0" in name else np.expm1(10), 0.02)


@pytest.mark.parametrize("name", known.quick([*STRONG, "fgs", "igs"], "l2", "minimal-l2"))
def test_one_column_of_a_huge_range(name):
    attack, x, high = known.ALL[name], np.float32([[0.5, 0.5, 0.5, 5e11]]), np.float32([1, 1, 1, 1e12])
    minima = {"l2": 24**-0.5, "linf": 1 / 8, "l1": 0.25, "l0": 1}
    result = run(attack, linear([[0, 4], [0, 2], [0, 2], [0, 1e-12]], [0, -5.5]), x, bounds=(0, high))
    assert_close_above(result.distance, minima[attack.norm], 0.12 if name == "linf" else 0.015)
    if name in STRONG:
        # Here the narrow columns cannot do it alone.
        result = run(attack, linear([[0, 0.4], [0, 0.2], [0, 0.2], [0, 1e-12]], [0, -1.55]), x, bounds=(0, high))
        assert_close_above(result.distance, 2 if "l0" in name else 2.5e11, 1 if name == "l0" else 0.12)


@pytest.mark.parametrize(("unit", "scale"), [(1e-21, 1), (1e20, 1), (1, 1e-25), (1, 1e25)])
def test_scales_beyond_the_stated_range_are_refused(unit, scale):
    call = ATTACK, two_classes(scale=scale, unit=unit), X * np.float32(unit)
    with pytest.raises(ValueError, match="1e-15 to 1e\\+15"):
        run(*call, bounds=(0, unit))
    assert ATTACK(*call[1:], bounds=(0, unit)).status == cw.Status.INVALID
