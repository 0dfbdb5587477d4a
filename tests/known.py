"""Models whose minimal distances are known without running any attack."""

import contextlib
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp

import cw_jax as cw

X = np.full((1, 4), 0.5, np.float32)
MINIMA = {"l2": 0.2, "linf": 1 / 9, "l1": 0.25, "l0": 1}
ORDERS = {"l2": 2, "linf": np.inf, "l1": 1, "l0": 0}

PAPER = {"l2": cw.attacks.l2(), "linf": cw.attacks.linf(), "l0": cw.attacks.l0()}
MINIMAL = {f"minimal-{norm}": cw.attacks.minimal(norm) for norm in MINIMA}
BASELINES = {name: getattr(cw.baselines, name)() for name in cw.baselines.__all__}
STRONG = PAPER | MINIMAL
ALL = STRONG | BASELINES


def quick(values, *chosen, optimised=()):
    """Parameters of which only the `chosen` are in the quick suite. The tests choose so that each is somewhere."""
    assert all(value in values for value in (*chosen, *optimised))

    def marks(value):
        return [pytest.mark.slow] * (value not in chosen) + [pytest.mark.optimised] * (value in optimised)

    return [pytest.param(value, marks=marks(value)) for value in values]


def _affine(weights, bias, x):
    # A sum of products stays float32 on every device; a matrix product may not.
    return (x.reshape(len(x), -1, 1) * weights).sum(1) + bias


def linear(weights, bias):
    return jax.tree_util.Partial(_affine, jnp.asarray(weights, jnp.float32), jnp.asarray(bias, jnp.float32))


def two_classes(bias=-5.5, scale=1.0, unit=1.0):
    """Logits [0, w·x/unit + bias]·scale with w = (4, 2, 2, 1). At X, the distances are MINIMA."""
    return linear(np.array([[0, 4], [0, 2], [0, 2], [0, 1]]) * scale / unit, np.array([0, bias]) * scale)


def three_classes(offset=0.0):
    return linear([[0, 4, 0], [0, 2, 2], [0, 2, -2], [0, 1, 0]], np.array([0, -5.5, -0.8]) + offset)


def random_linear(seed, features=60, classes=2, count=8):
    """A model, and inputs with a third of their values on a bound, so that the box matters."""
    random = np.random.default_rng(seed)
    weights = random.normal(size=(features, classes))
    x = np.clip(random.uniform(-0.25, 1.25, (count, features)), 0, 1).astype(np.float32)
    bias = -0.5 * weights.sum(0) + 6 * (np.arange(classes) == 0)
    return linear(weights, bias), x


def exact_distances(norm, model, x):
    """The least change in [0, 1] that lets any class overtake the predicted one, in float64."""
    weights, bias = (np.asarray(part, np.float64) for part in model.args)
    distances = []
    for row in x.astype(np.float64):
        logits = row @ weights + bias
        top = logits.argmax()
        rivals = [k for k in range(len(bias)) if k != top]
        distances.append(
            min(_reach(norm, weights[:, k] - weights[:, top], logits[top] - logits[k], row) for k in rivals)
        )
    return np.array(distances)


def _reach(norm, w, gap, x):
    room, slope = np.where(w > 0, 1 - x, x), np.abs(w)
    if slope @ room <= gap:
        return np.inf
    if norm == "l0":
        return np.searchsorted(np.cumsum(np.sort(slope * room)[::-1]), gap, side="right") + 1
    if norm == "l1":
        order = np.argsort(-slope)
        return np.interp(gap, np.r_[0, np.cumsum((slope * room)[order])], np.r_[0, np.cumsum(room[order])])
    shape = slope if norm == "l2" else np.ones_like(slope)
    low, high = 0.0, 1e6
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if slope @ np.minimum(middle * shape, room) < gap else (low, middle)
    return np.linalg.norm(np.minimum(high * shape, room), ORDERS[norm])


def relu_net(weights, x):
    first, bias, second = weights
    return (jax.nn.relu((x[:, :, None] * first).sum(1) + bias)[:, :, None] * second).sum(1)


