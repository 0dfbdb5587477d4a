"""`cw.run` and `cw.target_cases`: shapes, chunks, models, and errors that name their cause."""

import signal
import subprocess
import sys

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cw_jax as cw
from tests import known
from tests.known import X, assert_close_above, assert_real, quick, run, three_classes, two_classes

ATTACK = cw.attacks.minimal("l2", passes=100)
T = two_classes()


@pytest.mark.parametrize(
    ("count", "chunk_size"),
    [(0, None), (1, None), (7, 1), (7, 4), (7, 16), pytest.param(150, 12, marks=pytest.mark.slow)],
)
def test_order_is_kept_and_padding_hidden(count, chunk_size):
    x = np.repeat(np.linspace(0, 0.5, count, dtype=np.float32)[:, None], 4, 1)
    result = run(ATTACK, T, x, np.zeros(count, int), chunk_size=chunk_size)
    assert all(len(leaf) == count for leaf in jax.tree.leaves(result))
    assert_close_above(result.distance, known.exact_distances("l2", T, x))


@pytest.mark.slow
def test_run_and_the_direct_call_agree():
    model, x = known.random_linear(0, count=200)
    np.testing.assert_allclose(run(ATTACK, model, x).distance, ATTACK(model, x).distance, rtol=1e-3)


@pytest.mark.parametrize("shape", quick([(2, 2), (1, 2, 2), (1, 2, 1, 2)], (1, 2, 1, 2)))
def test_any_rank(shape):
    x = X.reshape(1, *shape)
    assert_real(run(ATTACK, T, x), T, x)


@pytest.mark.slow
def test_a_thousand_classes_cost_no_more_passes():
    model, x = known.random_linear(0, classes=1000, count=2)
    result = run(ATTACK, model, x)
    assert_real(result, model, x)
    assert result.passes.max() <= 102


class Dense(linen.Module):
    sizes: list

    @linen.compact
    def __call__(self, x):
        return linen.Dense(self.sizes[0], precision="highest")(x)


def equinox_model():
    layer = eqx.nn.Linear(4, 2, key=jax.random.key(0))
    layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, (T.args[0].T, T.args[1]))
    return jax.vmap(eqx.nn.Sequential([layer, eqx.nn.Lambda(lambda z: z)]))


def through_numpy(x):
    same = jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(x.shape, x.dtype), jax.lax.stop_gradient(x))
    return T(same + x - jax.lax.stop_gradient(x))


@pytest.mark.parametrize(
    "build",
    [
        lambda: jax.tree_util.Partial(
            Dense([2]).apply, {"params": {"Dense_0": dict(kernel=T.args[0], bias=T.args[1])}}
        ),
        equinox_model,
        lambda: lambda x: jax.nn.log_softmax(T(x)),
        lambda: lambda x: T(x)[:, 1],
        pytest.param(lambda: lambda x: T(x)[:, 1:], marks=pytest.mark.slow),
        pytest.param(lambda: lambda x: T(x).squeeze(), marks=pytest.mark.slow),
        lambda: lambda x: jnp.pad(T(x), [(0, 0), (0, 1)], constant_values=-jnp.inf),
        pytest.param(lambda: through_numpy, marks=pytest.mark.slow),
    ],
)
def test_forms_of_one_model_give_one_answer(build):
    assert_close_above(run(cw.baselines.deepfool(overshoot=0.001), build(), X, [0]).distance, 0.2)


@pytest.mark.parametrize("labels", [0, [0], [[0]], [0.0], [[1, 0]], np.array([False]), jnp.zeros(1, jnp.uint8)])
def test_forms_of_a_label(labels):
    assert_close_above(run(ATTACK, T, X, labels).distance, 0.2)


