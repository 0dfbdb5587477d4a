"""A user's own norm, attack and loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import cw_jax as cw
from tests import known
from tests.known import X, assert_close_above, assert_real, compilations, run, two_classes

T = two_classes()
MINIMAL = cw.attacks.minimal("l2", passes=100)


class ElasticNet(cw.Norm):
    name = "elastic net"
    beta: float = 0.2

    def distance(self, delta):
        return jnp.linalg.norm(delta.ravel()) + self.beta * jnp.abs(delta).sum()


class WithProximal(ElasticNet):
    def proximal(self, delta, weight):
        sparse = jnp.sign(delta) * jnp.maximum(jnp.abs(delta) - weight * self.beta, 0)
        return sparse * jnp.maximum(1 - weight / (jnp.linalg.norm(sparse.ravel()) + 1e-30), 0)


def exact_elastic_net(model, x, beta):
    """By SLSQP, over how far each feature moves toward the boundary."""
    weights, bias = (np.float64(part) @ [-1, 1] for part in model.args)
    gap = x @ weights + bias
    slope, room = np.abs(weights), np.where(weights * gap < 0, 1 - x, x)
    reaches = {"type": "ineq", "fun": lambda move: slope @ move - abs(gap)}
    bounds = [(0, most) for most in room]
    return minimize(lambda move: np.linalg.norm(move) + beta * move.sum(), room, bounds=bounds, constraints=reaches).fun


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "norm", "slack"),
    [
        (cw.attacks.minimal, ElasticNet, 0.01),
        (cw.attacks.minimal, WithProximal, 0.01),
        (cw.attacks.l2, ElasticNet, 0.03),
    ],
)
def test_elastic_net_reaches_the_convex_minimum(build, norm, slack):
    model, x = known.random_linear(0)
    for beta in (0.05, 1.0):
        result = run(build(norm=norm(beta)), model, x)
        exact = np.array([exact_elastic_net(model, row, beta) for row in np.float64(x)])
        assert_close_above(result.distance, exact * (1 - 1e-4), slack)
        np.testing.assert_allclose(result.distance, jax.vmap(norm(beta).distance)(result.x - x), rtol=1e-5)


@pytest.mark.slow
def test_a_norm_sees_the_inputs_shape_and_works_on_a_lattice_and_in_a_report(tmp_path):
    class Weighted(cw.Norm):
        name = "weighted"

        def distance(self, delta):
            return jnp.sum(jnp.abs(delta) * jnp.array([[4.0, 1.0], [3.0, 1.0]]))

    x = np.full((1, 2, 2), 0.5, np.float32)
    evaluation = cw.evaluate(two_classes(bias=-5.25), x, [0], Weighted(), passes=100, levels=101, progress=False)
    assert evaluation.distances["weighted"] == pytest.approx([0.38])
    evaluation.save(tmp_path)
    assert cw.load(tmp_path / "weighted.npz").record.attack.startswith("minimal(Weighted()")


class Descent(cw.Attack, cw.Method):
    norm = "l2"
    rate: float = 0.001
    steps: int = 100

    def init(self, problem):
        return problem.x, 0

    def step(self, problem, state):
        point, count = state
        probe, gradient = problem.differentiate(point, cw.objectives.f6)
        return (probe.point - self.rate * gradient, count + 1), probe, probe.met | (count >= self.steps)


def test_an_attack_of_ones_own_runs_everywhere(tmp_path):
    # Each step moves 0.005, and the 41st crosses the boundary.
    for result in (run(Descent(), T, X, checkpoint=tmp_path), Descent()(T, X), jax.jit(Descent())(T, X)):
        assert_real(result, T, X)
        assert result.distance[0] == pytest.approx(0.205, rel=1e-4) and result.passes[0] == 42 + 2
    evaluation = cw.evaluate(T, X, [0], "l2", passes=100, attacks=[Descent()], progress=False)
    assert "Descent(rate=0.001" in evaluation.results["l2"].record.attack


def test_ablate_varies_the_attack_and_gives_each_its_own_settings():
    attacks = {"own": Descent, "minimal": cw.attacks.minimal, "built": MINIMAL}
    grid = cw.ablate(T, X, attack=attacks, rate=[0.001, 0.0001], passes=100, progress=False).summary
    assert [(row["attack"], row["rate"], row["success"]) for row in grid] == [
        ("own", 0.001, 1),
        ("own", 0.0001, 0),
        ("minimal", None, 1),
        ("built", None, 1),
    ]


def test_an_attack_of_ones_own_is_never_stale_and_its_numbers_do_not_recompile():
    class Fixed(cw.Attack, cw.Method):
        norm = "linf"

        def init(self, problem):
            return ()

        def lanes(self):
            return 2

        def step(self, problem, state):
            return state, jax.vmap(lambda sign: problem.attempt(problem.x + sign * size))(jnp.array([1.0, -1.0])), True

    size = 0.3
    assert run(Fixed(), T, X).distance[0] == pytest.approx(0.3)
    size = 0.2
    with compilations() as seen:
        assert run(Fixed(), T, X).distance[0] == pytest.approx(0.2)
    assert seen == []


@pytest.mark.slow
def test_stepping_by_hand_gives_the_result_of_a_call():
    stepper = MINIMAL.stepper(T, X)

    def step(state, _):
        state = stepper.step(state)
        return state, state.best.distance[0]

    state, history = jax.lax.scan(step, stepper.init(), length=100)
    assert not state.running.any() and np.all(history[1:] <= history[:-1])
    assert_close_above(stepper.result(state).distance, 0.2)
    assert stepper.result(stepper.init()).status == cw.Status.NOT_FOUND


def norm_with(**members):
    return cw.attacks.minimal(type("Mine", (ElasticNet,), members)())


def attack_with(**members):
    return type("Mine", (Descent,), members)()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: norm_with(distance=lambda self, delta: delta), r"Mine.distance must return one number.*\(4,\)"),
        (lambda: norm_with(proximal=lambda self, delta, weight: weight), "Mine.proximal"),
        (lambda: norm_with(name="../l2"), "name of its own"),
        (lambda: cw.attacks.l2(norm="l0"), "cw.attacks.l0"),
        (lambda: attack_with(step=lambda self, problem, state: state), "Mine.step must return"),
        (lambda: attack_with(step=lambda self, p, state: (p.x, p.attempt(p.x), True)), "state like that of init"),
        (lambda: attack_with(step=lambda self, p, state: (state, p.attempt(p.x), p.x > 0)), "one boolean"),
        (lambda: attack_with(step=lambda self, p, s: (s, jax.vmap(p.attempt)(jnp.zeros((3, 4))), True)), "lanes"),
        (lambda: attack_with(step=lambda self, p, state: (state, p.attempt(p.x[:1]), True)), "shaped like the input"),
        (lambda: type("Mine", (cw.Attack,), {"norm": "l2"})(), "cw.Method"),
    ],
)
def test_a_wrong_part_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(build(), T, X)


@pytest.mark.slow
def test_the_engine_takes_a_goal_that_is_any_margin():
    class OutOfTopTwo(cw.Goal):
        def margin(self, logits):
            return jnp.sort(logits.at[self.label].set(-jnp.inf))[-2] - logits[self.label]

    result = run(cw.attacks.l2(), known.three_classes(), X, [0], goal=OutOfTopTwo(None, None, False))
    # Both rivals must pass class 0, and their gradients are at right angles.
    assert_close_above(result.distance, 0.12**0.5, 0.05)


def test_dir_lists_exactly_the_public_names():
    assert dir(cw) == sorted(cw.__all__) and all(hasattr(cw, name) for name in dir(cw))
