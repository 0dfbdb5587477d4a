"""Saved results, nets and images."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import cw_jax as cw
from cw_jax.core.record import describe
from tests.known import X, run, two_classes

ATTACK = cw.attacks.minimal("l2", passes=100)
T = two_classes()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_saved_result_comes_back_whole(dtype, tmp_path):
    result = run(ATTACK, T, X.astype(dtype), mask=[0, 1, 1, 1], confidence=0.1, key=jax.random.key(7))
    cw.save(tmp_path / "result", result)
    loaded = cw.load(tmp_path / "result")
    for saved, read in zip(jax.tree.leaves(result), jax.tree.leaves(loaded), strict=True):
        assert saved.dtype == read.dtype and np.array_equal(saved, read)
    record = loaded.record
    assert record.attack == "minimal('l2', passes=100)" and record.versions["jax"] == jax.__version__
    assert (record.key.tolist(), record.mask.tolist(), record.levels) == ([0, 7], [[False, True, True, True]], None)
    assert [path.name for path in tmp_path.iterdir()] == ["result"]


def test_format_version_1_opens():
    result = cw.load(Path(__file__).parent / "saved" / "version-1.npz")
    assert (result.norm, result.targeted, result.x.dtype, result.success.tolist()) == ("l2", True, np.uint8, [True])
    assert result.distance[0] == pytest.approx(np.linalg.norm(result.x - 128.0)) and result.record.high.max() == 255


def test_the_record_names_an_optimizers_settings():
    text = describe(cw.attacks.l2(optimizer=optax.adam(0.0123), objective=cw.objectives.f3))
    assert "0.0123" in text and "f3" in text and "0x" not in text


def test_broken_and_future_files_are_refused(tmp_path):
    path = tmp_path / "result.npz"
    cw.save(path, run(ATTACK, T, X))
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match="not a whole"):
        cw.load(path)
    np.savez(path, header=np.array({"pickled": 1}))
    with pytest.raises(ValueError, match="not a whole"):
        cw.load(path)
    np.savez(path, header=json.dumps({"format_version": 99}))
    with pytest.raises(NotImplementedError, match="Upgrade"):
        cw.load(path)


@pytest.mark.slow
def test_images_are_saved_only_from_a_lattice(tmp_path):
    x = np.full((1, 2, 2, 1), 128 / 255, np.float32)
    with pytest.raises(ValueError, match="levels=256"):
        cw.save_images(tmp_path, run(ATTACK, T, x))
    (path,) = cw.save_images(tmp_path, run(ATTACK, T, x, levels=256))
    assert T(np.asarray(Image.open(path))[None] / 255).argmax() == 1


@pytest.mark.slow
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, mnist):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    result = run(ATTACK, T, np.full((1, 2, 2, 1), 128 / 255, np.float32), levels=256)
    cw.save("~/result.npz", result)
    cw.zoo.save("~/net.npz", mnist)
    assert cw.save_images("~/images", result) == [home / "images" / "00000.png"]
    with pytest.raises(FileExistsError):
        cw.save_images("~/images", result)
    assert np.array_equal(cw.zoo.load("~/net.npz").conv1.kernel[...], mnist.conv1.kernel[...])
    assert sorted(path.name for path in home.iterdir()) == ["images", "net.npz", "result.npz"]
    cw.save("~draft.npz", result)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "~draft.npz"]


def test_format_version_2_opens():
    result = cw.load(Path(__file__).parent / "saved" / "version-2" / "folder" / "linf.npz")
    assert result.norm == "linf" and result.success.any() and np.isfinite(result.allowance).all()
    assert result.record.device != "unknown" and result.record.framework == ""
