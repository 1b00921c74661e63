"""What a call returns: a record that can also show and save itself.

The views know the results, so these methods import them only when they are called.
"""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from unembed.records import Record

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

    def __repr__(self) -> str:
        kind: Any = type(self)
        values = {each.name: getattr(self, each.name) for each in fields(kind) if each.repr}
        shown = [f"{name}={_briefly(value)}" for name, value in values.items() if value not in (None, [])]
        return f"{kind.__name__}({', '.join(shown)})"

    def _repr_html_(self) -> str:
        """For Jupyter."""
        from unembed.views import results

        return results.notebook_html(self)

    def rows(self, kind: str | None = None) -> list[dict[str, Any]]:
        """A flat table for `pandas.DataFrame`: by default the command's CSV, after any fields of a batch's row."""
        from unembed.views.rows import rows_of

        own = dict(getattr(self, "fields", None) or {})
        if (row := getattr(self, "row", None)) is not None:
            own["result_row" if "row" in own else "row"] = row
        return [
            own | {f"result_{name}" if name in own else name: cell for name, cell in cells.items()}
            for cells in rows_of(self, kind)
        ]

    def save(self, path: str | os.PathLike[str], theme: ThemeName = "dark") -> None:
        """As --save does: a picture (.png, .svg, .html) or the arrays (.safetensors)."""
        from unembed.views import results

        results.save(self, Path(path), theme)
