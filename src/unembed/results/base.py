"""The base classes of results, which give each its JSON, its flat rows and its display in a notebook.

`--help` imports this module, so it must not import NumPy or Rich.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from unembed.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

type ThemeName = Literal["dark", "light"]
type Cells = dict[str, Any]  # one row of a flat table, by column
type FormatToken = Callable[[str, bytes], str]  # gives a token's cell, from its text and its bytes
type Tables = dict[str, Iterable[Cells]]

ALWAYS_IN_JSON = {"always": True}  # A field with this metadata is written as null, and not left out.


@cache
def _json_keys(cls: Any) -> tuple[list[str], list[str]]:
    """Return a record class's JSON keys, and the optional ones among them. A field with `repr=False` has none."""
    shown = [each for each in fields(cls) if each.repr]
    optional = [each.name for each in shown if each.default is None and each.metadata != ALWAYS_IN_JSON]
    return [each.name for each in shown] + list(cls.DERIVED), optional


def to_json_shallow(value: Any) -> Any:
    """Convert a record to a dict, or bytes or an array to a list, without converting the records inside it."""
    if isinstance(value, bytes):
        return list(value)
    if not isinstance(value, Record):
        return value.tolist()
    cls: Any = type(value)
    names, optional_names = _json_keys(cls)
    parts = {name: getattr(value, name) for name in names}
    for name in optional_names:
        if parts[name] is None:
            del parts[name]
    return parts


def _plain(value: Any) -> Any:
    if isinstance(value, Record | bytes) or hasattr(value, "ndim"):
        value = to_json_shallow(value)
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value


def cells(record: object, *names: str) -> Cells:
    """Return the named fields of a record, except those that are None."""
    return {name: value for name in names if (value := getattr(record, name)) is not None}


def token_cells(token: Any, format_token: FormatToken, *names: str) -> Cells:
    """Return a token's id and text, followed by its named fields that aren't None."""
    return {"id": token.id, "token": format_token(token.token, token.bytes)} | cells(token, *names)


def choice_label(choice: str) -> str:
    """Strip the spaces that only serve to join a choice to its prompt, as tables do."""
    return choice.strip() or choice


def numbered(rows: Iterable[Cells]) -> Iterable[Cells]:
    return ({"index": i} | row for i, row in enumerate(rows))


def columns(records: list[Any], **field_names: str) -> dict[str, Any]:
    """Return a list for each keyword, which holds that field of every record."""
    return {name: [getattr(each, field_name) for each in records] for name, field_name in field_names.items()}


class Origin(NamedTuple):
    """The model and the quantization that a result came from."""

    model: str
    quantize: str


class Record:
    """The base of the dataclasses that are results, or parts of one.

    A field whose default is None is optional: the JSON leaves it out while it is None.
    """

    __slots__ = ()
    DERIVED: ClassVar[tuple[str, ...]] = ()  # the properties that JSON includes after the fields

    def to_dict(self) -> dict[str, Any]:
        """Return plain dicts and lists, exactly as the command prints them in JSON."""
        plain: dict[str, Any] = _plain(self)
        return plain


def _brief_repr(value: object) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= 40 else value[:39] + "…")
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | dict):
        is_short = isinstance(value, list) and len(value) <= 2 and not any(isinstance(v, Record) for v in value)
        return f"[{', '.join(map(_brief_repr, value))}]" if is_short else f"<{len(value):,}>"
    return "<…>" if isinstance(value, Record) else repr(value)


class Result(Record):
    """The base of what a model's methods return. Subclasses are declared with `repr=False`, to keep the short repr."""

    __slots__ = ()
    # The views import the results, so the package's __init__ sets this to a function that imports the views.
    load_renderer: ClassVar[Callable[[], ModuleType]]

    def __repr__(self) -> str:
        cls: Any = type(self)
        values = {each.name: getattr(self, each.name) for each in fields(cls) if each.repr}
        shown = [f"{name}={_brief_repr(value)}" for name, value in values.items() if value not in (None, [])]
        return f"{cls.__name__}({', '.join(shown)})"

    def _repr_html_(self) -> str:
        html: str = Result.load_renderer().notebook_html(self)
        return html

    def _tables(self, format_token: FormatToken) -> Tables:
        """Return the flat tables that this result has, by name, with the default one first."""
        raise NotImplementedError

    def arrays(self) -> dict[str, Any]:
        """Return what `save` writes to a .safetensors file, as arrays or lists of numbers by name."""
        raise NotImplementedError

    def table_names(self) -> list[str]:
        """List the kinds of table that this result has, with the default one first."""
        return list(self._tables(lambda text, _: text))

    def table(self, kind: str | None = None, format_token: FormatToken = lambda text, _: text) -> Iterable[Cells]:
        """Yield a table's rows one at a time. Unlike `rows`, this leaves out the fields of a batch's input row."""
        tables = self._tables(format_token)
        if kind not in (None, *tables):
            raise InputError(f"This result has no table {kind!r}. It has {', '.join(tables)}.")
        return tables[kind or next(iter(tables))]

    def rows(self, kind: str | None = None) -> list[Cells]:
        """Return a flat table for `pandas.DataFrame`. `kind` names it, and by default it is the command's CSV.

        For a result from a batch, each row starts with the input row's own fields and its number.
        """
        own = dict(getattr(self, "fields", None) or {})
        if (row := getattr(self, "row", None)) is not None:
            own["result_row" if "row" in own else "row"] = row
        return [
            own | {f"result_{name}" if name in own else name: cell for name, cell in each.items()}
            for each in self.table(kind)
        ]

    def to_pandas(self, kind: str | None = None) -> "DataFrame":  # noqa: UP037 (help() evaluates it)
        """Return `rows(kind)` as a DataFrame. pandas isn't installed with this package, so install it first."""
        import pandas

        return pandas.DataFrame(self.rows(kind))

    def figure(self, theme: ThemeName = "light") -> "Figure":  # noqa: UP037 (help() evaluates it)
        """Return the Matplotlib figure that `save` writes, in a light or dark `theme`, for you to change."""
        figure: Figure = Result.load_renderer().figure(self, theme)
        return figure

    def save(self, path: str | os.PathLike[str], theme: ThemeName | None = None) -> None:
        """Save a figure as .png, .svg or .pdf, an interactive page as .html, or the arrays as .safetensors.

        By default, the `theme` is light for a figure, and a page follows its reader's system.
        """
        Result.load_renderer().save(self, Path(path), theme)
