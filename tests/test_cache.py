"""Compiled programs on disk. `again` stands for a new process."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.layout import Format, Layout

import cw_jax as cw
from cw_jax._jaxpr import portable
from cw_jax.execution import programs
from cw_jax.files import cache
from tests import known
from tests.known import X, assert_close_above, run, two_classes

ATTACK = cw.baselines.deepfool()
PROGRAMS = {"clean_pass", "initialize", "advance", "finish"}
SCRIPT = """
import sys, jax, numpy as np, cw_jax as cw
from tests.known import X, two_classes, compilations
before = dict(jax.config.values)
with compilations(cache_mb="1000") as seen:
    result = cw.run(cw.attacks.minimal(passes=50), two_classes(), X.repeat(int(sys.argv[1]), 0), progress=False)
assert np.allclose(result.distance, 0.2, 0.01) and jax.config.values == before and "matplotlib" not in sys.modules
print(sum("advance" in event["fun_name"] for event in seen))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER, str(tmp_path / "programs"))
    monkeypatch.delenv(cache.SIZE, raising=False)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    shared = jax.config.values["jax_compilation_cache_dir"]
    use_cache_of_jax(None)
    yield tmp_path / "programs"
    use_cache_of_jax(shared)


def use_cache_of_jax(folder):
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(folder)


