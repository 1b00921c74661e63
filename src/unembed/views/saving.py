"""--save: a picture as SVG or HTML, or arrays as safetensors."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unembed.errors import InputError
from unembed.views.lines import Line, length

PICTURE_WIDTH = 100
_MARK = {"made_by": "unembed"}


def _is_ours(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return bool(_MARK.items() <= (file.metadata() or {}).items())
    except SafetensorError:
        return False


def check_destination(path: Path) -> None:
    """Refuse before the model runs."""
    if path.suffix.lower() not in (".svg", ".html", ".htm", ".safetensors"):
        raise InputError(f"--save needs a name that ends in .svg, .html or .safetensors, not {path.name!r}.")
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"Can't save to {path}: it must be a file in a folder that exists.")
    if path.suffix.lower() == ".safetensors" and path.exists() and not _is_ours(path):
        raise InputError(f"{path} wasn't written by --save, and may be a model's weights. Choose another name.")


def _picture(lines: list[Line], suffix: str, title: str) -> str:
    from rich._export_format import CONSOLE_SVG_FORMAT
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    console = Console(file=io.StringIO(), record=True, width=max(40, *map(length, lines)), color_system="256")
    spans = (span for line in lines for span in [*line, ("\n", "")])
    console.print(Segments(Segment(text, Style.parse(style) if style else None) for text, style in spans))
    if suffix != ".svg":
        return console.export_html(inline_styles=True)
    # Rich's template loads a web font, and a saved picture shouldn't call anyone when it is opened.
    return console.export_svg(
        title=title, code_format=re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.S)
    )


def save(path: Path, title: str, lines: Callable[[int], list[Line]], arrays: Callable[[], dict[str, Any]]) -> None:
    """A failure leaves any earlier file as it was."""
    if path.suffix.lower() == ".safetensors":
        import numpy as np
        import safetensors.numpy

        data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays().items()}, _MARK)
    else:
        data = _picture(lines(PICTURE_WIDTH), path.suffix.lower(), title).encode()
    unfinished = path.with_name(f".{path.name}.part")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