def exact_on_relu_net(norm, weights, x, label, target):
    """A mixed-integer program over δ, a bound t on each |δ|, the hidden units h, and which of them are on."""
    first, bias, second = weights
    n, m, big = len(x), len(bias), np.abs(first).sum(0) + np.abs(bias)
    eye, unit, zero, before = np.eye(n), np.eye(m), np.zeros, x @ first + bias
    size = np.ones((n, 1)) if norm == "linf" else eye
    k = size.shape[1]
    rows = [
        (np.block([[eye, size, zero((n, 2 * m))], [-eye, size, zero((n, 2 * m))]]), 0, np.inf),
        (np.block([-first.T, zero((m, k)), unit, zero((m, m))]), before, np.inf),
        (np.block([-first.T, zero((m, k)), unit, big * unit]), -np.inf, before + big),
        (np.block([zero((m, n + k)), unit, -big * unit]), -np.inf, 0),
        (np.r_[zero(n + k), second[:, target] - second[:, label], zero(m)], 1e-5, np.inf),
    ]
    solution = milp(
        np.r_[zero(n), np.ones(k), zero(2 * m)],
        constraints=[LinearConstraint(*row) for row in rows],
        integrality=np.r_[zero(n), np.full(k, norm == "l0"), zero(m), np.ones(m)],
        bounds=Bounds(np.r_[-x, zero(k + 2 * m)], np.r_[1 - x, np.ones(k), big, np.ones(m)]),
        options={"mip_rel_gap": 0},
    )
    return solution.fun if solution.success else np.inf


def assert_close_above(distance, minimum, slack=0.01):
    ratio = np.asarray(distance, np.float64) / minimum
    assert np.all(ratio >= 1 - 1e-6), f"below the true minimum: {ratio}"
    assert np.all(ratio <= 1 + slack), f"too far above the minimum: {ratio}"


def assert_real(result, model, x, bounds=(0, 1), confidence=0):
    """Every row is a success that holds on the model itself, with the distance that it reports."""
    found, label = np.asarray(result.x), np.asarray(result.label)
    assert np.all(result.success)
    assert found.shape == x.shape and found.dtype == x.dtype
    assert np.all((found >= bounds[0]) & (found <= bounds[1]))
    logits = np.array(model(found.astype(np.float32) if found.dtype.kind in "iu" else found), np.float64)
    own = logits[np.arange(len(x)), label].copy()
    logits[np.arange(len(x)), label] = -np.inf
    margin = (own - logits.max(1)) * (1 if result.targeted else -1)
    assert np.all((margin > 0) & (margin >= confidence))
    delta = (found.astype(np.float64) - x.astype(np.float64)).reshape(len(x), -1)
    np.testing.assert_allclose(result.distance, np.linalg.norm(delta, ORDERS[result.norm], axis=1), rtol=1e-4)


def outside_jax(function, classes):
    """The function behind a callback, as another framework's model is."""

    def call(function, shape, *args):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(shape, np.float32), *args, vmap_method="broadcast_all")

    def hidden(x):
        return call(lambda x: np.float32(function(np.asarray(x))), (len(x), classes), x)

    return cw.models.bpda(hidden, lambda x: two_classes()(x)[:, 2 - classes :])


def margin_in_numpy(x):
    return x @ np.float32([[4], [2], [2], [1]]) - 5.5


def observed(model, note):
    """The model, telling `note` how many rows each of its passes holds."""

    def count(x):
        note(x[..., 0].size)
        return np.zeros_like(x)

    def zeros(x):
        return jax.pure_callback(count, x, jax.lax.stop_gradient(x), vmap_method="broadcast_all")

    return lambda x: model(x + zeros(x))


@contextlib.contextmanager
def compilations(cache_mb="0"):
    """Collects one entry for each program that XLA compiles. By default, none that was saved can hide one."""
    seen = []

    def note(event, *args, **kwargs):
        if event.endswith("backend_compile_duration"):
            seen.append(kwargs)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with mock.patch.dict(os.environ, CW_JAX_CACHE_MB=cache_mb):
            yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def run(*args, **kwargs):
    return cw.run(*args, progress=False, **kwargs)
