"""Defended models: what an attack reports without the wrapper, and that it breaks them with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm as normal

import cw_jax as cw
from tests.known import BASELINES, MINIMA, STRONG, X, assert_close_above, assert_real, quick, run, two_classes

T = two_classes()
ATTACK = STRONG["minimal-l2"]
SOME = {name: (STRONG | BASELINES)[name] for name in ("minimal-l2", "minimal-l0", "linf", "deepfool")}


def quantise(x):
    return jnp.round(x * 256) / 256


def noisy(x, key):
    return T(x + 0.02 * jax.random.normal(key, x.shape))


@pytest.mark.parametrize("name", quick(SOME, "minimal-l2"))
def test_bpda_breaks_quantisation(name):
    result = run(SOME[name], lambda x: T(cw.models.bpda(quantise)(x)), X, [0])
    assert_real(result, lambda x: T(quantise(x)), X)
    assert result.distance[0] < 1.12 * MINIMA[result.norm]


def test_bpda_has_one_functions_values_and_the_others_gradient():
    value, gradient = jax.value_and_grad(lambda x: cw.models.bpda(jnp.floor, jnp.square)(x))(2.5)
    assert (value, gradient) == (2, 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minimal-l2", "minimal-l0", "linf"])
def test_eot_successes_hold_at_the_rate_asked_for(name):
    result = run(SOME[name], cw.models.eot(noisy, success_rate=0.9), X, [0])
    assert result.success[0]
    # The margin's noise is normal with deviation 0.02·‖w‖ = 0.1.
    assert normal.cdf(T(result.x)[0, 1] / 0.1) >= 0.9
    assert result.distance[0] <= 1.4 * MINIMA[result.norm]


@pytest.mark.slow
def test_draws_count_against_the_budget():
    cheap, dear = (run(cw.attacks.minimal("l2", passes=n), cw.models.eot(noisy), X, mask=[0] * 4) for n in (160, 320))
    assert dear.passes - cheap.passes == 160


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "answer", "slack"), [("l2", lambda score: score, 0.01), ("minimal-l2", lambda score: score > 0, 0.05)]
)
def test_an_abstaining_model_must_be_fooled_with_confidence(name, answer, slack):
    model = cw.models.guarded(T, lambda x, logits: answer(jnp.abs(logits[:, 1]) - 0.5))
    assert_close_above(run(STRONG[name], model, X, [0]).distance, 0.3, slack)


def test_a_detectors_score_is_followed_around():
    model = cw.models.guarded(T, lambda x, logits: 10 * (0.6 - x[:, 0]))
    assert_close_above(run(ATTACK, model, X, [0]).distance, 0.05**0.5, 0.02)


def test_a_rejected_input_is_never_a_success():
    result = run(ATTACK, cw.models.guarded(T, lambda x, logits: logits[:, 1] < 0), X + 0.4, [0])
    assert result.status == cw.Status.NOT_FOUND


@pytest.mark.slow
def test_distillation_stops_only_attacks_on_probabilities():
    model, (x, labels) = cw.zoo.load("mnist-distilled"), cw.zoo.digits(4)
    assert not run(cw.baselines.fgs(probabilities=True), model, x, labels).success.any()
    assert_real(run(cw.attacks.minimal("linf", passes=50), model, x, labels), model, x)


def test_a_hidden_eot_is_refused():
    with pytest.raises(ValueError, match="outermost"):
        run(ATTACK, lambda x: cw.models.eot(noisy)(x), np.array(X))
