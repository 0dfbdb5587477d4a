"""The five promises that every attack makes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cw_jax as cw
from tests import known
from tests.known import ALL, MINIMA, STRONG, X, assert_close_above, assert_real, compilations, quick, run, two_classes

HEADLINE = ["l2", "minimal-l2"]


class TestSuccessIsReal:
    @pytest.mark.parametrize("name", quick(ALL, "minimal-l1", "igs"))
    def test_with_mask_and_confidence(self, name):
        model, x = known.random_linear(0)
        mask = np.random.default_rng(0).random(x.shape) < 0.7
        # JSMA only raises values, and gives up when no pair helps both of its sums.
        x, mask = (x[:1], mask[:1]) if name == "jsma" else (x, mask)
        result = ALL[name](model, x, targets=1 - model(x).argmax(1), mask=mask, confidence=0.5)
        assert_real(result, model, x, confidence=0.5)
        assert np.array_equal(np.asarray(result.x)[~mask], x[~mask])

    @pytest.mark.slow
    def test_on_a_convolutional_net_alone_and_batched(self, mnist):
        x, labels = cw.zoo.digits(16)
        result = run(cw.attacks.minimal("l2", passes=100), mnist, x, labels)
        assert_real(result, mnist, x)
        for apply in (mnist, jax.jit(lambda batch: mnist(batch))):
            assert all(apply(row[None]).argmax() != label for row, label in zip(result.x, labels, strict=True))

    @pytest.mark.parametrize("name", quick(HEADLINE, "minimal-l2"))
    @pytest.mark.parametrize("dtype", quick([np.float64, np.float16, jnp.bfloat16], np.float16))
    def test_in_the_dtype_returned(self, name, dtype):
        x = np.array([[0.1, 0.45, 0.55, 0.7]]).astype(dtype)
        model = known.linear([[0, 0], [0, 2], [0, 2], [0, 1]], [0, -3.1])
        result = run(STRONG[name], model, x, bounds=(0.1, 0.7), mask=[0, 1, 1, 1])
        assert_real(result, model, x, bounds=(0.09, 0.71))
        assert result.x[0, 0] == x[0, 0] and result.x.astype(np.float64).max() <= max(0.7, float(x.max()))

    @pytest.mark.slow
    def test_in_a_bfloat16_model(self, mnist):
        coarse = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), mnist)
        x, labels = cw.zoo.digits(4)
        result = run(cw.attacks.minimal("l2", passes=50), lambda x: coarse(x.astype(jnp.bfloat16)), x, labels)
        assert_real(result, mnist, x)

    def test_a_tie_is_no_success(self):
        result = STRONG["l2"](two_classes(bias=-9), X, [0])
        assert result.status == cw.Status.NOT_FOUND


class TestFailureLooksLikeOne:
    @pytest.mark.parametrize("name", quick(ALL, "minimal-l2", "deepfool"))
    def test_statuses_stay_apart(self, name):
        x = np.array([[0.5] * 4, [0.5] * 4, [0.9] * 4, [0.5] * 4, [1.5] * 4], np.float32)
        mask = np.array([1, 0, 1, 1, 1], bool)[:, None]
        result = ALL[name](two_classes(), x, [0, 0, 0, 2, 0], mask=mask)
        assert [cw.Status(code).name for code in result.status.tolist()] == [
            "FOUND",
            "NOT_FOUND",
            "ALREADY",
            "INVALID",
            "INVALID",
        ]
        assert result.distance[1:].tolist() == [np.inf, 0, np.inf, np.inf]
        assert np.array_equal(result.x[1:], x[1:])
        assert f"1 found: mean distance {result.distance[0]:.4g}," in repr(result)

    @pytest.mark.parametrize("name", quick(ALL, "minimal-linf", "fgs"))
    def test_a_nan_gradient_is_not_robustness(self, name):
        def model(x):
            # At x[3] = 0 the gradient of every feature is NaN.
            return two_classes()(x) + 0 * jnp.sqrt(x[:, 3:] * x.sum(1, keepdims=True))

        x = np.array([[0.5] * 4, [0.5, 0.5, 0.5, 0]], np.float32)
        result = ALL[name](model, x, [0, 0], mask=[1, 1, 1, 0])
        assert result.status[0] == cw.Status.FOUND
        assert result.status[1] in (cw.Status.FOUND, cw.Status.NON_FINITE)
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(result))

    def test_nan_logits(self):
        result = run(STRONG["l2"], two_classes(bias=np.nan), X, [0])
        assert result.status == cw.Status.NON_FINITE and not np.isnan(result.margin).any()


class TestInputsAreIndependent:
    @pytest.mark.parametrize(
        "attack",
        [cw.attacks.l2(steps=20, restarts=2, search=cw.search.bisection(2)), cw.attacks.minimal("l1", passes=50)],
    )
    @pytest.mark.slow
    def test_rows_are_bit_identical_whatever_their_batch_mates(self, attack, mnist):
        x, labels = cw.zoo.digits(24)
        first, mixed = np.arange(12), np.r_[20, 5, 13:19, 0, 21, 22, 11]
        a, b = (attack(mnist, x[rows], labels[rows]) for rows in (first, mixed))
        assert a.success[np.array([5, 0, 11])].any()
        for ours, theirs in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
            assert np.array_equal(np.asarray(ours)[[5, 0, 11]], np.asarray(theirs)[[1, 8, 11]])

    @pytest.mark.slow
    def test_among_many_impossible_inputs(self):
        mask = (np.arange(1000) == 617)[:, None]
        result = run(STRONG["l2"], two_classes(), np.repeat(X, 1000, 0), mask=mask)
        assert np.array_equal(result.success, mask[:, 0])
        assert_close_above(result.distance[617], 0.2)

    def test_rows_do_not_depend_on_their_order(self):
        (model, x), attack = known.random_linear(0), cw.attacks.minimal("l2", passes=100)
        assert np.array_equal(attack(model, x).x, attack(model, x[::-1]).x[::-1])

    def test_the_key_decides_the_noise(self):
        model, x = known.random_linear(0)
        attack = cw.attacks.minimal("l2", passes=100)
        same, other = attack(model, x, key=jax.random.PRNGKey(0)), attack(model, x, key=jax.random.key(1))
        assert np.array_equal(attack(model, x).x, same.x) and not np.array_equal(same.x, other.x)


@pytest.mark.parametrize("name", quick(STRONG, "minimal-l2", "l2"))
class TestScaleDoesNotMatter:
    def check(self, name, result, minima):
        assert_close_above(result.distance, minima[STRONG[name].norm], 0.12 if name == "linf" else 0.01)

    @pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
    def test_logit_scale(self, name, scale):
        self.check(name, STRONG[name](two_classes(scale=scale), X), MINIMA)

    @pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1), (0, 1e-3)])
    def test_input_scale(self, name, low, high):
        width = high - low
        result = STRONG[name](two_classes(-5.5 - 9 * low / width, unit=width), low + width * X, bounds=(low, high))
        self.check(name, result, {norm: width * value for norm, value in MINIMA.items()} | {"l0": 1})

    def test_tiny_gap(self, name):
        result = STRONG[name](two_classes(bias=-4.509), X)
        self.check(name, result, {norm: 0.009 * value for norm, value in MINIMA.items()} | {"l0": 1})


class TestNumbersDoNotRecompileAndAreNeverStale:
    @pytest.mark.parametrize("call", [lambda attack, *args, **options: attack(*args, **options), run])
    @pytest.mark.parametrize("name", HEADLINE)
    def test_new_weights_data_confidence_and_bounds(self, name, call):
        first, second = two_classes(), two_classes(bias=-5)
        call(STRONG[name], first, X, [0])
        with compilations() as seen:
            result = call(STRONG[name], second, X - 0.1, [0], confidence=0.6, bounds=(-1, 2))
        assert seen == []
        assert_close_above(result.distance, 0.4)

    def test_new_c_steps_and_learning_rate(self):
        model = two_classes()
        cw.attacks.l2(search=cw.search.fixed(0.01), optimizer=optax.adam(0.1))(model, X)
        with compilations() as seen:
            result = cw.attacks.l2(search=cw.search.fixed(0.5), optimizer=optax.adam(0.001), steps=900)(model, X)
        assert seen == []
        assert_close_above(result.distance, 0.2, 0.1)

    @pytest.mark.parametrize("wrap", [lambda net: net, jax.tree_util.Partial, lambda net: lambda x: net(x)])
    def test_weights_changed_in_place(self, wrap):
        net = nnx.Linear(4, 2, precision="highest", rngs=nnx.Rngs(0))
        net.kernel[...], net.bias[...] = two_classes().args
        model, moved = wrap(net), jnp.array([0, -6.5])
        assert_close_above(STRONG["l2"](model, X).distance, 0.2)
        net.bias[...] = moved
        with compilations() as seen:
            result = STRONG["l2"](model, X)
        assert seen == []
        assert_close_above(result.distance, 0.4)

    def test_a_closure_whose_variable_is_rebound(self):
        def model(x):
            return inner(x)

        def jitted(bias):
            weights = two_classes(bias)
            return jax.jit(lambda x: weights(x))

        inner = jitted(-5.5)
        assert_close_above(STRONG["l2"](model, X).distance, 0.2)
        inner = jitted(-6.5)
        with compilations() as seen:
            result = STRONG["l2"](model, X)
        assert seen == []
        assert_close_above(result.distance, 0.4)

    @pytest.mark.slow
    def test_a_changed_custom_gradient(self):
        sign = 1.0
        flip = jax.custom_vjp(lambda x: x)
        flip.defvjp(lambda x: (x, None), lambda _, cotangent: (sign * cotangent,))
        assert ALL["fgs"](lambda x: two_classes()(flip(x)), X).success[0]
        sign = -1.0
        assert not ALL["fgs"](lambda x: two_classes()(flip(x)), X).success[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADLINE)
def test_under_the_users_jit_and_vmap(name):
    attack, confidences = STRONG[name], jnp.array([0.0, 1.0])
    swept = jax.jit(jax.vmap(lambda attack, model, kappa: attack(model, X, confidence=kappa), (None, None, 0)))
    assert_close_above(swept(attack, two_classes(), confidences).distance[:, 0], np.array([0.2, 0.4]))
    assert_close_above(jax.jit(attack)(two_classes(), X, jnp.array([0]), bounds=(0, 1)).distance, 0.2)
    model = two_classes()
    assert_close_above(jax.jit(lambda: attack(model, X))().distance, 0.2)


@pytest.mark.parametrize(("name", "dtype"), [("l0", np.float64), ("minimal-linf", np.float32)])
@pytest.mark.slow
def test_with_64_bit_mode_on(name, dtype):
    with jax.enable_x64(True):
        result = run(ALL[name], two_classes(), X.astype(dtype), levels=1001)
        assert_real(result, two_classes(), X.astype(dtype))


def test_import_leaves_jax_alone():
    script = "import jax; a = dict(jax.config.values); import cw_jax; assert a == {k: jax.config.values[k] for k in a}"
    # This setting is refused once a backend has started.
    assert (
        subprocess.run([sys.executable, "-c", script + "; jax.config.update('jax_num_cpu_devices', 2)"]).returncode == 0
    )
