"""Stopping and resuming, and the files of earlier releases."""

import shutil
import signal
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import cw_jax as cw
from cw_jax.files import atomic
from tests import known
from tests.known import X, assert_close_above, assert_real, compilations, observed, quick, run, two_classes
from tests.scenarios import MINIMAL, launch

VERSION_1 = Path(__file__).parent / "saved" / "version-1"
SAVED_X, SAVED_LABELS = np.repeat(np.float32([[0.5], [0.4], [0.3], [0.9]]), 4, 1), [0, 0, 0, 1]


@pytest.mark.slow
def test_a_run_continues_to_the_same_result_after_a_kill_and_ctrl_c(tmp_path):
    folder, whole = tmp_path / "checkpoint", launch("long_run", tmp_path / "other", tmp_path / "whole.npz")
    for number in (signal.SIGKILL, signal.SIGINT):
        before = len(list(folder.glob("rows-*")))
        process = launch("long_run", folder, tmp_path / "part.npz")
        while len(list(folder.glob("rows-*"))) < before + 2 and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(number)
        assert process.wait() == -number
    assert 0 < len(cw.load(tmp_path / "part.npz").x) < 96
    truncated = min(folder.glob("rows-*"))
    truncated.write_bytes(truncated.read_bytes()[:-200])
    assert launch("long_run", folder, tmp_path / "resumed.npz").wait() == 0 and whole.wait() == 0
    jax.tree.map(np.testing.assert_array_equal, cw.load(tmp_path / "resumed.npz"), cw.load(tmp_path / "whole.npz"))


