"""The iterator that a batch call returns, and the reading of a pandas DataFrame as rows."""

import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from unembed.batch.tables import TableRow
from unembed.errors import InputError, UnembedError
from unembed.results.base import Cells, Result

if TYPE_CHECKING:
    from pandas import DataFrame


def is_pandas(value: object, *class_names: str) -> bool:
    """Check for one of pandas's classes without importing it: whoever has one has imported it already."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, name) for name in class_names))


def frame_rows(frame: DataFrame) -> Iterable[TableRow]:
    """Read a DataFrame as a table whose cells keep their types. A missing value becomes None."""
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise InputError("Two of the DataFrame's columns have the same name. Rename one.")
    typed = frame.convert_dtypes()  # pandas holds whole numbers as floats if one of them is missing
    plain = typed.astype(object).where(typed.notna(), None)
    return (
        TableRow(zip(names, (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells), strict=True))
        for cells in plain.itertuples(index=False, name=None)
    )


def _lines(outcome: Result | UnembedError, kind: str | None) -> list[Cells]:
    if isinstance(outcome, UnembedError):
        return [{"row": outcome.row, "error": str(outcome)}]
    if kind is None:
        kind = next((name for name in ("regions", "words", "totals") if name in outcome.table_names()), None)
    return [{"row": getattr(outcome, "row", None)} | line for line in list(outcome.table(kind)) or [{}]]


class BatchResults[T](Iterator[T | UnembedError]):
    """Yields each row's result, or its error, in order. Rows run as results are asked for, and are yielded once."""

    def __init__(self, outcomes: Generator[tuple[int, object, T | UnembedError]], source: object) -> None:
        """Take each row's place in the `source`, the row itself and its outcome."""
        self._outcomes = outcomes
        self._source: Any = source

    def __next__(self) -> T | UnembedError:
        return next(self._outcomes)[2]

    def close(self) -> None:
        """Cancel the rows that are left."""
        self._outcomes.close()

    def to_pandas(self, kind: str | None = None) -> "DataFrame":  # noqa: UP037 (help() evaluates it)
        """Run the rows that are left, and return their own columns, then `row`, the results' columns and `error`.

        `kind` names a table of each result, as in `rows`. By default it is any "regions", "words" or "totals".
        If the rows came from pandas, each line has its row's index.
        """
        import pandas

        places, inputs, lines = [], [], []
        outcome: Any
        for place, row, outcome in self._outcomes:
            own = _lines(outcome, kind)
            lines += own
            places += [place] * len(own)
            inputs += [row if isinstance(row, Mapping) else {"prompt": row}] * len(own)
        if is_pandas(self._source, "DataFrame"):
            table = self._source.iloc[places].copy()
        else:
            index = self._source.index[places] if is_pandas(self._source, "Series") else None
            table = pandas.DataFrame(inputs, index)
        results = pandas.DataFrame(lines)
        for name in dict.fromkeys(["row", *(name for name in results if name != "error"), "error"]):
            free_name = name
            while free_name in table:
                free_name = f"result_{free_name}"
            table[free_name] = results[name].array if name in results else None
        return table
