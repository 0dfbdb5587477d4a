"""Labelled inputs from an .npz or .npy file, which may be larger than memory."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cw_jax.files.dataset import DEFAULT_SPLIT, Dataset, require_room
from cw_jax.files.sampling import sample_rows

INPUT_NAMES, LABEL_NAMES = ("x", "images"), ("y", "labels")
BLOCK_VALUES = 2**22


def load_npz(path: Path, split: str, count: int | None) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            x, labels = (StoredArray(archive, name) for name in _array_names(archive, split))
            return _sampled(path, x, labels, count)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npz file.") from error


def load_npy(path: Path, label_path: Path | None, count: int | None) -> Dataset:
    if label_path is None:
        raise ValueError(f"{path} holds only inputs. Give labels too: another .npy file.")
    x, labels = map(mapped, (path, label_path))
    _require_same_length(path, len(x), len(labels))
    if count is None or count >= len(x):
        return Dataset(x, np.array(labels))
    require_room((count, *x.shape[1:]))
    rows = sample_rows(_classes(labels), count) if labels.ndim <= 2 else np.arange(count)
    return Dataset(np.array(x[rows]), np.array(labels[rows]), None, _row_names(path.stem, rows))


def mapped(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers.") from error
    if array.ndim == 0:
        raise ValueError(f"{path} must have one row for each input.")
    return array


def _sampled(path: Path, x: "StoredArray", labels: "StoredArray", count: int | None) -> Dataset:
    _require_same_length(path, len(x), len(labels))
    count = min(count or len(x), len(x))
    require_room((count, *x.shape[1:]))
    require_room((count, *labels.shape[1:]))
    rows = np.arange(count)
    # Labels of a higher rank, such as a class for each pixel, give a row no one class.
    if count < len(x) and len(labels.shape) <= 2:
        rows = sample_rows(np.concatenate([_classes(block) for _, block in labels.blocks()]), count)
    return Dataset(x.take(rows), labels.take(rows), None, _row_names(x.name, rows))


def _require_same_length(path: Path, inputs: int, labels: int) -> None:
    if inputs != labels:
        raise ValueError(f"{path} has {inputs} inputs but {labels} labels.")


def _row_names(array: str, rows: np.ndarray) -> list[str] | None:
    return None if np.array_equal(rows, np.arange(len(rows))) else [f"{array}[{row}]" for row in rows]


class StoredArray:
    """An array in an .npz file. Its shape is known before any of it is read."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self.name, self._file = member.removesuffix(".npy"), archive.open(member)
        old = np.lib.format.read_magic(self._file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self._column_major, self._dtype = read_header(self._file)
        self._offset = self._file.tell()
        if self._dtype.hasobject or not self.shape or 0 in self.shape[1:]:
            raise ValueError(f"{member} in {archive.filename} must be an array of numbers with one row for each input.")

    def __len__(self) -> int:
        return self.shape[0]

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Consecutive blocks of rows, each with the number of its first row."""
        step = len(self) if self._column_major else BLOCK_VALUES // math.prod(self.shape[1:])
        self._file.seek(self._offset)
        for start in range(0, len(self), step := max(step, 1)):
            shape = (min(step, len(self) - start), *self.shape[1:])
            require_room(shape)
            length = math.prod(shape) * self._dtype.itemsize
            if len(content := self._file.read(length)) < length:
                raise EOFError
            yield start, np.frombuffer(content, self._dtype).reshape(shape, order="F" if self._column_major else "C")

    def take(self, rows: np.ndarray) -> np.ndarray:
        """These rows, whose numbers must ascend. Reading stops after the last."""
        taken = np.empty((len(rows), *self.shape[1:]), self._dtype.newbyteorder("="))
        for start, block in self.blocks():
            first, end = np.searchsorted(rows, (start, start + len(block)))
            taken[first:end] = block[rows[first:end] - start]
            if end == len(rows):
                break
        return taken


def _array_names(archive: zipfile.ZipFile, split: str) -> list[str]:
    """The members that hold this split's inputs and labels."""
    stored = {member.removesuffix(".npy").lower(): member for member in archive.namelist()}
    of_split = [
        [name.lower() for stem in stems for name in (f"{stem}_{split}", f"{split}_{stem}")]
        for stems in (INPUT_NAMES, LABEL_NAMES)
    ]
    # Beside x_test, a plain y may belong to other inputs, unless the file holds nothing else.
    has_split = any(name in stored for names in of_split for name in names)
    plain_too = len(stored) == 2 if has_split else split == DEFAULT_SPLIT
    members = []
    for names, stems in zip(of_split, (INPUT_NAMES, LABEL_NAMES), strict=True):
        names = [*names, *stems] if plain_too else names
        if not (found := [stored[name] for name in names if name in stored]):
            raise ValueError(
                f"{archive.filename} lacks the split {split!r}: "
                f"it holds {', '.join(stored)}, but none of {', '.join(names)}."
            )
        members.append(found[0])
    return members


def _classes(labels: np.ndarray) -> np.ndarray:
    """One class for each row, from indices, a column of them, or one-hot rows."""
    return labels.ravel() if labels.size == len(labels) else labels.argmax(1)
