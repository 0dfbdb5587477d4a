"""A model that ends in probabilities is attacked through its logits, and judged on what it really returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_sigmoid, log_softmax, sigmoid, softmax
from scipy import special

import cw_jax as cw
from cw_jax.core.threat import Sample
from cw_jax.models.classifier import Classifier
from cw_jax.models.probabilities import RECOVERED
from tests.known import (
    ALL,
    X,
    assert_close_above,
    assert_real,
    margin_in_numpy,
    outside_jax,
    quick,
    run,
    three_classes,
    two_classes,
)

ATTACK = cw.attacks.minimal("l2", passes=100)
T = two_classes()
SHARES = np.float32([0.3, 0.7])


def by_hand(z):
    powers = jnp.exp(z - z.max(1, keepdims=True))
    return powers / (powers.sum(1)[:, None] + 1e-12)


# Each takes logits [0, z], and has the margin z.
FORMS = {
    "softmax": softmax,
    "in jit and remat": jax.jit(jax.checkpoint(softmax)),
    "by hand": by_hand,
    "from its logarithm": lambda z: jnp.exp(log_softmax(z)),
    "from logsumexp": lambda z: jnp.exp(z - jax.nn.logsumexp(z, 1, keepdims=True)),
    "percentages": lambda z: 100 * softmax(z),
    "bfloat16": lambda z: softmax(z.astype(jnp.bfloat16)),
    "its logarithm": lambda z: jnp.log(softmax(z)),
    "a guarded logarithm": lambda z: jnp.log(softmax(z) + 1e-8),
    "a clipped logarithm": lambda z: jnp.log(jnp.clip(softmax(z), 1e-7, 1 - 1e-7)),
    "label smoothing": lambda z: 0.9 * softmax(z) + 0.05,
    "reordered": lambda z: softmax(z[:, ::-1])[:, np.array([1, 0])],
    "one column": lambda z: softmax(z)[:, 1],
    "one column of a log-softmax": lambda z: log_softmax(z)[:, 1],
    "one column from a logarithm": lambda z: jnp.exp(log_softmax(z))[:, 1:],
    "sigmoid": lambda z: sigmoid(z[:, 1]),
    "a sigmoid by hand": lambda z: 1 / (1 + jnp.exp(-z[:, 1])),
    "a sigmoid from odds": lambda z: jnp.exp(z[:, 1]) / (1 + jnp.exp(z[:, 1])),
    "a sigmoid from tanh": lambda z: (1 + jnp.tanh(z[:, 1:] / 2)) / 2,
    "a lone percentage": lambda z: 100 * sigmoid(z[:, 1]),
    "log sigmoid": lambda z: log_sigmoid(z[:, 1]),
    "complement": lambda z: 1 - sigmoid(-z[:, 1]),
    "a pair": lambda z: jnp.stack([1 - (p := sigmoid(z[:, 1])), p], 1),
    "several sigmoids": sigmoid,
    "a mean": lambda z: jnp.stack([softmax(z), by_hand(z)]).mean(0),
    "a weighted sum": lambda z: 0.3 * softmax(z) + 0.7 * softmax(z + 1),
    "an einsum": lambda z: jnp.einsum("m,mbc->bc", SHARES, softmax(jnp.stack([z, z]))),
    "weighted sigmoids": lambda z: sigmoid(z[:, np.array([1, 1])]) @ SHARES,
    "merged classes": lambda z: softmax(jnp.tile(z, 2)) @ np.tile(np.eye(2, dtype=np.float32), (2, 1)),
    "gated experts": lambda z: jnp.einsum("bm,mbc->bc", softmax(z / 99), softmax(jnp.stack([z, z]))),
    "with bpda": cw.models.bpda(softmax, softmax),
}


def classifier(model, x=X):
    return Classifier.of(
        model,
        jax.ShapeDtypeStruct(x.shape[1:], x.dtype),
        Sample(x[0], 0 * x[0], 0 * x[0] + 1, ()),
        cw.Goal(None, None, False),
    )


@pytest.mark.parametrize("name", quick(FORMS, "softmax", "a sigmoid by hand", "a guarded logarithm", "a pair"))
def test_the_margin_and_its_gradient_are_those_of_the_logits(name):
    model = classifier(FORMS[name], np.float32([[0, 1]]))
    assert model.single.program.substitutions == (RECOVERED,) and model.steps == ()
    margin = jax.jit(jax.value_and_grad(lambda z: jnp.diff(model(z, None).logits[0])[0]))
    for z in (-300, -1, 2) if name == "a sigmoid from odds" else (-300, -1, 2, 300):
        value, gradient = margin(np.float32([0, z]))
        np.testing.assert_allclose([value, gradient[1]], [z, 1], rtol=1e-4)


def test_an_ensemble_has_the_logarithm_of_its_mean():
    z = np.float32([0, 200, 90])
    model = classifier(lambda z: 0.3 * softmax(z) + 0.7 * softmax(2 * z[:, ::-1]), z[None])
    expected = np.logaddexp(np.log(0.3) + special.log_softmax(z), np.log(0.7) + special.log_softmax(2 * z[::-1]))
    np.testing.assert_allclose(model(z, None).logits[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: log_softmax(T(x)),
        lambda x: jnp.tanh(T(x)[:, 1]),
        lambda x: 30 * sigmoid(T(x)),
        lambda x: jax.nn.softplus(T(x)),
        lambda x: sigmoid(x) @ np.float32([1, 1, 1, 1]) - 2,
        lambda x: sigmoid(x) @ np.float32([1, -1, 1, 0]),
    ],
)
def test_logits_are_left_alone(model):
    assert classifier(model).single.program.substitutions == ()


@pytest.mark.parametrize("name", quick(["minimal-l2", "linf", "jsma", "deepfool"], "deepfool"))
def test_every_attack_finds_what_it_does_on_the_logits(name):
    logits = two_classes(scale=100)
    plain, recovered = (run(ALL[name], model, X, [0]) for model in (logits, lambda x: softmax(logits(x))))
    subnormal = 0 if jax.default_backend() == "cpu" else 1e-38  # A GPU keeps such numbers.
    assert softmax(logits(X))[0].tolist() == pytest.approx([1, 0], abs=subnormal, rel=0)
    assert recovered.record.substitutions == RECOVERED
    np.testing.assert_allclose(recovered.distance, plain.distance, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("label", [0, 1])
def test_a_lone_probability_is_fooled_across_a_half_and_confidence_is_in_logits(label):
    def model(x):
        return sigmoid((1 - 2 * label) * 100 * T(x)[:, 1])

    assert abs(model((result := run(ATTACK, model, X, [label])).x)[0] - label) > 0.5
    assert_close_above(result.distance, 0.2)
    result = run(ATTACK, model, X, [label], confidence=50)
    assert result.margin[0] == pytest.approx(50, rel=0.01)
    assert_close_above(result.distance, 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "most"),
    [
        (lambda x: softmax(T(x) / 10).astype(jnp.bfloat16), 0.3),
        # Both round to 1 until the first logit is below 17, which takes a change of 0.265.
        (lambda x: sigmoid(jnp.stack([70 - 200 * (x[:, 0] - 0.5), 60 + 0 * x[:, 1]], 1)), 0.29),
    ],
)
def test_a_success_holds_on_probabilities_that_round_to_a_tie(model, most):
    assert_real(result := run(ATTACK, model, X, [0]), model, X)
    assert result.distance[0] < most


def in_a_loop(z):
    return jax.lax.map(softmax, jnp.stack([z, z])).mean(0)


UNREADABLE = {
    "another framework's sigmoid": lambda scale: outside_jax(lambda x: special.expit(scale * margin_in_numpy(x)), 1),
    "a loop": lambda scale: lambda x: in_a_loop(scale * T(x)),
    "one column from logsumexp": lambda scale: lambda x: FORMS["from logsumexp"](scale * T(x))[:, 1],
    "a hard sigmoid": lambda scale: lambda x: jax.nn.hard_sigmoid(scale * T(x)[:, 1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNREADABLE)
def test_probabilities_that_cannot_be_read_serve_until_they_saturate(name):
    result = run(ATTACK, UNREADABLE[name](1), X, [0])
    assert RECOVERED in result.record.substitutions
    assert_close_above(result.distance, 0.2, 0.03)
    with pytest.raises(ValueError, match="exactly 0 and 1.*Return the logits"):
        run(ATTACK, UNREADABLE[name](1000), X, [0])


@pytest.mark.slow
def test_ensemble_weights_that_the_users_jit_traces():
    @jax.jit
    def distance(shares, x):
        return ATTACK(lambda x: sigmoid(T(x)[:, 1:] * np.float32([1, 2])) @ shares, x).distance

    assert_close_above(distance(SHARES, X), 0.2)


@pytest.mark.slow
def test_defences_see_the_probabilities():
    sure = cw.models.guarded(lambda x: softmax(T(x)), lambda x, p: 4 * (p.max(1) - special.expit(0.5)))
    assert_close_above(run(ATTACK, sure, X, [0]).distance, 0.3)
    noisy = cw.models.eot(lambda x, key: softmax(100 * three_classes()(x + jax.random.normal(key, x.shape) / 999)))
    assert_close_above(run(cw.attacks.minimal(), noisy, X, [0]).distance, 0.2, 0.05)
