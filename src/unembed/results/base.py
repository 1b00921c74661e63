"""Results as plain data."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple

OPTIONAL = {"optional": True}  # as a field's metadata: leave it out when it is None


@cache
def _layout(kind: Any) -> tuple[list[str], list[str]]:
    """A class's names, and those of them that are optional. What is kept out of `repr` is kept out of this."""
    shown = [field for field in fields(kind) if field.repr]
    return [field.name for field in shown] + list(kind.DERIVED), [f.name for f in shown if f.metadata == OPTIONAL]


def one_level(value: Any) -> Any:
    """What stands in JSON for a value that it has no type for. The parts are left as they are."""
    if isinstance(value, bytes):
        return list(value)
    if not isinstance(value, Record):
        return value.tolist()  # an array
    kind: Any = type(value)
    names, optional = _layout(kind)
    parts = {name: getattr(value, name) for name in names}
    for name in optional:
        if parts[name] is None:
            del parts[name]
    return parts


def _plain(value: Any) -> Any:
    if isinstance(value, Record | bytes) or hasattr(value, "ndim"):
        value = one_level(value)
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return value


class Origin(NamedTuple):
    """What every result says of the model that it came from."""

    model: str
    quantize: str


class Record:
    """A dataclass that is, or is part of, a result."""

    __slots__ = ()
    DERIVED: ClassVar[tuple[str, ...]] = ()  # properties that count as fields

    def to_dict(self) -> dict[str, Any]:
        """What the command prints as JSON."""
        plain: dict[str, Any] = _plain(self)
        return plain


type ThemeName = Literal["dark", "light"]


def _briefly(value: object) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= 40 else value[:39] + "…")
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | dict):
        is_short = isinstance(value, list) and len(value) <= 2 and not any(isinstance(v, Record) for v in value)
        return f"[{', '.join(map(_briefly, value))}]" if is_short else f"<{len(value):,}>"
    return "<…>" if isinstance(value, Record) else repr(value)


class Result(Record):
    """Its dataclasses are declared with `repr=False`, to keep this short one."""

    __slots__ = ()
    load_renderer: ClassVar[Callable[[], ModuleType]]  # set by the package's __init__

    def __repr__(self) -> str:
        kind: Any = type(self)
        values = {each.name: getattr(self, each.name) for each in fields(kind) if each.repr}
        shown = [f"{name}={_briefly(value)}" for name, value in values.items() if value not in (None, [])]
        return f"{kind.__name__}({', '.join(shown)})"

    def _repr_html_(self) -> str:
        """For Jupyter."""
        html: str = Result.load_renderer().notebook_html(self)
        return html

    def rows(self, kind: str | None = None) -> list[dict[str, Any]]:
        """A flat table for `pandas.DataFrame`: by default the command's CSV, after any fields of a batch's row."""
        from unembed.results.tables import rows_of

        own = dict(getattr(self, "fields", None) or {})
        if (row := getattr(self, "row", None)) is not None:
            own["result_row" if "row" in own else "row"] = row
        return [
            own | {f"result_{name}" if name in own else name: cell for name, cell in cells.items()}
            for cells in rows_of(self, kind)
        ]

    def save(self, path: str | os.PathLike[str], theme: ThemeName = "dark") -> None:
        """As --save does: a picture (.png, .svg, .html) or the arrays (.safetensors)."""
        Result.load_renderer().save(self, Path(path), theme)
