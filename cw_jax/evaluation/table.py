"""A tidy table: named columns of equal length."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from tabulate import tabulate

from cw_jax.files import atomic

if TYPE_CHECKING:
    import pandas

ROWS_SHOWN = 70


class Table:
    """Named columns of equal length. `table[name]` is a column, and iterating gives each row as a dict.

    Args:
        rows: For each row, its values by column name.
        columns: The names to put first. They are kept even if there are no rows.

    Example:
        >>> table = cw.Table([{"steps": 10, "distance": 0.5}, {"steps": 100, "distance": 0.25}])
        >>> table["distance"].tolist()
        [0.5, 0.25]
    """

    def __init__(self, rows: Iterable[Mapping[str, object]], columns: Iterable[str] = ()) -> None:
        self.rows = [dict(row) for row in rows]
        self.columns = list(dict.fromkeys([*columns, *(name for row in self.rows for name in row)]))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[dict[str, object]]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.columns:
            raise KeyError(f"There is no column {name!r}. The columns are: {', '.join(self.columns)}.")
        return np.array([row.get(name) for row in self.rows])

    def where(self, **values: object) -> "Table":
        """Choose rows.

        Args:
            **values: The value wanted in each of these columns.

        Returns:
            A table of the rows that have all these values.

        Example:
            >>> table = cw.Table([{"steps": 10, "distance": 0.5}, {"steps": 100, "distance": 0.25}])
            >>> list(table.where(steps=100))
            [{'steps': 100, 'distance': 0.25}]
        """
        chosen = (row for row in self.rows if all(row[name] == value for name, value in values.items()))
        return Table(chosen, self.columns)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it.

        Args:
            path: A file to write the text to, if any.

        Returns:
            The text.

        Example:
            >>> cw.Table([{"steps": 10, "distance": 0.5}]).to_csv("table.csv").splitlines()
            ['steps,distance', '10,0.5']
        """
        text = io.StringIO()
        writer = csv.writer(text)
        body = ([row.get(name, "") for name in self.columns] for row in self.rows)
        lines: list[Iterable[object]] = [self.columns, *body]
        for cells in lines:
            writer.writerow(inert(cell) if isinstance(cell, str) else cell for cell in cells)
        # The byte-order mark makes spreadsheets read the file as UTF-8.
        if path is not None:
            atomic.write(path, "\ufeff" + text.getvalue())
        return text.getvalue()

    def to_pandas(self) -> "pandas.DataFrame":
        """The table for pandas, which you install yourself.

        Returns:
            A `DataFrame` with the same rows and columns.

        Example:
            >>> cw.Table([{"steps": 10, "distance": 0.5}]).to_pandas().shape
            (1, 2)
        """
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


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
