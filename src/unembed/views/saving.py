"""Saves a figure or arrays to a file.

Running a command again should replace its own figure, but a mistyped name must not destroy a photo or a model's
weights. So every saved file is marked, and only a marked file is ever overwritten.
"""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unembed.errors import InputError
from unembed.systems.atomic_write import replace_file, saving_in
from unembed.views.colours import in_theme
from unembed.views.export import THEMES, html_page, svg
from unembed.views.lines import Line

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_ARRAYS_MARK = {"made_by": "unembed"}


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _signature(body: bytes, path: Path) -> bytes:
    """Return the mark that ends a figure. It has a checksum, so that a figure that was edited is no longer ours."""
    words = b"made by unembed %08x" % zlib.crc32(body)
    if path.suffix.lower() != ".png":
        return b"<!-- %s -->\n" % words
    chunk = b"tEXtComment\0" + words
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + _PNG_END


def _figure(path: Path, lines: list[Line], title: str, theme: str) -> bytes:
    match path.suffix.lower():
        case ".png":
            from unembed.views.png import png

            body = png(lines, THEMES[theme]).removesuffix(_PNG_END)
        case ".svg":
            body = svg(lines, THEMES[theme])
        case _:
            body = html_page(lines, title, THEMES[theme])
    return body + _signature(body, path)


def _is_ours(path: Path) -> bool:
    if not _holds_arrays(path):
        data = path.read_bytes()
        size = len(_signature(b"", path))
        return data[-size:] == _signature(data[:-size], path)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return bool(_ARRAYS_MARK.items() <= (file.metadata() or {}).items())
    except SafetensorError:
        return False


def check_destination(path: Path) -> None:
    """Reject a path that can't or mustn't be written. Commands also call this before they run the model."""
    if path.suffix.lower() not in (".png", ".svg", ".html", ".htm", ".safetensors"):
        raise InputError(f"A name to save to must end in .png, .svg, .html or .safetensors, not {path.name!r}.")
    if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"Can't save to {path}: it must be a file in a folder that exists.")
    if not path.exists():
        return
    if path.stat().st_size and not _is_ours(path):
        danger = "and may be a model's weights" if _holds_arrays(path) else "or has been edited since"
        raise InputError(f"{path} wasn't saved by unembed, {danger}. Choose another name, or remove it.")
    if not os.access(path, os.W_OK):
        raise InputError(f"Can't save to {path}: it is read-only.")


def save(
    path: Path, title: str, theme: str, lines: Callable[[], list[Line]], arrays: Callable[[], dict[str, Any]]
) -> None:
    """Save `arrays()` if the path ends in .safetensors, and otherwise `lines()` as a figure."""
    if theme not in THEMES:
        raise InputError(f"The theme must be {' or '.join(THEMES)}, not {theme!r}.")
    check_destination(path)
    if _holds_arrays(path):
        import numpy as np
        import safetensors.numpy

        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays().items()}
        data = safetensors.numpy.save(contiguous, _ARRAYS_MARK)
    else:
        data = _figure(path, in_theme(lines(), theme), title, theme)
    if path.exists() and path.stat().st_nlink > 1:
        path.write_bytes(data)  # a rename would leave its other hard links with the old content
    else:
        with saving_in(path.resolve().parent):
            replace_file(path, data)