@pytest.mark.slow
def test_a_checkpoint_tells_apart_defences_that_agree_on_the_inputs(tmp_path):
    def defended(threshold):
        return cw.models.guarded(two_classes(), jax.jit(lambda x, logits: abs(logits[:, 1]) - threshold))

    run(MINIMAL, defended(0.1), X, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its model"):
        run(MINIMAL, defended(0.6), X, checkpoint=tmp_path)


@pytest.mark.slow
def test_a_finished_checkpoint_costs_no_search(tmp_path):
    (linear, x), batches = known.random_linear(0), []
    model = observed(linear, batches.append)
    first, spent = run(MINIMAL, model, x.astype(np.float64), checkpoint=tmp_path), sum(batches)
    again = run(MINIMAL, model, x.astype(np.float64), checkpoint=tmp_path)
    assert sum(batches) < 1.1 * spent
    jax.tree.map(np.testing.assert_array_equal, first, again)
    assert_real(cw.load(min(tmp_path.iterdir())), linear, x.astype(np.float64))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": two_classes(bias=-5.5001)}, "model"),
        ({"x": X + 1e-6}, "data"),
        ({"labels": [0]}, "data"),
        ({"confidence": 0.1}, "settings"),
        ({"bounds": (0, 2)}, "settings"),
        ({"key": jax.random.key(1)}, "settings"),
        ({"attack": cw.attacks.l2(optimizer=optax.adam(0.02))}, "settings"),
        ({"attack": cw.attacks.l2(optimizer=optax.adam(0.01), steps=201)}, "settings"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_kept(change, named, tmp_path):
    call = {"attack": cw.attacks.l2(optimizer=optax.adam(0.01)), "model": two_classes(), "x": X, "checkpoint": tmp_path}
    run(**call)
    saved = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"differs in its {named}\\."):
        run(**call | change)
    assert saved == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_folder_that_cannot_be_written_is_found_first(tmp_path):
    (tmp_path / "file").touch()
    with compilations() as seen, pytest.raises(OSError, match="Cannot write"):
        run(cw.attacks.minimal(passes=7), two_classes(), X, checkpoint=tmp_path / "file" / "checkpoint")
    assert not any("advance" in str(entry) for entry in seen)


def test_results_outlive_a_write_that_fails(tmp_path, monkeypatch):
    def full_disk(path, **arrays):
        raise OSError("No space left on device")

    monkeypatch.setattr(atomic, "write_arrays", full_disk)
    with pytest.warns(UserWarning, match="No space left"):
        assert_close_above(run(MINIMAL, two_classes(), X, checkpoint=tmp_path).distance, 0.2)


def test_a_second_run_in_one_folder_is_refused(tmp_path, monkeypatch):
    def start_another(path, content, write=atomic.write):
        if "rows" in Path(path).name:
            with pytest.raises(ValueError, match="Another run"):
                run(MINIMAL, two_classes(), X - 0.1, checkpoint=tmp_path)
        write(path, content)

    monkeypatch.setattr(atomic, "write", start_another)
    first = run(MINIMAL, two_classes(), X, checkpoint=tmp_path)
    assert np.array_equal(cw.load(*tmp_path.iterdir()).x, first.x)


def test_a_surrogate_has_a_checkpoint_of_its_own(tmp_path):
    settings = {"passes": 100, "surrogate": two_classes(bias=-6), "checkpoint": tmp_path, "progress": False}
    first, again = (cw.evaluate(two_classes(), X, [0], "l2", **settings) for _ in range(2))
    assert_close_above(first.distances["l2"], 0.2)
    assert first.distances["l2"] == again.distances["l2"]


@pytest.mark.parametrize("name", quick(["minimal", "l2", "linf", "l0", "fgs"], "minimal", "l2"))
def test_a_version_1_checkpoint_resumes(name, tmp_path):
    folder = shutil.copytree(VERSION_1 / "checkpoints" / name, tmp_path / name)
    saved = cw.load(folder / "rows-000000000.npz")
    if name in known.PAPER and saved.record.versions["jax"] != jax.__version__:
        pytest.skip("Another JAX traces the attack's parts in another way.")
    (folder / "rows-000000002.npz").unlink()
    attack = MINIMAL if name == "minimal" else known.ALL[name]
    with pytest.raises(ValueError, match="differs in its model"):
        run(attack, two_classes(bias=-5.7), SAVED_X, SAVED_LABELS, checkpoint=folder)
    result = run(attack, two_classes(), SAVED_X, SAVED_LABELS, checkpoint=folder)
    assert_real(result, two_classes(), SAVED_X)
    assert np.array_equal(result.x[:2], saved.x) and np.isnan(result.allowance).tolist() == [True, True, False, False]


def test_a_success_from_another_release_is_judged_again(tmp_path):
    folder, moved = shutil.copytree(VERSION_1 / "checkpoints" / "minimal", tmp_path / "old"), two_classes(bias=-5.505)
    assert_real(run(MINIMAL, moved, SAVED_X, SAVED_LABELS, checkpoint=folder), moved, SAVED_X)


def test_a_version_1_evaluation_resumes_and_its_report_opens(tmp_path):
    folder = shutil.copytree(VERSION_1 / "checkpoints" / "evaluate", tmp_path / "old")
    before = set(folder.iterdir())
    cw.evaluate(two_classes(), SAVED_X, SAVED_LABELS, "l2", passes=100, checkpoint=folder, progress=False)
    assert len(set(folder.iterdir()) - before) <= 1, "only a check runs again"
    report = cw.load(VERSION_1 / "report" / "l2.npz")
    assert_close_above(report.distance, known.exact_distances("l2", two_classes(), SAVED_X))
    assert report.record.device == "unknown"
    cw.save(tmp_path / "again.npz", report)
    assert np.array_equal(cw.load(tmp_path / "again.npz").x, report.x)


def test_a_version_1_net_opens():
    net = cw.zoo.load(VERSION_1 / "net.npz")
    with np.load(VERSION_1 / "net.npz") as file:
        assert np.array_equal(net.dense1.kernel[...], file["dense1/kernel"])
    assert net(np.zeros((1, 16, 16, 1))).shape == (1, 10)
