"""CSV files as spreadsheets save them, and labelled inputs from one."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cw_jax.files.classes import Classes, ClassesLike, class_indices
from cw_jax.files.dataset import Dataset, Rows, require_room
from cw_jax.files.sampling import sample_rows

DELIMITERS = ",;\t|"
LABEL_COLUMNS = ("label", "labels", "class", "target", "y")
TRUTH = {"true": "1", "false": "0"}
DECIMAL = re.compile(r"\d+[.,]\d+([eE][-+]?\d+)?", re.ASCII)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path) -> list[Row]:
    """Without empty rows and columns, spaces around a cell, or a title above the table. All have one length."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        splits = [_split(text, delimiter) for delimiter in DELIMITERS]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a table in UTF-8. Save it as CSV UTF-8.") from error
    rows = max(splits, key=_regularity)
    rows = rows[next((at for at, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), len(rows)) :]
    if not rows:
        raise ValueError(f"{path} has no table of two or more columns.")
    used = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell})
    return [Row(row.line, [(row.cells[at : at + 1] or [""])[0] for at in used]) for row in rows]


def column(header: list[str], names: tuple[str, ...]) -> int | None:
    """The place of the first of these names that the header has."""
    folded = [cell.casefold() for cell in header]
    return next((folded.index(name.casefold()) for name in names if name.casefold() in folded), None)


def label_indices(
    path: Path, rows: list[Row], at: int, given: ClassesLike | None
) -> tuple[np.ndarray, list[str] | None]:
    """The model's output for the label in each row, and the classes' names."""
    if blank := next((row for row in rows if not row.cells[at]), None):
        raise ValueError(f"Line {blank.line} of {path} has no label.")
    labels = [_label(row.cells[at]) for row in rows]
    found = sorted(set(labels))
    classes = None if given is None else Classes(given, found)
    outputs = dict(zip(found, class_indices(found, classes), strict=True))
    return np.array([outputs[label] for label in labels], np.int32), classes.names if classes else None


def load_table(path: Path, label_column: str | None, count: int | None, classes: ClassesLike | None) -> Dataset:
    (_, header), *rows = read_rows(path)
    if (at := column(header, (label_column,) if label_column else LABEL_COLUMNS)) is None:
        wanted = f"column {label_column!r}" if label_column else "column named label. Name the column with labels"
        raise ValueError(f"{path} has no {wanted}. Its first row has: {', '.join(header)[:200]}.")
    if not rows:
        raise ValueError(f"{path} has only a header.")
    labels, class_names = label_indices(path, rows, at, classes)
    # pandas and R put row numbers first, under no name.
    features = [place for place, name in enumerate(header) if place != at and (name or place)]
    if "" in (header[place] for place in features):
        raise ValueError(f"{path} has values in a column with no name. A number with a comma must be in quotes.")
    chosen = sample_rows(labels, count or len(rows))
    require_room((len(chosen), len(features)))
    x = np.array([[_number(path, rows[row], place, header[place]) for place in features] for row in chosen])
    data = Rows(x.astype(np.float32), labels[chosen], class_names, [f"line {rows[row].line}" for row in chosen])
    data.feature_names = [header[place] for place in features]
    return data


def _label(cell: str) -> str:
    """Spreadsheets and NumPy write the class 3 as 3.0 or 3.00e+00."""
    if DECIMAL.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return str(int(number))
    return TRUTH.get(cell.lower(), cell)


def _split(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells) and not row.cells[0].startswith(("# ", "sep="))]


def _regularity(rows: list[Row]) -> int:
    """The true delimiter splits the most rows into the same number of cells."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)


def _number(path: Path, row: Row, place: int, name: str) -> float:
    cell = row.cells[place]
    where = f"Line {row.line} of {path} has {cell!r} under {name!r}"
    if THOUSANDS.fullmatch(cell):
        raise ValueError(f"{where}, where the comma may mark thousands or decimals. Write numbers as 1234.5.")
    try:
        number = float(TRUTH.get(cell.lower(), cell.replace(",", ".").replace("−", "-")))
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise ValueError(f"{where}. Every column but the labels must hold numbers such as 1234.5, or true and false.")
    return number
