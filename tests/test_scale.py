"""Large runs: idle lanes, programs and memory."""

import functools
import gc
import tracemalloc
import weakref

import jax
import numpy as np
import pytest

import cw_jax as cw
from cw_jax.execution import chunking, programs
from cw_jax.execution.call import Call
from tests import known
from tests.known import X, assert_close_above, assert_real, compilations, observed, run, two_classes
from tests.scenarios import MINIMAL

PROGRAMS = ["jit(advance)", "jit(clean_pass)", "jit(finish)", "jit(initialize)"]


@pytest.mark.parametrize("name", ["l0", "linf"])
@pytest.mark.slow
def test_finished_inputs_stop_costing_passes(name, monkeypatch):
    monkeypatch.setattr(chunking, "best_lanes", lambda model, mesh: 4)
    (model, x), batches = known.random_linear(0, count=61), []
    attack = getattr(cw.attacks, name)(steps=20)
    result = run(attack, observed(model, batches.append), x, mask=(np.arange(61) % 4 > 0)[:, None])
    assert result.passes.max() > 1.5 * result.passes.min()
    assert result.passes.sum() <= sum(batches) < 1.1 * result.passes.sum()


@pytest.mark.slow
def test_more_inputs_compile_nothing_new():
    model, x = known.random_linear(0, count=1000)
    run(MINIMAL, model, x[:300], chunk_size=64)
    with compilations() as seen:
        assert run(MINIMAL, model, x, chunk_size=64).success.all()
    assert seen == []


@pytest.mark.slow
@pytest.mark.parametrize("case", [None, "weights", "mesh", "history"])
def test_each_program_is_compiled_once(case):
    programs.forget()
    model, x = known.random_linear(0, count=200)
    model = jax.device_put(model, jax.devices()[0]) if case == "weights" else model
    mesh = jax.make_mesh((1,), ("d",), devices=jax.devices()[:1]) if case == "mesh" else None
    with compilations() as seen:
        run(MINIMAL, model, x, mesh=mesh, history=case == "history")
    assert sorted(event["fun_name"] for event in seen if event["fun_name"] in PROGRAMS) == PROGRAMS


def test_only_short_work_gets_the_program_that_compiles_soonest(mnist, monkeypatch):
    monkeypatch.setattr(chunking, "cores", lambda: 2)

    def is_brief(count, passes):
        with jax.default_device("cpu"):
            call = Call.on_host(cw.attacks.minimal(passes=passes), mnist, cw.zoo.digits(count)[0], None, {})
            return chunking.Chunking.fit(call).is_brief

    assert is_brief(16, 100) and is_brief(8, 1000)
    assert not is_brief(17, 100) and not is_brief(16, 1000)


def test_nearby_budgets_share_their_programs():
    model = two_classes()
    run(cw.attacks.minimal(passes=500), model, X)
    with compilations() as seen:
        assert run(cw.attacks.minimal(passes=600), model, X).passes[0] == 602
    assert seen == []


@pytest.mark.parametrize("budgets", [(100, 300), (500, 1000)])
def test_a_step_in_the_model_does_not_split_these_budgets_between_programs(budgets):
    def structure(passes):
        call = Call.on_host(cw.attacks.minimal(passes=passes), jax.numpy.round, np.eye(10, dtype=np.float32), None, {})
        assert "round" in call.record().substitutions
        return jax.tree.structure(call.method)

    assert structure(budgets[0]) == structure(budgets[1])


@pytest.mark.slow
def test_the_direct_call_gives_each_core_its_share(monkeypatch):
    monkeypatch.setattr(chunking, "cores", lambda: 3)
    monkeypatch.setattr(chunking, "best_lanes", lambda model, mesh: 2)
    model, x = known.random_linear(0, count=211)
    with jax.default_device(jax.devices("cpu")[0]):
        whole = run(MINIMAL, model, x)
        with compilations() as seen:
            direct = MINIMAL(model, x)
    assert not any(event["fun_name"] in PROGRAMS for event in seen)
    jax.tree.map(np.testing.assert_array_equal, direct, whole)


