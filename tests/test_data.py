"""`cw.load_data`: folders, class names, image modes, .npz files and TensorFlow Datasets."""

import json
import struct
import sys
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

import cw_jax as cw
from cw_jax.files import npz

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11
INK = GREY > 100


def make_folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        Image.fromarray(GREY).save(root / name / "a.png")
    return root


def load_images(root, images, **options):
    (root / "0").mkdir(exist_ok=True)
    for name, image in images.items():
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(root / "0" / name, **options)
    return cw.load_data(root).x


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

    with pytest.warns(UserWarning, match=r"Skipped 1 file in .*notes.txt"):
        data = cw.load_data(tmp_path / "data", classes=tmp_path / "classes.txt")
    (cafe / "notes.txt").unlink()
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


def test_every_format_is_read_and_the_rest_is_reported_once(tmp_path):
    root = make_folders(tmp_path / "data", "0")
    for name in ("b.jp2", "c.tga", "d.pcx"):
        Image.fromarray(GREY).save(root / "0" / name)
    Image.fromarray(GREY).save(root / "0" / "e", "png")
    (root / "0" / "f").symlink_to(make_folders(tmp_path, "elsewhere") / "elsewhere")
    (root / "0" / "loop").symlink_to(root)
    Image.fromarray(INK).save(root / "0" / "g.pbm")
    (root / "0" / "gone.png").symlink_to(tmp_path / "nowhere")
    Image.fromarray(GREY).save(root / "loose.png")
    for name in ("0/h.h5", "0/i.heic", "0/desktop.ini", "0/.DS_Store", "README.md"):
        (root / name).write_text("no image")
    with pytest.warns(UserWarning, match=r"Skipped 4 files .*gone.png \(a broken link\), 0/h.h5") as caught:
        data = cw.load_data(root)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert np.array_equal(data.x[..., 0], [GREY] * 6 + [255 * INK])


@pytest.mark.parametrize(
    "classes",
    [
        {"cat": 1, "dog": 0},
        {"cat": np.int64(1), "dog": np.int64(0)},
        {"cat": "1", "dog": "0"},
        {1: "cat", 0: "dog"},
        {"1": "cat", "0": "dog"},
        {"1": ["n02123045", "cat"], "0": ["n02084071", "dog"]},
        ("dog", "cat"),
        np.array(["dog", "cat"]),
        np.array([b"dog", b"cat"]),
        ["1 cat", "0 dog"],
    ],
    ids=str,
)
def test_classes_as_python_values(classes, tmp_path):
    data = cw.load_data(make_folders(tmp_path, "cat", "dog"), classes=classes)
    assert data.labels.tolist() == [1, 0] and data.class_names == ["dog", "cat"]


WORDNET = "n01440764 tench, Tinca tinca\nn01443537 goldfish, Carassius auratus\n"
FISH = ["tench, Tinca tinca", "goldfish, Carassius auratus"]


@pytest.mark.parametrize(
    "text, folders, labels, names",
    [
        (WORDNET, ["n01443537"], [1], FISH),
        (WORDNET, ["goldfish", "tinca_tinca"], [1, 0], FISH),
        (WORDNET, ["1"], [1], FISH),
        ("1 cat\n\n0 dog", ["cat", "dog"], [1, 0], ["dog", "cat"]),
        ("1: cat\n0: dog", ["00", "01"], [0, 1], ["dog", "cat"]),
        ("0\tdog\n1\tcat", ["cat"], [1], ["dog", "cat"]),
        ('index,name\n1,cat\n0,"dog"', ["cat", "dog"], [1, 0], ["dog", "cat"]),
        ("1. dog\n2. cat", ["1", "2"], [0, 1], ["dog", "cat"]),
        ("2 stars\n1 star", ["1 star", "2 stars"], [1, 0], ["2 stars", "1 star"]),
        ("50 km\n30 km", ["30_km"], [1], ["50 km", "30 km"]),
        ("7\n3", ["3", "7"], [1, 0], ["7", "3"]),
        ("a\nA", ["A"], [1], ["a", "A"]),
        ("crane, hoist\ncrane", ["crane"], [1], ["crane, hoist", "crane"]),
    ],
)
def test_classes_as_lines(text, folders, labels, names, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    data = cw.load_data(make_folders(tmp_path, *folders), classes=tmp_path / "classes.txt")
    assert (data.labels.tolist(), data.class_names) == (labels, names)


def test_classes_from_a_hugging_face_config_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(make_folders(tmp_path, "10", "2")))
    (tmp_path / "config.json").write_text(json.dumps({"depth": 3, "id2label": {"1": "2", "0": "10"}}))
    assert cw.load_data("~", classes="~/config.json").labels.tolist() == [0, 1]


