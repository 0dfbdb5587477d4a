"""Seeded random problems, against their exact minima and against the model run afresh on what comes back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from tests import known
from tests.known import assert_real, exact_on_relu_net, relu_net, run

FEATURES, CLASSES = 8, 4
# The dtype, the number of levels, and the (low, width) pairs that it can hold.
KINDS = {
    "float32": (np.float32, None, [(0, 1), (-1, 2), (1000, 10), (0, 1e-6), (-5e8, 1e9)]),
    "float64": (np.float64, None, [(0, 1), (100.1, 3.3)]),
    "float16 on levels": (np.float16, 64, [(0, 1), (-2, 4)]),
    "float32 on levels": (np.float32, 256, [(0, 1), (-0.5, 1), (50, 25)]),
    "uint8": (np.uint8, 256, [(0, 255)]),
    "int16": (np.int16, 60_001, [(-30_000, 60_000)]),
}
QUICK = [("l2", "float32"), ("l1", "uint8")]
KINDS_BY_NORM = {
    "l2": ["float32", "float64", "float16 on levels", "uint8"],
    "linf": ["float32", "float16 on levels", "float32 on levels", "int16"],
    "l1": ["float32", "float64", "uint8"],
    "l0": ["float32", "float32 on levels", "int16"],
}
CASES = [
    pytest.param(norm, kind, marks=[] if (norm, kind) in QUICK else [pytest.mark.slow])
    for norm, kinds in KINDS_BY_NORM.items()
    for kind in kinds
]


def in_units(model, low, width, scale, offset, masked, x):
    return scale * (model((x.astype(jnp.float32) - low) / width) + offset) + masked


class Generated:
    """A model on [0, 1] and some inputs, put into other units."""

    def __init__(self, seed, kind, unit_model):
        random, (dtype, self.levels, ranges) = np.random.default_rng(seed), KINDS[kind]
        low, self.width = ranges[seed % len(ranges)]
        self.bounds, self.classes = (low, low + self.width), random.integers(2, CLASSES + 1)
        unit = random.uniform(-0.2, 1.2, (random.integers(5, 9), FEATURES)).clip(0, 1)
        unit = unit if self.levels is None else np.round(unit * (self.levels - 1)) / (self.levels - 1)
        self.x = (np.round if np.issubdtype(dtype, np.integer) else np.asarray)(low + self.width * unit).astype(dtype)
        self.unit, self.mask = ((self.x.astype(float) - low) / self.width).clip(0, 1), random.random(unit.shape) < 0.8
        scale, offset = 10 ** random.uniform(-6, 6), random.choice([0, 30])
        masked = np.where(np.arange(CLASSES) < self.classes, 0, random.choice([-1e9 * scale, -np.inf]))
        numbers = map(np.float32, (low, self.width, scale, offset, masked))
        self.model = jax.tree_util.Partial(in_units, unit_model, *numbers)

    def check(self, norm, minima, slack, average=np.mean, passes=300):
        """`minima` are for the model on [0, 1], off any lattice."""
        options = {"bounds": self.bounds, "mask": self.mask, "levels": self.levels}
        result = run(cw.attacks.minimal(norm, passes=passes), self.model, self.x, **options)
        assert np.array_equal(result.x[~self.mask], self.x[~self.mask])
        assert np.array_equal(result.status, np.where(np.isfinite(minima), cw.Status.FOUND, cw.Status.NOT_FOUND))
        found = np.flatnonzero(result.success)
        assert_real(
            jax.tree.map(lambda leaf: leaf[found], result),
            self.model,
            self.x[found],
            np.float32(self.bounds) + [-1e-5, 1e-5],
        )
        distance, minima = result.distance[found] / (1 if norm == "l0" else self.width), minima[found]
        level = 0 if self.levels is None or norm == "l0" else 1 / (self.levels - 1)
        # The exact solver asks for a margin of 1e-5, which a real success need not have.
        assert np.all(distance >= minima * (1 - 1e-3) - 0.05 * level - 5e-5)
        assert average((distance - level * {"l2": 1.5}.get(norm, 1.05)) / minima) <= 1 + slack


@pytest.mark.parametrize(("norm", "kind"), CASES)
def test_linear_models(norm, kind):
    for seed in range(10):
        weights = np.random.default_rng(seed).normal(size=(FEATURES, CLASSES))
        problem = Generated(seed, kind, known.linear(weights, -0.5 * weights.sum(0)))
        minima = []
        for row, free in zip(problem.unit, problem.mask, strict=True):
            live = weights[:, : problem.classes]
            reduced = known.linear(live[free], (row * ~free - 0.5) @ live)
            minima += [*known.exact_distances(norm, reduced, row[None, free])]
        problem.check(norm, np.array(minima), 0.01)


@pytest.mark.parametrize(("norm", "kind"), [("linf", "float32 on levels"), ("l1", "float32"), ("l0", "uint8")])
@pytest.mark.slow
def test_relu_nets(norm, kind):
    for seed in range(3):
        random = np.random.default_rng(seed)
        first, second = random.normal(size=(FEATURES, 6)), random.normal(size=(6, CLASSES))
        bias = -0.5 * first.sum(0) + 0.3
        problem = Generated(
            seed, kind, jax.tree_util.Partial(relu_net, jax.tree.map(jnp.float32, (first, bias, second)))
        )
        minima = []
        for row, free, label in zip(problem.unit, problem.mask, np.argmax(problem.model(problem.x), 1), strict=True):
            weights = first[free], bias + (row * ~free) @ first, second
            targets = set(range(problem.classes)) - {int(label)}
            minima.append(min(exact_on_relu_net(norm, weights, row[free], int(label), target) for target in targets))
        # A search can end in a local minimum, so only the typical input must reach the true one.
        problem.check(norm, np.array(minima), 0.02, np.median, passes=1000)


@pytest.mark.parametrize(
    "attack", [cw.attacks.minimal("linf", passes=100), cw.attacks.linf(steps=30), known.ALL["igs"]]
)
@pytest.mark.slow
def test_linf_never_ends_a_level_above_the_full_sign_step(attack):
    random = np.random.default_rng(0)
    weights = jax.tree.map(jnp.float32, (random.normal(size=(400, 40)), np.zeros(40), random.normal(size=(40, 3))))
    net = jax.tree_util.Partial(relu_net, weights)

    def model(x):
        # Ripples one level long make a few full-level moves far worse than the gradient promises.
        return net(x - 0.5) + 0.02 * jnp.sin(400 * x[:, :3])

    x = np.float32(random.integers(0, 256, (16, 400))) / 255
    result = run(attack, model, x, levels=256)
    assert_real(result, model, x)
    goal = cw.Goal(result.label, None, False)
    signs = np.sign(jax.grad(lambda x: jax.vmap(cw.Goal.margin)(goal, model(x)).sum())(x))
    levels = np.round(255 * result.distance)[:, None]
    assert np.any(levels == 1)
    assert np.all(jax.vmap(cw.Goal.margin)(goal, model(np.clip(x + (levels - 1) / 255 * signs, 0, 1))) < 1e-3)
