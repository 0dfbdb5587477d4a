"""Objectives, constraints, searches and optimizers: each against its formula, and combined."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax

import cw_jax as cw
from tests.known import MINIMA, PAPER, X, assert_close_above, assert_real, three_classes, two_classes

OBJECTIVES = [f"f{number}" for number in range(1, 8)]
SEARCHES = {
    "fixed": cw.search.fixed([0.2, 0.4, 3.0]),
    "bisection": cw.search.bisection(),
    "parallel": cw.search.parallel(4, 3),
}


def formulas(logits, winner, loser):
    p, softplus = softmax(logits), lambda value: np.logaddexp(0, value) - np.log(2)
    return {
        "f1": -np.log(p[winner]) - 1,
        "f2": max(p[loser] - p[winner], 0),
        "f3": softplus(p[loser] - p[winner]),
        "f4": max(0.5 - p[winner], 0),
        "f5": max(-np.log(2 * p[winner]), 0),
        "f6": max(logits[loser] - logits[winner], 0),
        "f7": softplus(logits[loser] - logits[winner]),
    }


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("targeted", [True, False])
def test_objective_matches_its_formula(name, targeted):
    for seed in range(8):
        logits, label, confidence = np.random.default_rng(seed).normal(0, 3, 4), seed % 4, 0.5 * (seed % 3)
        rival = max((k for k in range(4) if k != label), key=logits.__getitem__)
        shifted = logits + (np.arange(4) == label) * (-confidence if targeted else confidence)
        expected = formulas(shifted, *((label, rival) if targeted else (rival, label)))[name]
        goal = cw.Goal(jnp.int32(label), jnp.float32(confidence), targeted)
        assert getattr(cw.objectives, name)(jnp.float32(logits), goal) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_objective_is_stable_on_huge_logits(name):
    for targeted in (True, False):
        goal = cw.Goal(jnp.int32(targeted), jnp.float32(0), targeted)
        value, gradient = jax.value_and_grad(getattr(cw.objectives, name))(jnp.array([3e4, -3e4, -jnp.inf]), goal)
        assert np.isfinite(value) and np.isfinite(gradient).all()
        assert gradient[1] < 0 or name in ("f2", "f3", "f4")


# Each objective is here, and each constraint meets each search.
COMBINATIONS = [
    ("f1", "tanh", "fixed"),
    ("f4", "projected", "bisection"),
    ("f7", "clipped", "parallel"),
    *(
        pytest.param(*parts, marks=pytest.mark.slow)
        for parts in [
            ("f2", "tanh", "bisection"),
            ("f3", "projected", "fixed"),
            ("f5", "clipped", "fixed"),
            ("f6", "tanh", "parallel"),
            ("f2", "projected", "parallel"),
            ("f3", "clipped", "bisection"),
        ]
    ),
]


@pytest.mark.parametrize(("objective", "constraint", "search"), COMBINATIONS)
def test_combined_parts_near_the_minimum(objective, constraint, search):
    attack = cw.attacks.l2(
        objective=getattr(cw.objectives, objective),
        constraint=getattr(cw.constraints, constraint),
        search=SEARCHES[search],
    )
    result = attack(two_classes(), X, targets=1)
    assert_real(result, two_classes(), X)
    # The unhinged objectives keep pushing past the boundary, so they need the right c to stop near it.
    assert_close_above(result.distance, 0.2, 0.3 if search == "fixed" else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("norm", PAPER)
def test_restarts_and_parallel_lanes_serve_every_norm(norm):
    attack = getattr(cw.attacks, norm)(
        objective=cw.objectives.f7, constraint=cw.constraints.tanh, search=cw.search.parallel(3, 4), restarts=2
    )
    result = attack(two_classes(), X, [0])
    assert_real(result, two_classes(), X)
    assert_close_above(result.distance, MINIMA[norm], 0.12)
    assert (result.passes[0] - 2) % 6 == 0


@pytest.mark.slow
def test_restarts_escape_a_local_minimum():
    def model(x):
        # The slope at the input leads to a boundary 0.4 away. One 0.1 away is invisible from there.
        return jnp.stack([0 * x[:, 0], jnp.maximum(x[:, 0] - 0.9, 20 * (0.4 - x[:, 1]))], 1)

    x = np.full((1, 2), 0.5, np.float32)
    assert_close_above(cw.attacks.l2()(model, x).distance, 0.4)
    assert_close_above(cw.attacks.l2(restarts=6)(model, x).distance, 0.1, 0.02)


@pytest.mark.slow
def test_fixed_c_succeeds_exactly_above_the_closed_form_threshold():
    # The minimum of ‖δ‖² + c·(1 − w·δ)⁺ reaches the boundary when c ≥ 2/‖w‖² = 0.08.
    def succeeds(c):
        return cw.attacks.l2(search=cw.search.fixed(c), optimizer=optax.sgd(0.05))(two_classes(), X).success[0]

    assert jax.vmap(succeeds)(jnp.array([0.02, 0.075, 0.085, 1.0])).tolist() == [False, False, True, True]


def proposals(search, threshold, guess=1.0):
    c, state = search.init(jnp.float32(guess))
    for _ in range(search.rounds):
        yield np.asarray(c)
        c, state = search.update(state, c, c >= threshold)


def test_authors_search_multiplies_by_ten_then_halves():
    tried = np.concatenate(list(proposals(cw.attacks.l2_authors().search, 0.3)))
    np.testing.assert_allclose(tried[:7], [0.001, 0.01, 0.1, 1, 0.55, 0.325, 0.2125], rtol=1e-5)


@pytest.mark.parametrize("threshold", [1e-3, 0.7, 900.0])
@pytest.mark.parametrize("search", [cw.search.bisection(14), cw.search.parallel(8, 4)])
def test_searches_close_in_on_the_threshold(search, threshold):
    tried = np.concatenate(list(proposals(search, threshold)))
    assert tried[tried >= threshold].min() < 1.03 * threshold


@pytest.mark.slow
def test_authors_schedule_finds_the_minimum():
    assert_close_above(cw.attacks.l2_authors()(three_classes(), X, targets=2).distance, 0.08**0.5)


def test_own_parts_need_no_registration():
    class Ladder:
        rounds = 3

        def init(self, guess):
            return guess * jnp.array([2.0, 8.0]), ()

        def update(self, state, c, succeeded):
            return c * jnp.where(succeeded.any(), 0.8, 4), state

    sine = cw.constraints.Constraint(
        lambda x, low, high: jnp.arcsin(2 * (x - low) / (high - low) - 1),
        lambda w, low, high: low + (high - low) * (jnp.sin(w) + 1) / 2,
    )
    attack = cw.attacks.l2(
        objective=lambda logits, goal: jax.nn.leaky_relu(goal.shortfall(logits)),
        constraint=sine,
        search=Ladder(),
        optimizer=optax.chain(optax.clip(1.0), optax.rmsprop(optax.linear_schedule(0.01, 0, 200))),
    )
    assert_close_above(attack(two_classes(), X, mask=[0, 1, 1, 1]).distance, 1 / 3, 0.02)


def test_early_stopping_is_per_input():
    x = np.array([[0.5] * 4, [0.0] * 4], np.float32)
    attack = cw.attacks.l2(search=cw.search.fixed(1.0), steps=1000, optimizer=optax.adam(0.02))
    # The first row bounces on the boundary; the second has nothing that may move.
    result = attack(two_classes(), x, mask=[[True], [False]])
    assert result.passes[1] <= 103 < result.passes[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cw.attacks.l2(optimizer=optax.lbfgs())(two_classes(), X), "Line searches"),
        (lambda: cw.attacks.l2(objective=lambda logits, goal: logits)(two_classes(), X), "one number"),
        (lambda: cw.attacks.l2(optimizer=optax.adam), "optax.adam"),
        (lambda: cw.attacks.l2(objective="f6"), "cw.objectives.f6"),
        (lambda: cw.attacks.l2(steps=0), "steps"),
        (lambda: cw.attacks.linf(shrink=1.0), "shrink"),
        (lambda: cw.attacks.l0(ranking="size"), "ranking"),
        (lambda: cw.attacks.minimal("l3"), "norm"),
        (lambda: cw.search.fixed(-1), "c must"),
        (lambda: cw.search.parallel(width=0), "width"),
    ],
)
def test_bad_settings_name_their_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
