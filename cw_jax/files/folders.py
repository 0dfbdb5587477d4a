"""Folders of images, with one subfolder for each class."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cw_jax.files import images
from cw_jax.files.classes import Classes, ClassesLike, class_indices
from cw_jax.files.dataset import Dataset

SYSTEM_FILES = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r")
NAMES_IN_WARNING = 3


def load_folder(folder: Path, count: int | None, size: int | None, given: ClassesLike | None) -> Dataset:
    by_class = _images_by_class(folder)
    if not by_class:
        raise ValueError(f"{folder} has no subfolders of images. Put each class's images in a folder of its own.")
    classes = None if given is None else Classes(given, list(by_class))
    labelled = (
        [(path, label) for path in paths]
        for paths, label in zip(by_class.values(), class_indices(list(by_class), classes), strict=True)
    )
    # Taking the classes in turn keeps a short sample balanced.
    turns = itertools.zip_longest(*labelled)
    paths, labels = zip(*[entry for turn in turns for entry in turn if entry][:count], strict=True)
    names = [path.relative_to(folder).as_posix() for path in paths]
    x = images.stack(map(images.read, paths), names, size)
    return Dataset(x, np.array(labels, np.int32), classes.names if classes else None, names)


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    by_class: dict[str, list[Path]] = {}
    skipped = []
    for path in _files_in(folder):
        name, is_image = path.relative_to(folder), images.is_image(path)
        if len(name.parts) > 1 and is_image:
            by_class.setdefault(name.parts[0], []).append(path)
        elif not path.exists():
            skipped.append(f"{name.as_posix()} (a broken link)")
        elif len(name.parts) > 1:
            skipped.append(f"{name.as_posix()} (not an image that Pillow reads)")
        elif is_image:  # Other files beside the class folders, such as a README, are expected.
            skipped.append(f"{name} (in no class's folder)")
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped)} file{'s' * (len(skipped) > 1)} in {folder}: "
            f"{', '.join(skipped[:NAMES_IN_WARNING])}{', ...' if len(skipped) > NAMES_IN_WARNING else '.'}",
            stacklevel=4,
        )
    return by_class


def _files_in(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In order of name, following links except those that lead back to a folder above."""
    ancestors = (*ancestors, folder.resolve())
    for path in sorted(folder.iterdir()):
        if (
            path.name.startswith(".")
            or path.name.endswith(("~", ":Zone.Identifier"))
            or path.name.lower() in SYSTEM_FILES
        ):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:
            yield from _files_in(path, ancestors)
