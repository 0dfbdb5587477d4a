"""Substitute gradients: the model's own values, a slope where it has none, and the minima found with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from cw_jax._jaxpr.gradient_rules import Rules, substitutes, with_rules
from cw_jax._jaxpr.tracing import trace
from tests.known import MINIMA, X, assert_real, quick, run, two_classes

pytestmark = pytest.mark.core

T = two_classes()
THRESHOLDS = (np.arange(256, dtype=np.float32) + 0.5) / 256


def quantise(x):
    return jnp.round(x * 256) / 256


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
}


def slope(model, rules, x):
    return jax.grad(lambda x: with_rules(trace(model, x), rules, x).sum())(x)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_its_values_and_gains_a_slope(name):
    (step, kind), x = STEPS[name], np.float32([[0.25, 0.5, 0.75]])
    assert substitutes(traced := trace(step, x), Rules(1.0)) == (kind,)
    assert np.array_equal(with_rules(traced, Rules(1.0), x), traced(x))
    np.testing.assert_allclose(slope(step, Rules(1.0), x), 1, atol=0.1)
    assert not slope(step, Rules(0.0), x).any()


@pytest.mark.parametrize("name", quick(STEPS, "round"))
def test_minimal_sees_through_a_step_with_no_help(name):
    step, kind = STEPS[name]
    result = run(cw.attacks.minimal("l2", passes=300), lambda x: T(step(x)), X, [0])
    assert_real(result, lambda x: T(step(x)), X)
    assert result.distance[0] < 1.05 * MINIMA["l2"] and result.record.substitutions == kind


@pytest.mark.slow
@pytest.mark.parametrize("norm", MINIMA)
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
        lambda x: T(jax.custom_gradient(lambda x: (quantise(x), lambda cotangent: 3 * cotangent))(x)),
        lambda x: x @ jnp.round(T.args[0]),
        lambda x: T(x + jax.pure_callback(np.zeros_like, x, jax.lax.stop_gradient(x))),
        lambda x: T(x + jax.lax.while_loop(lambda y: y.sum() > 1, lambda y: y / 2, jnp.round(x))),
    ],
)
def test_ordinary_layers_and_a_users_own_rule_are_left_alone(model):
    assert substitutes(trace(model, X), Rules(1.0)) == ()


@pytest.mark.parametrize("relu", [jax.nn.relu, lambda z: jnp.maximum(0, z)])
def test_a_smoothed_kink_has_a_ramp_for_its_slope(relu):
    z = np.float32([[-1.4, -0.2, 0.2, 1.4]])  # The root mean square is 1.
    assert np.array_equal(with_rules(trace(relu, z), Rules(smoothing=0.25), z), relu(z))
    np.testing.assert_allclose(slope(relu, Rules(smoothing=0.25), z), [[0, 0.3, 0.7, 1]], atol=1e-6)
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
