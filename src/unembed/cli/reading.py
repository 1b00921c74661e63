"""Text from an argument, a file or stdin."""

import os
import stat
import sys
from pathlib import Path
from typing import TextIO

from unembed.cli.command import complain
from unembed.cli.options import Input
from unembed.errors import InputError
from unembed.text.prompts import MAX_TEXT


def open_text(path: Path | None) -> TextIO:
    """UTF-8 with any line ends. Bad bytes get through as surrogates, for `check_utf8` to place."""
    source = 0 if path is None or str(path) == "-" else path
    try:
        return open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=source != 0)
    except OSError as error:
        raise InputError(f"Can't read {path or 'stdin'}: {error.strerror}.") from error


def check_utf8(text: str, what: str) -> str:
    if "\0" in text:
        raise InputError(f"{what} has NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise InputError(f"{what} is not valid UTF-8{f' in line {line}' * (line > 1)}. Save it as UTF-8.") from error
    return text


def read_file(path: Path | None) -> str:
    what = str(path or "The input")
    with open_text(path) as file:
        text = file.read(MAX_TEXT + 2)
    if len(text.removesuffix("\n")) > MAX_TEXT:
        raise InputError(f"{what} is over the limit of {MAX_TEXT:,} characters. Split it, or use --batch.")
    return check_utf8(text, what).removesuffix("\n")


def reads_stdin(source: Input) -> bool:
    if source.text is not None and source.file is not None:
        raise InputError("Give either TEXT or --file, not both.")
    return source.text == "-" or (source.text is None and source.file is None)


def read_text(source: Input) -> str:
    if not reads_stdin(source):
        if (source.chat or source.system) and sys.stderr.isatty() and stat.S_ISFIFO(os.fstat(0).st_mode):
            complain("Stdin is not read when a text is given. To use both, put the instruction in --system.")
        return read_file(source.file) if source.text is None else source.text
    if source.text is None and sys.stdin.isatty():
        raise InputError('Give some text, such as "The cat sat on the", or a --file, or pipe it in. See --help.')
    return read_file(None)
