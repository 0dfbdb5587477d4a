"""Images as uniform arrays, and folders of them with one subfolder for each class."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cw_jax.files.dataset import Dataset, require_room

SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".heic",
}
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")


def load_folder(folder: Path, count: int | None, size: int | None, class_names: Sequence[str] | None) -> Dataset:
    classes = {sub.name: _images_in(sub) for sub in sorted(folder.iterdir()) if sub.is_dir() and _visible(sub.name)}
    classes = {name: paths for name, paths in classes.items() if paths}
    if not classes:
        raise ValueError(f"{folder} has no subfolders of images. Put each class's images in a folder of its own.")
    indices = _class_indices(list(classes), class_names)
    # Taking the classes in turn keeps a short sample balanced.
    turns = itertools.zip_longest(*([(path, indices[name]) for path in paths] for name, paths in classes.items()))
    paths, labels = zip(*[entry for turn in turns for entry in turn if entry][:count], strict=True)
    names = [path.relative_to(folder).as_posix() for path in paths]
    return Dataset(stack(map(_read, paths), names, size), np.array(labels, np.int32), None, names)


def stack(images: Iterable[Image.Image], names: Sequence[str], size: int | None) -> np.ndarray:
    """uint8 NHWC, in one channel if every image is grey. With `size`, each is scaled and cropped to that square."""
    arrays: list[np.ndarray] = []
    for image, name in zip(images, names, strict=True):
        if image.mode.startswith("I"):
            image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
        image = image.convert("L") if image.mode in GREY_MODES else image.convert("RGBA").convert("RGB")
        width, height = (size, size) if size else image.size
        require_room((len(names), height, width, len(image.getbands())))
        if arrays and arrays[0].shape[:2] != (height, width):
            raise ValueError(
                f"{name} is {width}×{height} but {names[0]} is {arrays[0].shape[1]}×{arrays[0].shape[0]}. "
                "Give size, to scale and crop them all."
            )
        arrays.append(np.atleast_3d(np.asarray(ImageOps.fit(image, (size, size)) if size else image)))
    return np.stack(np.broadcast_arrays(*arrays))


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _images_in(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    return sorted(path for path in files if all(map(_visible, path.relative_to(folder).parts)))


def _class_indices(folders: list[str], class_names: Sequence[str] | None) -> dict[str, int]:
    def key(name: str) -> str:
        # macOS stores accents decomposed, and people vary case and spacing.
        return " ".join(unicodedata.normalize("NFKC", name).casefold().split())

    known, numbered = [key(name) for name in class_names or ()], all(re.fullmatch("[0-9]+", name) for name in folders)
    if numbered and not all(key(name) in known for name in folders):
        return {name: int(name) for name in folders}
    if class_names is None:
        raise ValueError(
            f"The folder names ({', '.join(folders[:3])}, ...) do not say which of the model's outputs each class is. "
            "Name the folders 0, 1, 2, ..., or give classes: the names in the order of the model's outputs."
        )
    for name in folders:
        if known.count(key(name)) != 1:
            raise ValueError(
                f"The folder {name!r} must appear once among the classes; it does {known.count(key(name))} times."
            )
    return {name: known.index(key(name)) for name in folders}
