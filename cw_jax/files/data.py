"""Loading labelled inputs from an .npz file, a folder of images, or TensorFlow Datasets."""

import math
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs
from PIL import Image

from cw_jax.core.arguments import require_count
from cw_jax.files import images
from cw_jax.files.dataset import Dataset, require_room


def load_data(
    source: str | os.PathLike[str],
    *,
    split: str = "test",
    count: int | None = None,
    size: int | None = None,
    classes: Sequence[str] | str | os.PathLike[str] | None = None,
) -> Dataset:
    """Read a data set.

    Args:
        source: An .npz file, a folder with one subfolder of images for each class, or a TensorFlow Datasets name.
        split: Of a TensorFlow Dataset, or of an .npz with arrays such as x_test and y_test.
        count: Take only this many inputs.
        size: Scale and centre-crop the images of a folder or TensorFlow Dataset to this square.
        classes: Class names in the order of the model's outputs, or a UTF-8 text file with one on each line.
    """
    for name, value in (("count", count), ("size", size)):
        if value is not None:
            require_count(name, value)
    names = _read_classes(Path(classes)) if isinstance(classes, str | os.PathLike) else classes and list(classes)
    path = Path(source).expanduser()
    if path.is_dir():
        data = images.load_folder(path, count, size, names)
    elif path.is_file():
        if size is not None:
            raise ValueError("size applies to image folders and TensorFlow Datasets; arrays are used as they are.")
        data = _load_npz(path, split, count)
    elif isinstance(source, os.PathLike) or path.suffix.lower() == ".npz" or source.startswith((".", "~", "/")):
        raise FileNotFoundError(f"There is no file or folder {source}.")
    else:
        data = _load_tfds(source, split, count, size)
    return data._replace(class_names=list(names)) if names else data


def _read_classes(path: Path) -> list[str]:
    try:
        names = [line.strip() for line in path.read_text("utf-8-sig").rstrip().splitlines()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not names or "" in names:
        raise ValueError(f"Line {[*names, ''].index('') + 1} of {path} is empty, but each line names the next class.")
    return names


def _load_npz(path: Path, split: str, count: int | None) -> Dataset:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole .npz file.") from error
    with archive:
        stored = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

        def read(*stems: str) -> np.ndarray:
            names = [name for stem in stems for name in (f"{stem}_{split}", f"{split}_{stem}")] + list(stems)
            if not (found := [stored[name] for name in names if name in stored]):
                raise ValueError(f"{path} holds {', '.join(stored)}, but none of {', '.join(names)}.")
            return _first_rows(archive, found[0], count)

        x, labels = read("x", "images"), read("y", "labels")
    if len(x) != len(labels):
        raise ValueError(f"{path} has {len(x)} inputs but {len(labels)} labels.")
    return Dataset(x, labels)


def _first_rows(archive: zipfile.ZipFile, name: str, count: int | None) -> np.ndarray:
    """Reads the header first, so that the size is checked before anything is allocated."""
    with archive.open(name) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, column_major, dtype = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )(file)
        if dtype.hasobject or not shape:
            raise ValueError(f"{name} in {archive.filename} must be an array of numbers with one row for each input.")
        shape = shape if column_major else (min(shape[0], count or shape[0]), *shape[1:])
        require_room(shape)
        values = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype)
        return values.reshape(shape, order="F" if column_major else "C")[:count].astype(dtype.newbyteorder("="))


def _load_tfds(name: str, split: str, count: int | None, size: int | None) -> Dataset:
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ImportError(
            f"{name!r} is no file or folder. To load it from TensorFlow Datasets, install cw_jax's tfds extra."
        ) from error
    # Our own folder, because TFDS refuses one that already holds the data set as TFRecords.
    folder = os.environ.get("CW_JAX_DATA_DIR") or platformdirs.user_cache_path("cw_jax") / "tfds"
    try:
        builder = tfds.builder(name, data_dir=folder, file_format="array_record")
    except tfds.core.registered.DatasetNotFoundError as error:
        raise ValueError(f"{name!r} is no file, folder or TensorFlow Dataset.") from error
    if not builder.info.supervised_keys:
        raise ValueError(f"The TensorFlow Dataset {name!r} does not say which features are input and label.")
    builder.download_and_prepare()
    source, (input_key, label_key) = builder.as_data_source(split), builder.info.supervised_keys
    rows = range(len(source))[:count]
    names = [f"{split}[{row}]" for row in rows]
    labels: list[int] = []

    def read(row: int) -> np.ndarray:
        example = source[row]
        labels.append(example[label_key])
        return example[input_key]

    if isinstance(builder.info.features[input_key], tfds.features.Image):
        pictures = (Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array) for array in map(read, rows))
        x = images.stack(pictures, names, size)
    else:
        require_room((len(rows), *np.shape(source[0][input_key])))
        x = np.stack(list(map(read, rows)))
    return Dataset(x, np.array(labels, np.int32), getattr(builder.info.features[label_key], "names", None), names)