def test_numbers_as_names_in_a_dict(tmp_path):
    root = make_folders(tmp_path, "0", "1", "2")
    assert cw.load_data(root, classes={"0": 1, "1": 2, "2": 0}).labels.tolist() == [1, 2, 0]
    with pytest.raises(ValueError, match="Either the keys or the values"):
        cw.load_data(root, classes={0: 1, 1: 2, 2: 0})
    with pytest.raises(ValueError, match="has a class 2"):
        cw.load_data(root, classes=["cat", "dog"])


@pytest.mark.parametrize(
    "classes, message",
    [
        ({"cat": 1, "dog": 2}, "each of 0 to 1"),
        ({"cat", "dog"}, "in the order"),
        (np.array([["cat", "dog"]]), "flat list"),
        ([], "empty"),
        (["cat", "dogs"], "closest is 'dogs'"),
        (["cat", "dog", "cat"], "must appear once"),
        (["cat, dog"], "both match"),
        (["cat, 1", "dog, 0"], "not among"),
        (["0, cat", "2, dog"], "no number left out"),
    ],
)
def test_unclear_classes_are_refused(classes, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        cw.load_data(make_folders(tmp_path, "cat", "dog"), classes=classes)


def test_deep_images_on_their_full_range_are_read(tmp_path):
    wide, dark = GREY.astype(np.uint16) * 257, GREY // 20
    images = {"a.tif": GREY / np.float32(255), "b.tif": wide.astype(np.int32), "c.pgm": wide, "d.png": wide}
    x = load_images(tmp_path, images | {"e.png": dark.astype(np.uint16) * 257})
    assert np.array_equal(x[..., 0], [GREY] * 4 + [dark])


@pytest.mark.parametrize(
    "name, values, options, mode",
    [
        ("a.png", GREY.astype(np.uint16) * 16, {}, "I;16"),
        ("a.png", GREY.astype(np.uint16) * 64, {}, "I;16"),
        ("a.tif", GREY.astype(np.float32), {}, "F"),
        ("a.tif", np.where(INK, 1, np.nan).astype(np.float32), {}, "F"),
        ("a.tif", GREY.astype(np.int32), {}, "I"),
        ("a.tif", GREY.astype(np.int32) << 20, {}, "I"),
        ("a.tif", GREY.astype(np.int32) * 257 - 32768, {}, "I"),
        ("a.tif", GREY, {"tiffinfo": {339: 2}}, "L with signed"),
    ],
)
def test_an_unknown_range_is_refused_by_its_mode(name, values, options, mode, tmp_path):
    with pytest.raises(ValueError, match=f"mode (is )?{mode}[ ,]") as error:
        load_images(tmp_path, {name: values}, **options)
    assert name in str(error.value)


def test_16_bit_colour_needs_its_full_range(tmp_path):
    def write(scale):  # Pillow cannot write such a PNG.
        rows = b"".join(b"\0" + (row.repeat(3) * np.uint16(scale)).astype(">u2").tobytes() for row in GREY)
        chunks = b"IHDR" + struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
        parts = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
        (tmp_path / "0" / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))

    make_folders(tmp_path, "0")
    write(257)
    assert np.all(cw.load_data(tmp_path).x == GREY[..., None])
    write(16)
    with pytest.raises(ValueError, match="mode RGB;16B"):
        cw.load_data(tmp_path)


def test_ink_on_a_transparent_ground_stays_visible(tmp_path):
    palette = Image.fromarray(np.uint8(INK)).convert("P")
    palette.putpalette([0] * 6)
    palette.info["transparency"] = 0
    black, white = np.zeros_like(GREY), np.full_like(GREY, 255)
    x = load_images(tmp_path, {"a.png": np.dstack([black, GREY]), "b.png": np.dstack([white, GREY]), "c.png": palette})
    assert np.array_equal(x[..., 0], [255 - GREY, GREY, 255 * ~INK]) and x.shape[-1] == 1
    x = load_images(tmp_path, {"d.png": np.dstack([black, black, black, GREY])})
    assert np.all(x[-1] == 255 - GREY[..., None])


