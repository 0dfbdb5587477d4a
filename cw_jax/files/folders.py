"""Folders of images, with one subfolder for each class or with a file of labels."""

import itertools
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cw_jax.files import images, tables
from cw_jax.files.classes import Classes, ClassesLike, class_indices
from cw_jax.files.dataset import Dataset
from cw_jax.files.sampling import sample_rows

SYSTEM_FILES = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r")
LABEL_FILES = ("labels.csv", "labels.tsv", "metadata.csv")
NAMES_IN_WARNING = 3


def load_folder(
    folder: Path, table: Path | None, count: int | None, size: images.Size, given: ClassesLike | None
) -> Dataset:
    if table is None and not any(len(path.relative_to(folder).parts) > 1 for path in _files_in(folder)):
        table = next((path for path in _files_in(folder) if path.name.lower() in LABEL_FILES), None)
    if table is not None:
        return _load_listed(folder, table, count, size, given)
    by_class = _images_by_class(folder)
    if not by_class:
        raise ValueError(
            f"{folder} has no subfolders of images. Put each class's images in a folder of its own, or list the "
            "images and their labels in labels.csv."
        )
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


def _load_listed(folder: Path, table: Path, count: int | None, size: images.Size, given: ClassesLike | None) -> Dataset:
    rows, files = tables.read_rows(table), _by_spelling(folder)

    def file_named(cell: str) -> Path | None:
        return files.get(_spelling(cell))

    header = [] if any(map(file_named, rows[0].cells)) else rows[0].cells
    is_header = tables.column(header, tables.LABEL_COLUMNS) is not None or not Path(rows[0].cells[0]).suffix
    header, rows = (header, rows[1:]) if header and is_header else ([], rows)
    if not rows:
        raise ValueError(f"{table} lists no images.")
    label_at, places = tables.column(header, tables.LABEL_COLUMNS), range(len(rows[0].cells))
    others = (at for at in places if at != label_at)
    file_at = max(others, key=lambda at: len({file_named(row.cells[at]) for row in rows} - {None}))
    if label_at is None and len(places) > 2:
        raise ValueError(f"{table} has {len(places)} columns. Name the one with the classes label, in a first row.")
    listed: dict[Path, int] = {}
    for line, cells in rows:
        if (path := file_named(cells[file_at])) is None:
            raise FileNotFoundError(f"Line {line} of {table} names {cells[file_at]!r}, which is not in {folder}.")
        if listed.setdefault(path, line) != line:
            raise ValueError(f"Lines {listed[path]} and {line} of {table} both name {path.name}.")
    labels, class_names = tables.label_indices(table, rows, 1 - file_at if label_at is None else label_at, given)
    chosen = sample_rows(labels, count or len(labels))
    paths = np.array(list(listed))[chosen]
    names = [path.relative_to(folder).as_posix() for path in paths]
    return Dataset(images.stack(map(images.read, paths), names, size), labels[chosen], class_names, names)


def _by_spelling(folder: Path) -> dict[str, Path | None]:
    """A table may leave out a file's suffix, or change its case, where that fits only one file."""
    exact = {_spelling(path.relative_to(folder).as_posix()): path for path in _files_in(folder)}
    loose: dict[str, Path | None] = {}
    for name, path in exact.items():
        for form in {name.removesuffix(path.suffix), name.lower(), name.upper()}:
            loose[form] = None if form in loose else path
    return loose | exact


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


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
