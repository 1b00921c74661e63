"""One file or pipe of rows."""

import codecs
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unembed.cli.batch import parsing
from unembed.cli.batch.formats import Format, is_undecided, sniff
from unembed.cli.reading import STDIN, cannot_read, check_utf8, name_of
from unembed.errors import InputError
from unembed.systems import system
from unembed.tables import table_rows

_HEAD_BYTES = 1 << 18
_PAUSE = 0.02  # seconds of silence after which a pipe has sent all it has for now
_LONG_PAUSE = 1  # the same, while it has sent only what may be comments or a header


class Source(io.RawIOBase):
    """It reads ahead to decide the format, but never waits long for more than a pipe's first row."""

    def __init__(self, path: Path, format: Format | None, columns: list[str]) -> None:
        """`columns` are those that a table must have."""
        self.format: Format | None = None  # once it is known
        self.had_bom = False
        self._columns = columns
        self.name = name_of(path)
        self._asked_for = format
        self._extension = path.suffix.lower()
        try:
            self._file = open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN)  # noqa: SIM115
        except OSError as error:
            raise cannot_read(path, error) from error
        status = os.fstat(self._file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.is_typed = system.is_terminal(self._file)
        self.bytes_read = 0
        self._head = b""
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head[: len(buffer)]
        self._head = self._head[len(buffer) :]
        if not data and not self._ended:
            data = system.read_some(self._file, len(buffer))
        buffer[: len(data)] = data
        self.bytes_read += len(data)
        return len(data)

    def _head_lines(self) -> list[str]:
        """The whole ones, if there are any."""
        lines = self._head.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        return lines if self._ended or len(lines) == 1 else lines[:-1]

    def _more_is_coming(self) -> bool:
        if self.size is not None or not self._head.lstrip(b"\r\n ").count(b"\n"):
            return True
        pause = _LONG_PAUSE if is_undecided(self._head_lines()) else _PAUSE
        return system.has_input(self._file.fileno(), pause)

    def _format(self) -> Format:
        while len(self._head) < _HEAD_BYTES and not self._ended and self._more_is_coming():
            more = system.read_some(self._file, _HEAD_BYTES)
            self._head += more
            self._ended = not more
        if self._head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in self._head[:256]:
            raise InputError(f"{self.name} is UTF-16 or not text. Save it as UTF-8.")
        return self._asked_for or sniff(self._head_lines(), self._extension, self._columns, self.name)

    def rows(self) -> Iterator[parsing.Parsed]:
        """An input that can't be read at all is refused here, before its first row."""
        format = self.format = self._format()
        self.had_bom = self._head.startswith(codecs.BOM_UTF8)
        if format in ("csv", "tsv"):
            check_utf8("\n".join(self._head_lines()), self.name)
        text = io.TextIOWrapper(io.BufferedReader(self), encoding="utf-8-sig", errors="surrogateescape")
        if format == "lines":
            return parsing.plain_lines(text, was_asked_for=self._asked_for is not None)
        if format == "jsonl":
            return parsing.json_lines(text)
        if format == "json":
            return iter(parsing.json_values(text, self.name))
        return (parsing.Parsed(row.line, row) for row in table_rows(text, self._columns, self.name))