def again(*args, **options):
    """The result, and the programs that were traced and that were compiled."""
    programs.forget()
    seen = {"jaxpr_trace_duration": set(), "backend_compile_duration": set()}

    def note(event, seconds, fun_name="", **_):
        seen.get(event.rpartition("/")[2], set()).add(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        return run(*args, **options), *(names & PROGRAMS for names in seen.values())
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_other_weights_and_counts_need_no_tracing():
    first, _, compiled = again(ATTACK, two_classes(), X)
    assert compiled == PROGRAMS
    assert_same(again(ATTACK, two_classes(), X)[0], first)
    result, traced, compiled = again(ATTACK, two_classes(bias=-5.0), X.repeat(11, 0))
    assert not traced and not compiled
    assert_close_above(result.distance, 0.1, 0.03)


OPTIONS = {
    "paper": (cw.attacks.linf(), {"levels": 255, "history": True}),
    "goal": (cw.attacks.minimal(passes=50), {"goal": cw.goals.top_k(1), "weights": np.arange(1, 5)}),
    "within": (cw.attacks.within("l2", 0.3), {"start": X + 0.1}),
    "mesh": (ATTACK, {"mesh": jax.make_mesh((1,), ("d",), devices=jax.devices()[:1])}),
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow
def test_a_loaded_program_gives_the_same_bits(name):
    attack, options = OPTIONS[name]
    (first, _, _), (second, _, compiled) = (again(attack, two_classes(), X, **options) for _ in range(2))
    assert first.success.all() and not compiled
    assert_same(first, second)


def with_tangent(forward, slope):
    function = jax.custom_jvp(forward)
    function.defjvps(lambda tangent, *_: slope * tangent)
    return function


DIFFERING = {
    "operation": lambda sign: lambda x: x ** (2 - sign),
    "custom_jvp": lambda sign: with_tangent(lambda x: x, sign),
    "custom_jvp of JAX's function": lambda sign: with_tangent(jax.nn.relu, sign),
    "custom_gradient": lambda sign: jax.custom_gradient(lambda x: (x, lambda gradient: (sign * gradient,))),
}


@pytest.mark.parametrize("name", known.quick(DIFFERING, "custom_gradient"))
def test_a_model_that_was_mended_is_not_served_its_old_program(name):
    for sign in (-1, 1):
        result = again(ATTACK, lambda x, layer=DIFFERING[name](sign): two_classes()(layer(x)), X)[0]  # noqa: B008
    assert_close_above(result.distance, 0.2, 0.03)


@pytest.mark.slow
def test_a_part_that_is_placed_apart_from_the_model():
    factor = jax.device_put(
        np.ones(2, np.float32), jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P())
    )
    attack = cw.attacks.minimal(passes=50, objective=lambda logits, goal: goal.shortfall(factor * logits))
    assert_close_above(again(attack, two_classes(), X)[0].distance, 0.2)


@pytest.mark.slow
def test_weights_in_a_layout_of_their_own():
    (weights, bias), device = two_classes().args, jax.sharding.SingleDeviceSharding(jax.devices()[0])
    weights = jax.device_put(weights, Format(Layout((1, 0)), device))
    assert_close_above(again(ATTACK, lambda x: x @ weights + bias, X)[0].distance, 0.2, 0.03)


@pytest.mark.slow
def test_a_loaded_program_calls_the_present_callback():
    def box(bias):
        return cw.models.black_box(lambda x: np.c_[0 * x[:, 0], x @ np.float32([4, 2, 2, 1]) + bias])

    attack = cw.attacks.minimal(passes=500)
    assert_close_above(again(attack, box(-5.5), X)[0].distance, 0.2, 0.1)
    result, _, compiled = again(attack, box(-5.0), X)
    assert not compiled
    assert_close_above(result.distance, 0.1, 0.1)


@pytest.mark.parametrize("change", ["source", "flags", "setting"])
@pytest.mark.slow
def test_another_release_or_setting_compiles_anew(change, monkeypatch):
    again(ATTACK, two_classes(), X)
    if change == "source":
        monkeypatch.setattr(portable, "SOURCE", "edited")
    if change == "flags":
        monkeypatch.setenv("LIBTPU_INIT_ARGS", "--other")
    with jax.threefry_partitionable(change != "setting"):
        assert again(ATTACK, two_classes(), X)[1] == PROGRAMS


def test_only_what_cannot_change_unseen_is_described():
    class Own(cw.Goal):
        pass

    for value in (Own, jnp.mean.__call__, known.linear, lambda: 0, object(), jax.extend.core.Primitive("add")):
        with pytest.raises(portable.NotPortable):
            portable.digest((1, value))
    assert len({portable.digest(value) for value in (1, 1.0, True, "1", (1,), np.float32(1))}) == 6


@pytest.mark.slow
def test_damaged_files_only_cost_time(folder):
    first = again(ATTACK, two_classes(), X)[0]
    paths, contents = zip(*((path, path.read_bytes()) for path in folder.iterdir()), strict=True)
    flipped = contents[2][:-9] + bytes([contents[2][-9] ^ 1]) + contents[2][-8:]
    for path, content in zip(paths, [b"", contents[1][:999], flipped, contents[0]], strict=True):
        path.write_bytes(content)
    result, traced, _ = again(ATTACK, two_classes(), X)
    assert traced == PROGRAMS
    assert_same(result, first)


@pytest.mark.slow
def test_a_whole_file_that_xla_refuses_only_costs_time(folder):
    first = again(ATTACK, two_classes(), X)[0]
    for path in folder.iterdir():
        cache.write(path.stem, cache.read(path.stem).partition(b"\n")[0] + b"\nno program")
    assert_same(again(ATTACK, two_classes(), X)[0], first)


@pytest.mark.slow
def test_a_program_from_the_cache_of_jax_is_not_saved_without_its_code(folder):
    use_cache_of_jax(str(folder.parent / "jax"))
    first = again(ATTACK, two_classes(), X)[0]
    for path in folder.iterdir():
        path.unlink()
    for _ in range(2):
        assert_same(again(ATTACK, two_classes(), X)[0], first)


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("in the way")
    cache.write("key", b"content")
    assert cache.read("key") is None and folder.read_text() == "in the way"


def test_the_least_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv(cache.SIZE, "0.0035")
    for age, key in enumerate("abc"):
        cache.write(key, os.urandom(1000))
        os.utime(folder / f"{key}{cache.SUFFIX}", (age, age))
    (folder / "notes.txt").write_bytes(bytes(9999))
    assert cache.read("a")
    cache.write("d", os.urandom(1000))
    cache.write("too large", os.urandom(9999))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


@pytest.mark.slow
def test_a_size_of_0_switches_it_off(folder, monkeypatch):
    monkeypatch.setenv(cache.SIZE, "0")
    assert again(ATTACK, two_classes(), X)[0].success.all() and not folder.exists()


@pytest.mark.parametrize("size", ["1 GB", "-1", "nan"])
def test_a_bad_size_names_its_variable(size, monkeypatch):
    monkeypatch.setenv(cache.SIZE, size)
    with pytest.raises(ValueError, match=cache.SIZE):
        again(ATTACK, two_classes(), X)


@pytest.mark.slow
def test_processes_share_it_at_the_same_time_and_later():
    def start(count):
        command = [sys.executable, "-c", SCRIPT, str(count)]
        return subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)

    together = [start(count) for count in (1, 2, 3)]
    assert "1\n" in [process.communicate()[0] for process in together]
    assert [process.returncode for process in together] == [0, 0, 0]
    assert start(7).communicate()[0] == "0\n"
