"""Helpers for reading and creating files, with errors that say which file was at fault."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from unembed.errors import InputError, SettingError

STDIN = Path("-")
InputFormat = Literal["lines", "jsonl", "json", "csv", "tsv", "plain-tsv", "quoted-tsv"]


def name_of(path: Path) -> str:
    return "stdin" if path == STDIN else str(path)


def cannot_read(path: Path, error: OSError) -> InputError:
    return InputError(f"Can't read {name_of(path)}: {error.strerror}.")


def check_utf8(text: str, what: str) -> str:
    """Return text that was decoded with surrogateescape, if it was valid UTF-8. `what` names it in the error."""
    if "\0" in text:
        raise InputError(f"{what} has NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        place = f" in line {line}" if line > 1 else ""
        raise InputError(f"{what} is not valid UTF-8{place}. Save it as UTF-8.") from error
    return text


@contextmanager
def naming_in_errors(name: object) -> Iterator[None]:
    """Add a file's name to the error of a write that ran out of space, which otherwise has none."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT) and not error.filename:
            error.filename = str(name)
        raise


def open_new(path: Path, remedy: str = "Choose another name, or remove it.") -> BinaryIO:
    """Open a file for writing, unless it already holds something."""
    try:
        file = path.open("ab")  # Appending can't destroy anything.
    except OSError as error:
        raise InputError(f"Can't write to {path}: {error.strerror}.") from error
    if path.is_file() and path.stat().st_size:
        file.close()
        raise SettingError(f"{path} exists already, and is never overwritten. {remedy}")
    return file