@pytest.mark.slow
def test_inputs_with_a_sharding_of_their_own():
    model, x = known.random_linear(0)
    placed = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P("d", None)))
    kernel, bias = model.args
    weights = jax.tree_util.Partial(model.func, jax.device_put(kernel, placed.sharding), bias)
    assert_real(MINIMAL(model, placed), model, x)
    assert_real(run(MINIMAL, weights, x), model, x)


@pytest.mark.slow
def test_a_direct_call_inside_a_transformation_that_does_not_reach_it():
    model = two_classes()
    within = jax.vmap(lambda budget: MINIMAL(model, X).distance[0] < budget)(np.float32([0.1, 0.3]))
    assert within.tolist() == [False, True]


@pytest.mark.slow
def test_old_programs_are_let_go(monkeypatch):
    monkeypatch.setattr(programs, "_compiled", functools.lru_cache(4)(programs._compiled.__wrapped__))
    model, alive = two_classes(), []
    for norm in ("l2", "l1", "linf"):
        cw.attacks.minimal(norm, passes=11)(model, X)
        gc.collect()  # A program may be in a cycle, and garbage from other tests could hide a leak.
        alive.append(len(jax.devices()[0].client.live_executables()))
    assert alive[2] <= alive[0]


def scarce(model, most_lanes):
    def refuse(lanes):
        if lanes > most_lanes:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    return observed(model, refuse)


@pytest.mark.parametrize("attack", [MINIMAL, cw.attacks.l2(search=cw.search.parallel(4, 3), restarts=2, steps=100)])
@pytest.mark.slow
def test_a_run_shrinks_when_memory_runs_out(attack):
    model, x = known.random_linear(0, count=7)
    result = run(attack, scarce(model, 5), x, chunk_size=4)
    assert_close_above(result.distance, known.exact_distances("l2", model, x), 0.02)


def test_a_model_too_large_for_one_input_says_so():
    with pytest.raises(MemoryError, match="even one input"):
        run(MINIMAL, scarce(two_classes(), 0), X, chunk_size=1)


@pytest.mark.slow
def test_a_memory_map_is_never_held_in_memory(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4096, 8192))
    x[:, :4] = X
    linear, attack = two_classes(), cw.baselines.deepfool()
    run(attack, lambda x: linear(x[:, :4]), x[:64], chunk_size=16)
    tracemalloc.start()
    result = run(attack, lambda x: linear(x[:, :4]), x, chunk_size=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * x.nbytes and isinstance(result.x, np.memmap)
    assert result.success.all() and linear(result.x[:, :4]).argmax(1).all()


@pytest.mark.parametrize(
    "error", [ValueError("RESOURCE_EXHAUSTED: Out of memory"), RuntimeError("can't allocate memory")]
)
@pytest.mark.slow
def test_memory_that_runs_out_later_is_freed_before_the_next_try(error, monkeypatch):
    (model, x), advance, held, slots = known.random_linear(0), programs.Programs.advance, [], []

    def failing_once(self, rows, steps):
        slots.append(self.layout.slots)
        if len(slots) == 2:
            held.append(weakref.ref(rows.clean.x))
            raise type(error)(*error.args)
        assert self.layout.slots == slots[0] or held[0]() is None
        return advance(self, rows, steps)

    monkeypatch.setattr(programs.Programs, "advance", failing_once)
    assert_real(run(MINIMAL, model, x), model, x)
    assert slots[-1] == slots[0] // 2


def test_each_input_has_one_clean_pass(monkeypatch):
    (model, x), clean_pass, counts = known.random_linear(0), programs.Programs.clean_pass, []
    monkeypatch.setattr(
        programs.Programs, "clean_pass", lambda *args: counts.append(int(args[2][0])) or clean_pass(*args)
    )
    run(MINIMAL, model, x)
    assert sum(counts) == len(x)