@pytest.mark.parametrize(
    ("model", "x", "options", "message"),
    [
        (T, X + 2.1, {}, r"2\.6.*\(0, 1\).*move the normalisation into the model"),
        (T, X * np.nan, {}, "finite"),
        (T, X, {"labels": [-1]}, "2 classes"),
        (T, X, {"targets": [2]}, "2 classes"),
        (T, X, {"labels": [0.5]}, "whole numbers"),
        (T, X, {"labels": [0, 0, 0]}, r"shape \(3,\)"),
        (T, X, {"labels": ["cat"]}, "class indices"),
        (T, X, {"labels": [0], "targets": [1]}, "not both"),
        (T, X, {"target": [1]}, "Unknown argument 'target'"),
        (T, X, {"bounds": (1, 0)}, "low ≤ high"),
        (T, X, {"bounds": (0, [1, 1, 1])}, "broadcast"),
        (T, X, {"bounds": 1}, "pair"),
        (T, X, {"mask": [True] * 3}, "broadcast"),
        (T, X, {"confidence": -1}, "at least 0"),
        (T, X, {"levels": 256}, "not on one of the levels"),
        (T, X, {"levels": 1}, "levels"),
        (T, X, {"levels": 3, "bounds": (0, np.inf)}, "finite bounds"),
        (T, np.uint8(X), {"levels": 3}, "between integers"),
        (T, X, {"key": 0}, "jax.random.key"),
        (T, X, {"chunk_size": 0}, "chunk_size"),
        (lambda x: (T(x), x), X, {}, r"tuple.*\(1, 2\)"),
        (lambda x: {"scores": T(x)}, X, {}, "dict.*scores"),
        (lambda x: T(x).argmax(1), X, {}, "floats"),
        (lambda x: T(x - x.mean(0)), X, {}, "mixes the rows"),
        (lambda x: T(x + np.random.normal(size=x.shape)), X, {}, "cw.models.eot"),
        ({"weights": 1}, X, {}, "callable"),
    ],
)
def test_bad_input_names_its_cause(model, x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(ATTACK, model, x, **options)


def test_an_unclear_channel_axis_is_an_error():
    with pytest.raises(ValueError, match="channel_axis"):
        run(cw.attacks.l0(), T, X.reshape(1, 2, 1, 2))


def test_the_direct_call_flags_a_model_that_mixes_rows():
    assert ATTACK(lambda x: T(x - x.mean(0)), X).status == cw.Status.INVALID


@pytest.mark.parametrize("layer", [lambda rngs: nnx.Dropout(0.5, rngs=rngs), lambda rngs: nnx.BatchNorm(4, rngs=rngs)])
def test_training_mode_is_refused_and_the_model_left_alone(layer):
    model = nnx.Sequential(layer(nnx.Rngs(0)), lambda x: T(x))
    before = jax.tree.leaves(nnx.state(model))
    with pytest.raises(ValueError, match="evaluation mode"):
        run(ATTACK, model, X)
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))


def test_progress_is_shown_unless_switched_off(capsys):
    run(ATTACK, T, X)
    assert capsys.readouterr().err == ""
    cw.run(ATTACK, T, X)
    assert "1/1" in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_ends_a_long_run():
    script = """
import signal, threading, numpy, cw_jax as cw
signal.signal(signal.SIGINT, signal.default_int_handler)
attack = lambda steps: cw.run(cw.attacks.l2(steps=steps, early_stop=None), lambda x: 2 * x, numpy.eye(4, dtype="f"))
attack(1)
threading.Timer(2, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
attack(2**30)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200).returncode == -signal.SIGINT


@pytest.mark.slow
def test_best_average_and_worst_case():
    x = np.repeat(X, 12, 0)
    cases = cw.target_cases(ATTACK, three_classes(), x, progress=False)
    assert_close_above(cases.best.distance, 0.2)
    assert_close_above(cases.worst.distance, 0.08**0.5)
    assert set(cases.average.label) == {1, 2} and cases.every.x.shape == (12, 2, 4)
    missed = cw.target_cases(ATTACK, three_classes(), x, [0] * 12, mask=[1, 0, 0, 0], progress=False)
    assert missed.best.success.all() and not missed.worst.success.any()
    assert "0 of 12 reached" in repr(missed)


@pytest.mark.slow
def test_targets_are_sampled_from_many_classes():
    model, x = known.random_linear(0, classes=1000, count=2)
    cases = cw.target_cases(cw.baselines.fgs(), model, x, [0, 999], sample=5, progress=False)
    assert [len(set(row) - {label}) for row, label in zip(cases.every.label, [0, 999], strict=True)] == [5, 5]
