"""One file or pipe of rows."""

import codecs
import io
import os
import re
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from unembed.batch import formats
from unembed.batch.tables import IS_QUOTED, table_rows
from unembed.cli.batch.formats import format_of
from unembed.cli.options import InputFormat
from unembed.cli.prompt_input import STDIN, cannot_read, check_utf8, name_of
from unembed.errors import InputError
from unembed.systems import system

_HEAD_BYTES = 1 << 18
_WHOLE_LINE = re.compile(rb"\S[^\S\r\n]*[\r\n]")


class RowSource(io.RawIOBase):
    """It reads ahead to decide the format, but never waits for more than a pipe's first line."""

    def __init__(self, path: Path, format: InputFormat | None, column: str | None, template_names: list[str]) -> None:
        self.format = format  # None until it is known
        self.had_bom = False
        self._column = column
        self._template_names = template_names
        self.name = name_of(path)
        self._extension = path.suffix.lower()
        try:
            self._file = open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN)  # noqa: SIM115
        except OSError as error:
            raise cannot_read(path, error) from error
        self.is_file = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        self.is_typed = system.is_terminal(self._file)
        self.length = self._count_lines() if self.is_file else 0  # in lines, or in rows if it is JSON that spans lines
        self._head = b""
        self._ended = False

    def _count_lines(self) -> int:
        start = self._file.tell()
        count = sum(chunk.count(b"\n") or chunk.count(b"\r") for chunk in iter(partial(self._file.read, 1 << 20), b""))
        self._file.seek(start)
        return max(1, count)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head[: len(buffer)]
        self._head = self._head[len(buffer) :]
        if not data and not self._ended:
            data = system.read_some(self._file, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _more_is_at_hand(self) -> bool:
        return self.is_file or not _WHOLE_LINE.search(self._head) or system.has_input(self._file.fileno(), 0)

    def _read_head(self) -> list[str]:
        """The whole lines that have arrived, if there are any."""
        while len(self._head) < _HEAD_BYTES and not self._ended and self._more_is_at_hand():
            more = system.read_some(self._file, _HEAD_BYTES)
            self._head += more
            self._ended = not more
        if self._head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in self._head[:256]:
            raise InputError(f"{self.name} is UTF-16 or not text. Save it as UTF-8.")
        lines = re.split(r"\r\n|\r|\n", self._head.decode("utf-8-sig", "surrogateescape"))
        return lines if self._ended or len(lines) == 1 else lines[:-1]

    def rows(self) -> Iterator[formats.Parsed]:
        """An input that can't be read at all is refused here, before its first row."""
        head = self._read_head()
        was_asked_for = self.format is not None
        self.format = self.format or format_of(self._extension, head, self._column, self._template_names, self.name)
        self.had_bom = self._head.startswith(codecs.BOM_UTF8)
        text = io.TextIOWrapper(io.BufferedReader(self), encoding="utf-8-sig", errors="surrogateescape")
        if self.format == "lines":
            return formats.plain_lines(text, was_asked_for)
        if self.format == "jsonl":
            return formats.json_lines(text)
        if self.format == "json":
            values = formats.json_values(text, self.name)
            self.length = len(values)
            return iter(values)
        check_utf8("\n".join(head), self.name)
        columns = self._template_names if self._column is None else [self._column]
        rows = table_rows(text, columns, self.name, self.format != "csv", IS_QUOTED.get(self.format))
        return (formats.Parsed(row.line, row) for row in rows)
