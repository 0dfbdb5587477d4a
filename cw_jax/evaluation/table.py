"""A tidy table: named columns of equal length."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tabulate import tabulate

from cw_jax.files import atomic

ROWS_SHOWN = 70


class Table:
    """`table[name]` is a column, and iterating gives each row as a dict."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], columns: Iterable[str] = ()) -> None:
        self.rows = [dict(row) for row in rows]
        self.columns = list(dict.fromkeys([*columns, *(name for row in self.rows for name in row)]))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.columns:
            raise KeyError(f"There is no column {name!r}. The columns are: {', '.join(self.columns)}.")
        return np.array([row.get(name) for row in self.rows])

    def where(self, **values: Any) -> "Table":
        """The rows that have all these values."""
        chosen = (row for row in self.rows if all(row[name] == value for name, value in values.items()))
        return Table(chosen, self.columns)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The table as CSV text, which is also written to `path` if one is given."""
        text = io.StringIO()
        writer = csv.writer(text)
        for cells in (self.columns, *([row.get(name, "") for name in self.columns] for row in self.rows)):
            writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in cells)
        # The byte-order mark makes spreadsheets read the file as UTF-8.
        if path is not None:
            atomic.write(path, "\ufeff" + text.getvalue())
        return text.getvalue()

    def to_pandas(self) -> Any:
        import pandas

        return pandas.DataFrame(self.rows, columns=self.columns)

    def __repr__(self) -> str:
        hidden = len(self) - ROWS_SHOWN
        return self._formatted("github") + (f"\n... and {hidden} more rows" if hidden > 0 else "")

    def _repr_html_(self) -> str:
        hidden = len(self) - ROWS_SHOWN
        return self._formatted("html") + (f"<p>... and {hidden} more rows</p>" if hidden > 0 else "")

    def _formatted(self, style: str) -> str:
        return str(tabulate(self.rows[:ROWS_SHOWN], "keys", style, floatfmt=".4g"))


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
