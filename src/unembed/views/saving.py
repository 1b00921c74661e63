"""Saves a figure, a page or arrays to a file.

Running a command again should replace its own figure, but a mistyped name must not destroy a photo or a model's
weights. So every saved file is marked, and only a marked file is ever overwritten. A figure's mark has a checksum,
because editors keep metadata, and a figure that someone has edited is no longer ours.
"""

import os
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unembed.errors import InputError
from unembed.systems.atomic_write import replace_file, saving_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_ARRAYS_MARK = {"made_by": "unembed"}


def _mark(content: bytes) -> str:
    return f"made by unembed {zlib.crc32(content):08x}"


def with_comment(markup: bytes) -> bytes:
    """Mark an HTML page or an SVG."""
    return markup + f"<!-- {_mark(markup)} -->\n".encode()


def _with_creator(pdf: bytes) -> bytes:
    """Put the mark of the rest of a PDF in its Creator field. Every mark is equally long, so nothing else moves."""
    creator = re.compile(rb"(?<=/Creator \()made by unembed \w{8}")
    return creator.sub(_mark(creator.sub(b"", pdf)).encode(), pdf) if creator.search(pdf) else b""


def figure_file(figure: Figure, suffix: str, theme: str) -> bytes:
    from unembed.views.figures.files import png, vector

    if suffix == ".png":
        return png(figure, theme, _mark)
    if suffix == ".svg":
        return with_comment(vector(figure, theme, "svg", "unembed"))
    return _with_creator(vector(figure, theme, "pdf", _mark(b"")))


def arrays_file(arrays: dict[str, Any]) -> bytes:
    import numpy as np
    import safetensors.numpy

    return safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in arrays.items()}, _ARRAYS_MARK)


def _is_our_png(path: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(path) as image:
            return image.mode == "RGBA" and image.info.get("Software") == _mark(image.tobytes())
    except OSError, Image.DecompressionBombError:
        return False


def _has_our_arrays(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return bool(_ARRAYS_MARK.items() <= (file.metadata() or {}).items())
    except SafetensorError:
        return False


def _is_ours(path: Path, suffix: str) -> bool:
    if suffix == ".safetensors":
        return _has_our_arrays(path)
    if suffix == ".png":
        return _is_our_png(path)
    data = path.read_bytes()
    return data == (_with_creator(data) if suffix == ".pdf" else with_comment(data[: -len(with_comment(b""))]))


def check_destination(path: Path) -> None:
    """Reject a path that can't or mustn't be written. Commands also call this before they run the model."""
    suffix = path.suffix.lower()
    if suffix not in (*FIGURE_SUFFIXES, ".html", ".htm", ".safetensors"):
        raise InputError(f"A name to save to must end in .png, .svg, .pdf, .html or .safetensors, not {path.name!r}.")
    if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"Can't save to {path}: it must be a file in a folder that exists.")
    if not path.exists():
        return
    if path.stat().st_size and not _is_ours(path, suffix):
        danger = "and may be a model's weights" if suffix == ".safetensors" else "or has been edited since"
        raise InputError(f"{path} wasn't saved by unembed, {danger}. Choose another name, or remove it.")
    if not os.access(path, os.W_OK):
        raise InputError(f"Can't save to {path}: it is read-only.")


def write(path: Path, data: bytes) -> None:
    """Write to a path that `check_destination` has accepted."""
    if path.exists() and path.stat().st_nlink > 1:
        path.write_bytes(data)  # a rename would leave its other hard links with the old content
    else:
        with saving_in(path.resolve().parent):
            replace_file(path, data)
