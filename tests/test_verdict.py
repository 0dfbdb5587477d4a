"""No false success: the array returned is the one judged, and a model that cannot be judged is refused."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.stats import norm as normal

import cw_jax as cw
from tests import known
from tests.known import X, assert_close_above, assert_real, margin_in_numpy, outside_jax, run, two_classes

ATTACK = cw.attacks.minimal("l2", passes=100)
T = two_classes()


def direct(attack, *args, **options):
    return attack(*args, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "low", "high"), [(np.int16, -32768, 32767), (np.int64, 0, 100_000)])
def test_wide_integers_fool_the_model_as_returned(dtype, low, high):
    unit, x = known.random_linear(0, count=128)
    weights, bias = map(np.float64, unit.args)
    model = known.linear(weights / (high - low), bias - low * weights.sum(0) / (high - low))
    x = np.round(low + (high - low) * x.astype(float)).astype(dtype)
    assert_real(run(ATTACK, model, x, bounds=(low, high)), model, x, (low, high))


NOISE = np.random.default_rng(1)  # Seeded, since two draws can be too close to tell apart.


class WideDropout(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.Dropout(0.1, deterministic=False)(jnp.tile(x[:, None], (1, 2**14, 1)))
        return T(hidden.mean(1))


def wide_dropout(x):
    return WideDropout().apply({}, x, rngs={"dropout": jax.random.key(0)})


@pytest.mark.slow
def test_dropout_with_a_fixed_key_is_refused_with_one_slot_too():
    x = np.repeat(X, 4, 0)
    with pytest.raises(ValueError, match="live dropout"):
        run(ATTACK, wide_dropout, x)
    for call in (ATTACK, jax.jit(ATTACK, static_argnums=0).__call__):
        result = call(wide_dropout, x)
        assert np.all(result.status == cw.Status.INVALID) and np.array_equal(result.x, x)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: T(x + 1e-4 * np.random.normal(size=x.shape)),
        lambda x: T(x + 1e-4 * np.random.normal()),
        outside_jax(lambda x: margin_in_numpy(x + 1e-3 * NOISE.normal(size=x.shape)), 1),
        cw.models.guarded(wide_dropout, lambda x, logits: x[:, 0] + 1),
        cw.models.eot(lambda x, key: wide_dropout(x)),
    ],
)
@pytest.mark.slow
def test_faint_or_wrapped_randomness_is_refused(model):
    with pytest.raises(ValueError, match="cw.models.eot"):
        run(ATTACK, model, np.repeat(X, 4, 0))


@pytest.mark.slow
@pytest.mark.parametrize(("with_key", "draws", "shared"), [(True, 8, False), (False, 64, True)])
def test_a_model_that_draws_its_own_noise_is_fooled_at_the_rate_asked_for(with_key, draws, shared):
    random, rows = np.random.default_rng(0), []

    def noisy(x):
        rows.append(x.size // 4)
        return margin_in_numpy(x + 0.02 * random.normal(size=4 if shared else x.shape))

    model = outside_jax(noisy, 1)
    result = run(cw.attacks.minimal(), cw.models.eot((lambda x, key: model(x)) if with_key else model, draws), X, [0])
    assert normal.cdf(T(result.x)[0, 1] / 0.1) >= 0.9 and result.distance[0] < 0.28
    assert sum(rows) >= result.passes[0]


@pytest.mark.parametrize(
    ("model", "minimum"),
    [
        (lambda x: x[:, :2] + np.float32([0, -0.1]) * x[:, 2:], 0.05 / 1.82**0.5),
        (lambda x: jnp.tanh(T(x)[:, 1] + 1.5), 0.1),
        (outside_jax(lambda x: margin_in_numpy(x) + 1.5, 1), 0.1),
        (lambda x: jnp.exp(-10 * ((x - 0.75) ** 2).sum(1)) - np.exp(-0.9), 0.2),
    ],
)
@pytest.mark.slow
def test_logits_that_start_between_0_and_1_are_still_logits(model, minimum):
    assert run(ATTACK, model, X).distance[0] == pytest.approx(minimum, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minimal-l2", "l2", "lbfgs", "deepfool"])
def test_a_model_sees_only_finite_points_inside_the_bounds(name):
    seen = []

    def watch(x):
        seen.append(np.all((x >= 1) & (x <= 2)))
        return np.zeros_like(x)

    def model(x):
        return T(x - 1 + jax.pure_callback(watch, x, jax.lax.stop_gradient(x), vmap_method="broadcast_all"))

    x = np.float32([[1.5] * 4, [1.9] * 4, [1.4] * 4, [np.nan, 7, 1, 1], [1.3] * 4])
    result = known.ALL[name](model, x, [0] * 5, bounds=(1, 2))
    assert result.success.tolist() == [True, True, True, False, True] and seen and all(seen)
    np.testing.assert_array_equal(result.x[3], x[3])


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_the_direct_call_returns_what_run_does(dtype):
    x, model = np.array([[128, 127.3, 128, 128]]).astype(dtype), two_classes(unit=255)
    results = [call(ATTACK, model, x, mask=[1, 0, 1, 1], bounds=(0, 255)) for call in (run, direct)]
    jax.tree.map(np.testing.assert_array_equal, *results)
    assert results[1].x.dtype == dtype and results[1].x[0, 1] == x[0, 1]


@pytest.mark.slow
def test_a_recurrent_net_whose_zeros_take_a_key():
    rngs = nnx.Rngs(0)
    net, head = nnx.RNN(nnx.LSTMCell(2, 4, rngs=rngs)), nnx.Linear(4, 2, rngs=rngs)
    net.eval()
    before, x = jax.tree.leaves(nnx.state(net)), X.reshape(1, 2, 2)
    result = run(ATTACK, lambda x: head(net(x)[:, -1]), x, bounds=(-9, 9))
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(net)), strict=True))
    assert_real(result, lambda x: head(net(x)[:, -1]), x, (-9, 9))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.grad, lambda loss: jax.jit(jax.grad(loss, (0, 1)))])
def test_a_result_is_a_constant_in_a_differentiated_loss(transform):
    def loss(bias, x):
        model = jax.tree_util.Partial(T.func, T.args[0], bias)
        return model(ATTACK(model, x).x)[0, 1]

    gradients = jax.tree.leaves(transform(loss)(T.args[1], X))
    assert gradients[0].tolist() == [0, 1] and not any(np.any(gradient) for gradient in gradients[1:])


@pytest.mark.slow
def test_live_nnx_dropout_is_a_defence_inside_eot():
    net = nnx.Sequential(nnx.Dropout(0.01, rngs=nnx.Rngs(0)), lambda x: T(x))
    result = run(cw.attacks.minimal(), cw.models.eot(net), X, [0])
    assert np.mean(net(np.repeat(result.x, 1000, 0)).argmax(1)) > 0.9 and result.passes[0] > 1500


def test_eot_gives_its_key_only_to_a_parameter_that_wants_one():
    x, key = jnp.ones((1, 2)), jax.random.key(0)
    assert cw.models.eot(lambda x, temperature=2.0: x / temperature)(x, key).tolist() == [[0.5, 0.5]]
    assert cw.models.eot(lambda x, k=None: k)(x, key) is key and cw.models.eot(lambda *args: args[1])(x, key) is key


@pytest.mark.slow
def test_the_summary_points_at_a_c_that_is_too_low():
    assert "c may be too low" in repr(run(cw.attacks.l2(search=cw.search.fixed(1e-4)), T, X))
    assert_close_above(run(cw.attacks.l2(), T, X).distance, 0.2)
