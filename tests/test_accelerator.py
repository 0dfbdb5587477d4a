"""The form that programs take on a GPU or TPU, run on whatever device is here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from cw_jax._jaxpr import accelerator
from cw_jax.core import engine
from cw_jax.core.line_search import largest_share
from cw_jax.execution.call import Call
from cw_jax.execution.chunking import Chunking
from experiments.benchmark import compiler_suites, launches
from experiments.benchmark.h100 import shaping_programs
from tests import known
from tests.known import ALL, assert_close_above, assert_real, quick, run

INDEXING = {
    "entry": lambda a, i: a.ravel()[i[0]],
    "row": lambda a, i: a[i[0]],
    "column": lambda a, i: a[:, i[0]],
    "rows": lambda a, i: a[i],
    "fill": lambda a, i: a.at[i + 2].get(mode="fill", fill_value=1),
    "along an axis": lambda a, i: jnp.take_along_axis(a[0], i[:, None] % 3, 1),
    "set": lambda a, i: a.at[i[0]].set(a[1]),
    "set a column": lambda a, i: a.at[:, :, i[0]].set(a[..., 0]),
    "set or drop": lambda a, i: a.at[i[0] + jnp.arange(3)].set(a[:3], mode="drop"),
    "add, with repeats": lambda a, i: (1 * a).at[i % 2].add(a[:4]),
}
LEFT_ALONE = {
    "two axes": lambda a, i: a[i, i],
    "window": lambda a, i: jax.lax.dynamic_slice_in_dim(a, i[0], 2),
    "apply": lambda a, i: a.at[i[0]].apply(jnp.zeros_like),
}


@pytest.mark.parametrize("name", INDEXING | LEFT_ALONE)
@pytest.mark.parametrize("dtype", quick(["float32", "int32", "bool"], "float32"))
def test_masks_give_what_indexing_does(name, dtype):
    random, function = np.random.default_rng(0), (INDEXING | LEFT_ALONE)[name]
    arrays = random.choice([-2, 0, 1, 3, *[np.inf, np.nan] * (dtype == "float32")], (2, 6, 5, 4, 3)).astype(dtype)
    indices, lanes = random.integers(-7, 7, (2, 6, 4)), jax.vmap(jax.vmap(function))
    masked = jax.jit(lambda *args: accelerator.tuned(lambda: lanes(*args), "tpu"))
    np.testing.assert_array_equal(masked(arrays, indices), jax.jit(lanes)(arrays, indices), strict=True)
    text = masked.lower(arrays, indices).as_text()
    assert ("stablehlo.gather" in text or "stablehlo.scatter" in text) == (name in LEFT_ALONE)


@pytest.mark.parametrize("halvings", [3, 5, 14])
def test_a_grid_finds_what_bisection_does(halvings):
    def found(at_once):
        return jax.vmap(lambda limit: largest_share(lambda share: share <= limit, halvings, jnp.float32, at_once))

    limits = np.float32([-1, 0, 1e-4, 0.3, 0.5, 0.77, 1, 2])
    expected = np.clip(np.floor(limits * 2**halvings), 0, 2**halvings - 1) / 2**halvings
    for at_once in (1, 5):
        np.testing.assert_array_equal(jax.jit(found(at_once))(limits), expected)


@pytest.mark.parametrize("norm", quick(known.MINIMA, "l1"))
def test_bursts_reach_the_exact_minima_in_the_passes_given(norm):
    model, x = known.random_linear(0, classes=4)
    with shaping_programs():
        result = run(cw.attacks.minimal(norm, passes=203), model, x)
    assert_real(result, model, x)
    assert_close_above(result.distance, known.exact_distances(norm, model, x), 0.03)
    assert result.passes.max() == 205


@pytest.mark.parametrize("name", ["l2", "linf", "l0", *known.BASELINES])
@pytest.mark.slow
def test_bursts_change_no_result(name):
    model, x = known.random_linear(0, features=16, classes=4, count=70)
    plain = run(ALL[name], model, x)
    with shaping_programs():
        shaped = run(ALL[name], model, x, chunk_size=32)
    assert np.array_equal(shaped.status, plain.status)
    assert shaped.distance[plain.success].mean() == pytest.approx(plain.distance[plain.success].mean(), rel=0.01)
    assert shaped.passes.mean() == pytest.approx(plain.passes.mean(), rel=0.3 if name == "lbfgs" else 0.1)


@pytest.mark.parametrize("name", quick(compiler_suites.ATTACKS, "minimal l2"))
def test_a_step_has_no_gather_or_scatter(name, mnist):
    x, labels = cw.zoo.digits(4)
    with shaping_programs():
        call = Call.on_host(compiler_suites.ATTACKS[name], mnist, x, None, {"targets": labels})
        job = Chunking.fit(call).job(call)

    def search(job, inputs):
        rows = engine.clean_pass(job.setting, inputs, 4, 4)
        return engine.initialize(job, rows, 4, 4)._replace(clean=rows.clean)

    step = jax.jit(lambda *args: engine.advance(*args, 1, 4)).trace(job, jax.eval_shape(search, job, call.inputs))
    text = step.lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.gather" not in text and "stablehlo.scatter" not in text


@pytest.mark.parametrize(("passes", "burst"), [(1, 1), (10, 5), (11, 1), (40, 8), (101, 8)])
def test_a_short_search_ends_with_a_burst(passes, burst):
    with shaping_programs():
        call = Call.on_host(cw.attacks.within("linf", 0.1, passes=passes), known.two_classes(), known.X, None, {})
        assert Chunking.fit(call, whole=True).burst == burst


def test_a_scan_over_layers_is_budgeted_for_each():
    def kept(layers):
        def model(x):
            return jax.lax.scan(lambda x, weights: (jnp.tanh(x @ weights), None), x, np.ones((layers, 4, 4), "f"))[0]

        return Call.on_host(ALL["l2"], model, known.X, None, {}).setting.model.kept_for_gradient

    assert kept(100) >= 400 and kept(200) == pytest.approx(2 * kept(100), rel=0.05)


def test_launches_are_counted_through_loops_and_branches():
    text = """
%short (p: f32[]) -> f32[] {
  ROOT %a = f32[] parameter(0)
}
%long (p: f32[]) -> f32[] {
  %a = f32[] fusion(%p), kind=kLoop
  ROOT %b = f32[] copy(%a)
}
%body (p: f32[]) -> f32[] {
  %a = (s32[], f32[]) while(%p), condition=%short, body=%long, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %b = f32[] conditional(%a), branch_computations={%short, %long}
}
ENTRY %main (p: f32[]) -> f32[] {
  ROOT %a = f32[] while(%p), condition=%long, body=%body
}"""
    assert launches.in_one_trip(text) == {"launches": 5 * 2 + 2 + 2, "waits": 2}
