"""The parts of `minimal`: tied rivals, its options, and turning away from a gradient that misleads."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog, minimize

import cw_jax as cw
from cw_jax.attacks.minimal import settings
from tests.known import MINIMA, X, assert_close_above, assert_real, exact_distances, linear, quick, random_linear, run
from tests.known import two_classes as net


def exact_targeted(norm, weights, bias, x, target):
    """By a linear or quadratic program. Also returns the number of classes that tie with the target there."""
    leads = np.delete(weights[:, [target]] - weights, target, 1).T
    needed, size = -(leads @ x + np.delete(bias[target] - bias, target)), len(x)
    if norm == "l2":
        beats = {"type": "ineq", "fun": lambda delta: leads @ delta - needed, "jac": lambda _: leads}
        bounds = np.stack([-x, 1 - x], 1)
        delta = minimize(lambda d: (d @ d, 2 * d), 0 * x, jac=True, bounds=bounds, constraints=beats, tol=1e-12).x
        distance = np.linalg.norm(delta)
    else:
        sizes = np.eye(size) if norm == "l1" else np.ones((size, 1))
        count = sizes.shape[1]
        rows = np.block([[-leads, np.zeros((len(leads), count))], [np.eye(size), -sizes], [-np.eye(size), -sizes]])
        bounds = [*zip(-x, 1 - x, strict=True), *[(0, None)] * count]
        solved = linprog(np.r_[np.zeros(size), np.ones(count)], rows, np.r_[-needed, np.zeros(2 * size)], bounds=bounds)
        delta, distance = solved.x[:size], solved.fun
    return distance, np.sum(leads @ delta - needed < 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l2", "linf", "l1"])
def test_a_target_that_ties_with_several_classes(norm):
    model, x = random_linear(0, features=200, classes=10)
    weights, bias = (np.asarray(part, np.float64) for part in model.args)
    targets = np.asarray(model(x).argmin(1))
    exact, ties = np.transpose([exact_targeted(norm, weights, bias, *case) for case in zip(x, targets, strict=True)])
    assert ties.mean() > 3
    ratios = cw.attacks.minimal(norm, passes=100)(model, x, targets=targets).distance / exact
    assert ratios.min() > 0.999 and ratios.mean() < 1.02


@pytest.mark.parametrize("name", quick(cw.objectives.__all__))
def test_each_objective_finds_the_nearest_class(name):
    model, x = random_linear(0, features=200, classes=10)
    result = cw.attacks.minimal("l2", passes=300, objective=getattr(cw.objectives, name))(model, x)
    assert_close_above(result.distance, exact_distances("l2", model, x), 0.03)
    assert f"objective={name}" in result.record.attack


@pytest.mark.slow
def test_the_objective_gives_the_direction():
    """Half of the features raise the rival, and half lower the label. This objective sees only the second half."""
    model, x = linear(np.repeat([[0, 1], [-1, 0]], 200, 0), [210, 0]), np.full((1, 400), 0.5, np.float32)
    result = cw.attacks.minimal("l2", passes=100, objective=lambda logits, goal: logits[goal.label])(model, x)
    np.testing.assert_allclose(np.reshape(result.x - x, (2, 200)).mean(1), [0, 0.05], atol=0.005)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"restarts": 0}, "restarts must be"), ({"objective": "f6"}, "objective must be something like")],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        cw.attacks.minimal(**options)


@pytest.mark.slow
def test_restarts_multiply_the_passes_and_get_closer(mnist):
    x, labels = cw.zoo.digits(8)
    one, three = (run(cw.attacks.minimal("l1", passes=40, restarts=count), mnist, x, labels) for count in (1, 3))
    assert np.all(three.passes - one.passes == 80)
    assert three.distance.mean() < 0.97 * one.distance.mean()


def with_gradient(change):
    """The identity, with a derivative of the user's own, which no rule may touch."""
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, gradient: (change(gradient),))
    return function


MISLEADING = {
    "zero": with_gradient(jnp.zeros_like),
    "negated": with_gradient(jnp.negative),
    "hides the steepest feature": with_gradient(lambda gradient: gradient.at[:, 0].set(0)),
    "weak and elsewhere": with_gradient(lambda gradient: 0.01 * gradient[:, ::-1]),
    "far too steep, and elsewhere": with_gradient(lambda gradient: 100 * gradient[:, ::-1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MISLEADING)
def test_a_misleading_gradient_is_dropped(name):
    def model(x):
        return net()(MISLEADING[name](x))

    result = run(cw.attacks.minimal("l2"), model, X)
    assert_real(result, model, X)
    assert_close_above(result.distance, MINIMA["l2"], 0.02)
    assert result.passes[0] == 1002


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l1", "l0"])
def test_the_search_takes_over_in_every_norm(norm):
    result = run(cw.attacks.minimal(norm), lambda x: net()(MISLEADING["negated"](x)), X)
    assert_close_above(result.distance, MINIMA[norm], 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l2", "l0"])
def test_an_honest_gradient_is_kept(norm, mnist):
    x, labels = cw.zoo.digits(8)
    stepper = cw.attacks.minimal(norm, passes=100).stepper(lambda x: mnist(with_gradient(lambda g: g)(x)), x, labels)
    assert np.all(stepper.step(stepper.init(), 100).state.descent_passes == 100)


def test_there_are_few_constants():
    loose = [value for name, value in vars(settings).items() if name.isupper() and name != "BY_NORM"]
    assert len(loose) + len(dataclasses.fields(settings.Settings)) < 50


@pytest.mark.slow
def test_the_tuning_script_moves_the_settings_that_it_is_given():
    from experiments.tuning.__main__ import main

    tuned = main(["--norms", "l0", "--budgets", "30", "--minutes", "0.02"])
    assert set(tuned["l0"]) == set(settings.BY_NORM["l0"]) and tuned["l0"] != settings.BY_NORM["l0"]
    assert tuned["Settings"]["size"] > 0
