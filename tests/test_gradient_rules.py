"""Substitute gradients: the model's own values, a slope where it has none, and the minima found with them."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from cw_jax._jaxpr.gradient_rules import Rules, substitutes, with_rules
from cw_jax._jaxpr.loops import with_reversible_loops
from cw_jax._jaxpr.tracing import trace
from tests import known
from tests.known import MINIMA, X, assert_real, quick, run, two_classes

T = two_classes()
THRESHOLDS = (np.arange(256, dtype=np.float32) + 0.5) / 256


def quantise(x):
    return jnp.round(x * 256) / 256


def level(x):
    return (255 * x).astype(jnp.uint8)


def nearest(x):
    return jnp.argmin((x[..., None] - THRESHOLDS) ** 2, -1)


def nested(x):
    def body(carry, _):
        return jax.lax.cond(carry.sum() > -1, jax.checkpoint(jax.jit(quantise)), jnp.negative, carry), carry

    return jax.lax.scan(body, x, length=2)[0]


STEPS = {
    "round": (quantise, "rounding"),
    "in scan, cond, remat and jit": (nested, "rounding"),
    "uint8": (lambda x: (x * 255).astype(jnp.uint8) / np.float32(255), "integer casts"),
    "bit depth": (lambda x: (((x * 4095).astype(jnp.int32) >> 2 << 2) & 0xFFF0) / np.float32(4095), "integer casts"),
    "thermometer": (lambda x: (x[..., None] > THRESHOLDS).astype(x.dtype).mean(-1), "comparisons"),
    "where": (lambda x: jnp.where(x[..., None] <= THRESHOLDS, 0.0, 1.0).mean(-1), "comparisons"),
    "sign": (lambda x: (jnp.sign(x[..., None] - THRESHOLDS).mean(-1) + 1) / 2, "comparisons"),
    "steep sigmoids": (lambda x: jax.nn.sigmoid(1e6 * (x[..., None] - THRESHOLDS)).mean(-1), "saturation"),
    "stop_gradient": (jax.lax.stop_gradient, "stop_gradient"),
    "remainder": (lambda x: x - x % np.float32(1 / 256), "ripples"),
    "floor division": (lambda x: x // np.float32(1 / 256) / 256, "ripples, rounding"),
    "integer division": (lambda x: (x * 4096).astype(int) // 16 / 256, "integer casts"),
    "ripples": (lambda x: x + 0.001 * jnp.sin(9000 * x), "ripples"),
    "float8": (lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype), "rounding"),
    "reduce_precision": (lambda x: jax.lax.reduce_precision(x, 5, 7), "rounding"),
    "integer where": (lambda x: jnp.where(x[..., None] > THRESHOLDS, 1, 0).sum(-1) / 256, "comparisons"),
    "steep clips": (lambda x: jnp.clip(1e6 * (x[..., None] - THRESHOLDS), 0, 1).mean(-1), "saturation"),
    "hard tanh": (lambda x: jax.nn.hard_tanh(1e6 * (x[..., None] - THRESHOLDS)).mean(-1) / 2 + 0.5, "saturation"),
    "hard sigmoid": (lambda x: jax.nn.hard_sigmoid(1e6 * (x[..., None] - THRESHOLDS)).mean(-1), "saturation"),
    "before an FFT": (lambda x: jnp.fft.ifft(jnp.fft.fft(quantise(x))).real, "rounding"),
    "table": (lambda x: jnp.asarray(THRESHOLDS)[level(x)], "integer casts, look-ups"),
    "integer table": (lambda x: jnp.take(np.arange(256) // 2, level(x)) / 127, "integer casts, look-ups"),
    "one-hot": (lambda x: jax.nn.one_hot(level(x), 256) @ THRESHOLDS, "integer casts, look-ups"),
    "one-hot of floats": (
        lambda x: (jnp.round(255 * x)[..., None] == np.arange(256)) @ THRESHOLDS,
        "look-ups, rounding",
    ),
    "digitize": (lambda x: jnp.digitize(x, THRESHOLDS) / 256, "comparisons"),
    "codebook": (lambda x: jnp.asarray(THRESHOLDS)[nearest(x)], "argmax"),
    "one-hot codebook": (lambda x: jax.nn.one_hot(nearest(x), 256) @ THRESHOLDS, "argmax"),
}


def slope(model, rules, x):
    return jax.grad(lambda x: with_rules(trace(model, x), rules, x).sum())(x)


@pytest.mark.parametrize("name", quick(STEPS, *list(STEPS)[:10], "table"))
def test_a_step_keeps_its_values_and_gains_a_slope(name):
    (step, kind), x = STEPS[name], np.float32([[0.25, 0.5, 0.75]])
    assert ", ".join(substitutes(traced := trace(step, x), Rules(1.0))) == kind
    assert np.array_equal(with_rules(traced, Rules(1.0), x), traced(x))
    np.testing.assert_allclose(slope(step, Rules(1.0), x), 1, atol=0.25)
    assert np.array_equal(slope(step, Rules(0.0), x), jax.grad(lambda x: step(x).sum())(x))


@pytest.mark.parametrize("name", quick(["round", "in scan, cond, remat and jit", "thermometer", "table"], "round"))
def test_minimal_sees_through_a_step_with_no_help(name):
    step, kind = STEPS[name]
    result = run(cw.attacks.minimal("l2", passes=300), lambda x: T(step(x)), X, [0])
    assert_real(result, lambda x: T(step(x)), X)
    assert result.distance[0] < 1.05 * MINIMA["l2"] and result.record.substitutions == kind


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l1"])
def test_a_gradient_that_is_only_partly_hidden(norm):
    def model(x):
        return T(jnp.concatenate([quantise(x[:, :2]), x[:, 2:]], 1))

    assert run(cw.attacks.minimal(norm, passes=300), model, X, [0]).distance[0] < 1.05 * MINIMA[norm]


@pytest.mark.slow
def test_the_true_gradient_wins_where_the_substitute_misleads():
    def model(x):
        # The rounded term is constant in the box, but its substitute points the wrong way.
        return T(x) - 2 * T(jnp.round(x / 9) * 9) + 2 * T(0 * x)

    assert run(cw.attacks.minimal("l2", passes=300), model, X, [0]).distance[0] < 1.02 * MINIMA["l2"]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: jax.nn.log_softmax(T(x)) + jax.nn.softmax(T(x)) - jax.nn.logsumexp(T(x), 1, keepdims=True),
        lambda x: jnp.tanh(jax.nn.leaky_relu(jax.nn.standardize(T(x)))) + jax.nn.gelu(T(x)),
        lambda x: T(cw.models.bpda(quantise)(x)),
        lambda x: T(cw.models.bpda(jnp.sign, jnp.tanh)(x)),
        lambda x: T(jax.custom_gradient(lambda x: (quantise(x), lambda cotangent: 3 * cotangent))(x)),
        lambda x: jax.nn.elu(jax.nn.hard_swish(T(jnp.clip(255 * x, 0, 255) / 255))) + jax.nn.silu(T(x)),
        lambda x: jnp.where((z := T(x)) > (y := T(1 - x)), z, y) + jax.nn.hard_tanh(z) + jax.nn.relu6(y),
        lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1) + jnp.sin(x) + jnp.nan_to_num(x),
        lambda x: jnp.maximum(jnp.maximum(x, 0), 1e-6) + jax.random.normal(jax.random.key(0)) + jnp.clip(x, -np.inf, 1),
        lambda x: x @ jnp.round(T.args[0]),
        lambda x: T(x + jax.pure_callback(np.zeros_like, x, jax.lax.stop_gradient(x))),
    ],
)
def test_ordinary_layers_and_a_users_own_rule_are_left_alone(model):
    assert substitutes(trace(model, X), Rules(1.0)) == ()


class Ordinary(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 3))(linen.BatchNorm(use_running_average=True)(x))
        x = linen.max_pool(linen.PReLU()(linen.GroupNorm(2)(x)), (2, 2)).reshape(len(x), -1, 4)
        x += linen.MultiHeadAttention(2)(linen.LayerNorm()(16 * x), mask=np.tri(x.shape[1], dtype=bool))
        x = linen.RNN(linen.GRUCell(4))(linen.RNN(linen.LSTMCell(4))(linen.gelu(linen.RMSNorm()(x), False)))
        return linen.Dense(3)(linen.tanh(x.max(1)))


@pytest.mark.slow
def test_an_ordinary_net_gets_no_rule():
    x = np.zeros((1, 4, 4, 1), np.float32)
    weights = jax.jit(Ordinary().init)(jax.random.key(0), x)
    assert substitutes(trace(lambda x: Ordinary().apply(weights, x), x), Rules(1.0)) == ()


def test_steepness_is_read_from_each_models_own_numbers():
    found = [substitutes(trace(lambda x, k=k: jnp.tanh(k * T(x)) @ T.args[0].T, X), Rules(1.0)) for k in (1.0, 50.0)]
    assert found == [(), ("saturation",)]


@pytest.mark.parametrize(
    "opaque",
    [
        lambda x: jax.pure_callback(np.zeros_like, x, x),
        lambda x: 0 * jax.lax.while_loop(lambda y: y.sum() > 1, lambda y: y / 2, x),
    ],
)
def test_only_the_step_before_what_has_no_derivative_loses_its_rule(opaque):
    def model(x):
        return quantise(x) + opaque(jax.lax.stop_gradient(x))

    assert substitutes(trace(model, X), Rules(1.0)) == ("rounding",) and np.all(slope(model, Rules(1.0), X) == 1)


def test_a_while_loop_gets_its_true_gradient():
    def looped(x):
        return jax.lax.while_loop(lambda s: s[1].sum() < 9, lambda s: (s[0] + 1, s[1] * (1 + x) + s[0]), (0, x))[1]

    x = np.float32([[0.1, 0.2]])
    gradient = jax.jit(jax.jacrev(with_reversible_loops(trace(looped, x)).__call__))(x)
    np.testing.assert_allclose(gradient, jax.jacfwd(looped)(x), rtol=1e-5)


@pytest.mark.slow
def test_a_cast_to_bytes_survives_compiling(mnist):
    def model(x):
        return mnist(level(x) / np.float32(255))

    x = np.random.default_rng(0).random((11, 28, 28, 1), np.float32)
    compiled = jax.jit(lambda traced, x: traced(x))
    np.testing.assert_allclose(compiled(trace(model, x), x), model(x), atol=1e-4)


def votes(x):
    return jnp.stack([T(x), T(x) + np.float32([0, 0.5]), T(x) - np.float32([0, 0.5])], 1).argmax(-1)


# With the distance at which each is first fooled.
MASKED = {
    "a while loop": (lambda x: T(jax.lax.fori_loop(0, (x.sum() > -1) + 1, lambda _, y: 1 - y, x)), 0.2),
    "votes": (lambda x: jax.nn.one_hot(votes(x), 2).sum(1), 0.2),
    "counted votes": (lambda x: jax.vmap(lambda v: jnp.bincount(v, length=2))(votes(x)).astype(x.dtype), 0.2),
    "a hard threshold": (lambda x: T(jnp.where(x > 0.52, x, 0.5)), 0.2),
    "a saturated output": (lambda x: jnp.tanh(two_classes(scale=100)(x)), 0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKED)
def test_minimal_reaches_the_minimum_of_a_masked_model(name):
    model, minimum = MASKED[name]
    assert_real(result := run(cw.attacks.minimal("l2", passes=300), model, X, [0]), model, X)
    assert result.distance[0] < 1.1 * minimum


@pytest.mark.slow
def test_rounding_onto_levels_follows_the_substitutes():
    model, x = known.random_linear(0)
    x, attack = np.round(x * 15) / np.float32(15), cw.attacks.minimal("l2", passes=100)
    plain, masked = (run(attack, each, x, levels=16) for each in (model, lambda x: model(jax.lax.stop_gradient(x))))
    assert masked.distance.mean() < 1.02 * plain.distance.mean()


@pytest.mark.parametrize("relu", [jax.nn.relu, lambda z: jnp.maximum(0, z)])
def test_a_smoothed_kink_has_a_ramp_for_its_slope(relu):
    z = np.float32([[-3, -1, 1, 3]])  # Weighted by their activity, the active units average 2.5.
    assert np.array_equal(with_rules(trace(relu, z), Rules(smoothing=2.0), z), relu(z))
    np.testing.assert_allclose(slope(relu, Rules(smoothing=2.0), z), [[0, 0.3, 0.7, 1]], atol=1e-6)
    assert slope(relu, Rules(smoothing=0.0), z).tolist() == [[0, 0, 1, 1]]


@pytest.mark.slow
def test_smoothing_finds_the_pixel_that_switches_a_unit_on():
    def model(x):
        # Twenty small changes are in plain sight. One large one lies behind a unit that is just off.
        hidden = jax.nn.relu(jnp.stack([x[:, 1:].sum(1) / 20 + 1, x[:, 0] - 0.05], 1))
        return hidden @ np.float32([1, 2]) - 2

    result = run(cw.attacks.minimal("l0", passes=100), model, np.zeros((1, 60), np.float32))
    assert result.distance[0] == 1 and result.record.substitutions == "ReLU"


def test_the_papers_attacks_keep_the_true_gradient():
    assert cw.attacks.l2().stepper(lambda x: T(quantise(x)), X)._call.record().substitutions == ""


@pytest.mark.parametrize("name", quick(["l2", "deepfool"], "deepfool"))
def test_other_attacks_follow_the_substitutes_if_asked(name):
    asked = cw.models.substitute_gradients(lambda x: jax.nn.softmax(T(jax.lax.stop_gradient(x))))
    result = run(known.ALL[name], asked, X, [0])
    assert result.record.substitutions == "probabilities (logits recovered), stop_gradient"
    known.assert_close_above(result.distance, 0.2, 0.03)


def test_asking_reaches_through_the_other_wrappers():
    def noisy(x, key):
        return T(quantise(x) + jax.random.normal(key, x.shape))

    ask, eot = cw.models.substitute_gradients, cw.models.eot
    for model in (ask(eot(noisy)), eot(ask(noisy)), lambda x: 2 * ask(T)(quantise(x))):
        assert cw.attacks.l2().stepper(model, X)._call.record().substitutions == "rounding"
    with pytest.raises(TypeError, match="takes a model"):
        ask({})