def test_grey_pictures_have_one_channel_in_any_format(tmp_path):
    palette = Image.fromarray(GREY).convert("P")
    load_images(tmp_path, {"a.png": palette, "b.gif": palette, "c.webp": GREY}, lossless=True)
    x = load_images(tmp_path, {"d.webp": GREY}, quality=100)
    assert x.shape == (4, 4, 6, 1) and np.all(x[:3, ..., 0] == GREY) and np.abs(x[3, ..., 0] - 1.0 * GREY).max() < 4
    x = load_images(tmp_path, {"e.gif": Image.new("RGB", (6, 4), "red")})
    assert x[-1, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("has_tfds", [False, True])
def test_a_mistyped_path_is_named_with_its_near_match(has_tfds, tmp_path, monkeypatch):
    if has_tfds:
        pytest.importorskip("tensorflow_datasets")
    else:
        monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    monkeypatch.chdir(make_folders(tmp_path, "photos/test"))
    for typed, meant in (("photso", "photos"), ("photos/tset", "photos/test"), ("./Photo/test", "photos/test")):
        with pytest.raises(FileNotFoundError, match=f"no such file or folder. Did you mean {meant}\\?"):
            cw.load_data(typed)
    with pytest.raises(FileNotFoundError, match="^my data: no such file or folder.$"):
        cw.load_data("my data")


def test_npz_files(tmp_path):
    x, path = np.arange(24.0).reshape(6, 4), tmp_path / "data.npz"
    np.savez_compressed(path, x_train=0 * x, x_test=np.asfortranarray(x), y_test=np.arange(6, dtype=">i4"))
    data = cw.load_data(path, count=2)
    assert np.array_equal(data.x, x[:2]) and data.labels.tolist() == [0, 1]
    for arrays, message in (
        ({"a": x}, "none of"),
        ({"x": x, "y": [0]}, "6 inputs but 1"),
        ({"x": np.array([{}]), "y": [0]}, "numbers"),
    ):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            cw.load_data(path, count=1)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole"):
        cw.load_data(path)


def test_a_split_must_exist(tmp_path):
    x, path = np.zeros((2, 4)), tmp_path / "data.npz"
    np.savez(path, x=x, y=[0, 1], x_val=x, Train_Images=x, train_labels=[1, 1])
    assert cw.load_data(path).labels.tolist() == [0, 1] and cw.load_data(path, split="Train").labels.tolist() == [1, 1]
    for split in ("holdout", "val"):
        with pytest.raises(ValueError, match=f"lacks the split '{split}'"):
            cw.load_data(path, split=split)
    with pytest.raises(ValueError, match="no splits"):
        cw.load_data(make_folders(tmp_path, "0"), split="train")


SORTED = np.repeat(np.arange(10), 100)
SHUFFLED = np.random.default_rng(0).permutation(SORTED)


@pytest.mark.parametrize(
    "labels",
    [
        SORTED,
        SORTED[::-1],
        SORTED * 7 % 10,
        SORTED[:, None],
        np.eye(10)[SORTED],
        np.tile(SORTED[::2], 2),
        np.concatenate([SHUFFLED[SHUFFLED < 5], SHUFFLED[SHUFFLED >= 5]]),
    ],
    ids=["ascending", "descending", "grouped", "column", "one-hot", "joined", "halves"],
)
def test_a_count_from_an_ordered_file_has_every_class(labels, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "BLOCK_VALUES", 64)
    np.savez_compressed(tmp_path / "data.npz", x=np.arange(1000)[:, None], y=labels)
    data = cw.load_data(tmp_path / "data.npz", count=200)
    rows = data.x[:, 0]
    assert np.unique(data.labels, axis=0, return_counts=True)[1].tolist() == [20] * 10 and len(set(rows)) == 200
    assert np.array_equal(data.labels, labels[rows]) and data.names == [f"x[{row}]" for row in rows]
    assert cw.load_data(tmp_path / "data.npz", count=200).names == data.names


def test_a_sample_keeps_the_classes_shares_and_the_rarest_class(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros((1001, 1)), y=np.repeat([0, 1, 2], [800, 200, 1]))
    assert np.bincount(cw.load_data(tmp_path / "data.npz", count=51).labels).tolist() == [40, 10, 1]


@pytest.mark.parametrize("labels", [cw.zoo.digits()[1], SHUFFLED == 0, np.arange(1000) % 10, np.arange(1000)])
def test_a_count_from_a_mixed_file_is_its_first_rows(labels, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(1000), y=labels)
    for count in (1, 8, 100, 5000):
        assert cw.load_data(tmp_path / "data.npz", count=count).x.tolist() == list(range(1000))[:count]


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
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _split_generators(self, manager):
            return {"test": self._generate_examples()}

        def _generate_examples(self):
            for index in range(6):
                yield index, {"image": Image.new("L", (3, 3), 200 * (index // 3)), "label": index // 3}

    monkeypatch.setenv("CW_JAX_DATA_DIR", str(tmp_path))
    data = cw.load_data("tiny_shades", count=2)
    assert data.x.shape == (2, 3, 3, 1) and data.class_names == ["dark", "light"]
    assert np.array_equal(data.x[:, 0, 0, 0], 200 * data.labels) and data.labels.tolist() == [0, 1]
    assert cw.load_data("tiny_shades", count=2, classes={"dark": 1, "light": 0}).labels.tolist() == [1, 0]
    assert cw.load_data("tiny_shades", count=2, classes=["dark", "pale"]).labels.tolist() == [0, 1]
    with pytest.raises(ValueError, match="'light' is not among"):
        cw.load_data("tiny_shades", classes=["pale", "dark"])
    with pytest.raises(ValueError, match="val"):
        cw.load_data("tiny_shades", split="val")
