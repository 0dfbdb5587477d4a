"""Saved results, data sets, and the command line."""

import json
import unicodedata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import cw_jax as cw
from cw_jax import cli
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


def test_images_are_saved_only_from_a_lattice(tmp_path):
    x = np.full((1, 2, 2, 1), 128 / 255, np.float32)
    with pytest.raises(ValueError, match="levels=256"):
        cw.save_images(tmp_path, run(ATTACK, T, x))
    (path,) = cw.save_images(tmp_path, run(ATTACK, T, x, levels=256))
    assert T(np.asarray(Image.open(path))[None] / 255).argmax() == 1


def test_a_folder_as_people_keep_it(tmp_path):
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    picture, cafe = Image.fromarray(grey), tmp_path / "data" / unicodedata.normalize("NFD", "Café")
    for folder in (cafe, cafe / ".ipynb_checkpoints", tmp_path / "data" / "猫", tmp_path / "data" / "empty"):
        folder.mkdir(parents=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.save(cafe / "a.PNG")
    picture.convert("RGBA").save(cafe / "b.png")
    picture.convert("P").save(cafe / "c.gif")
    picture.rotate(90, expand=True).save(cafe / "d.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "data" / "猫" / "é.png")
    for stray in ("Thumbs.db", "._a.png", "notes.txt", ".ipynb_checkpoints/a.png"):
        (cafe / stray).write_text("no image")
    (tmp_path / "classes.txt").write_bytes("\ufeff猫\r\ndog \r\ncafé\r\n\r\n".encode())

    data = cw.load_data(tmp_path / "data", classes=tmp_path / "classes.txt")
    assert data.labels.tolist() == [2, 0, 2, 2, 2] and data.class_names == ["猫", "dog", "café"]
    assert data.x.shape == (5, 4, 6, 3) and np.all(data.x == grey[..., None])
    with pytest.raises(ValueError, match="do not say which"):
        cw.load_data(tmp_path / "data")
    picture.resize((9, 9)).save(cafe / "e.JPG")
    with pytest.raises(ValueError, match="e.JPG is 9×9"):
        cw.load_data(tmp_path / "data", classes=data.class_names)
    assert cw.load_data(tmp_path / "data", classes=data.class_names, size=3).x.shape == (6, 3, 3, 3)
    (cafe / "f.png").write_text("no image")
    with pytest.raises(ValueError, match="f.png"):
        cw.load_data(tmp_path / "data", classes=data.class_names, size=3)


def test_numbered_folders_are_class_indices(tmp_path):
    for name in ("10", "2"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name / "a.png")
    data = cw.load_data(tmp_path)
    assert data.labels.tolist() == [10, 2] and data.x.shape == (2, 2, 2, 1)


def test_npz_files(tmp_path):
    x, path = np.arange(24.0).reshape(6, 4), tmp_path / "data.npz"
    np.savez_compressed(path, x_train=0 * x, x_test=np.asfortranarray(x), y_test=np.arange(6, dtype=">i4"))
    data = cw.load_data(path, count=2)
    assert np.array_equal(data.x, x[:2]) and data.labels.tolist() == [0, 1]
    for arrays, message in (
        ({"a": x}, "none of"),
        ({"x": x, "y": [0]}, "6 inputs but 1"),
        ({"x": np.array([{}])}, "numbers"),
    ):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            cw.load_data(path)


def test_tensorflow_datasets_through_the_real_loader(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    pytest.importorskip("array_record")

    class TinyShades(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(3, 3, 1)),
                "label": tfds.features.ClassLabel(names=["dark", "light"]),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
            )

        def _split_generators(self, manager):
            return {"test": self._generate_examples()}

        def _generate_examples(self):
            for index in range(6):
                yield index, {"image": Image.new("L", (3, 3), 200 * (index % 2)), "label": index % 2}

    monkeypatch.setenv("CW_JAX_DATA_DIR", str(tmp_path))
    data = cw.load_data("tiny_shades", count=5)
    assert data.x.shape == (5, 3, 3, 1) and data.class_names == ["dark", "light"]
    assert np.array_equal(data.x[:, 0, 0, 0], 200 * data.labels)


def test_the_command_evaluates_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    np.savez("data.npz", x=np.uint8([[128] * 4, [250] * 4]), y=[0, 1])
    command = [
        "evaluate",
        "--model",
        "tests.known:two_classes",
        "--data",
        "data.npz",
        "--norm",
        "linf",
        "--passes",
        "100",
        "--out",
        "report",
        "--quiet",
    ]
    assert cli.main(command) == 0
    assert cw.load("report/linf.npz").distance[0] == pytest.approx(28 / 255)
    assert cli.main([*command, "--overwrite", "--attack", "deepfool"]) == 0
    assert "DeepFool" in cw.load("report/l2.npz").record.attack
    capsys.readouterr()
    for change, message in (
        ([], "exists"),
        (["--overwrite", "--data", "gone.npz"], "gone.npz"),
        (["--overwrite", "--model", "x"], "my_module:build"),
    ):
        assert cli.main(command + change) == 1
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1


def test_the_bare_command_attacks_the_bundled_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "DEMO_DIGITS", 8)
    Path("cw-jax.png").write_text("mine")
    assert cli.main([]) == 0
    assert "Success 100%" in capsys.readouterr().out
    assert Image.open("cw-jax-2.png").width > 500 and Path("cw-jax.png").read_text() == "mine"
