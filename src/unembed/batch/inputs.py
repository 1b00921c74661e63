"""Reads the rows of a batch's files and pipes in turn, and records where each row came from."""

import codecs
import io
import os
import queue
import re
import stat
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from unembed.batch import formats
from unembed.batch.files import STDIN, InputFormat, cannot_read, check_utf8, name_of
from unembed.batch.tables import IS_QUOTED, table_rows
from unembed.batch.template import RowTemplate
from unembed.errors import InputError
from unembed.systems import system

_READ_AHEAD_ROWS = 128
_HEAD_BYTES = 1 << 18
_WHOLE_LINE = re.compile(rb"\S[^\S\r\n]*[\r\n]")


class LocatedRow(NamedTuple):
    row: Any  # A row that couldn't be parsed is an InputError.
    file: str | None  # The file is named only if the batch has several.
    line: int
    progress: float | None  # This fraction of the input has been read, if the input's length is known.
    had_bom: bool
    keys_vary: bool  # Other rows may have other keys.


class _InputFile(io.RawIOBase):
    """Reads one file or pipe. To detect the format, it looks ahead, but waits only for a pipe's first line."""

    def __init__(self, path: Path, format: InputFormat | None, column: str | None, template_names: list[str]) -> None:
        self.format = format
        self.had_bom = False
        self._column = column
        self._template_names = template_names
        self.name = name_of(path)
        self._path = path
        try:
            self._file = open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN)  # noqa: SIM115
        except OSError as error:
            raise cannot_read(path, error) from error
        self.is_file = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        self.is_interactive = system.is_terminal(self._file)
        self.length = self._count_lines() if self.is_file else 0  # It counts lines, or for the json format rows.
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

    def _should_read_more(self) -> bool:
        return self.is_file or not _WHOLE_LINE.search(self._head) or system.has_input(self._file.fileno(), 0)

    def _read_head(self) -> list[str]:
        """Return the whole lines that have arrived, and keep their bytes to be read again."""
        while len(self._head) < _HEAD_BYTES and not self._ended and self._should_read_more():
            more = system.read_some(self._file, _HEAD_BYTES)
            self._head += more
            self._ended = not more
        if self._head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in self._head[:256]:
            raise InputError(f"{self.name} is UTF-16 or not text. Save it as UTF-8.")
        lines = re.split(r"\r\n|\r|\n", self._head.decode("utf-8-sig", "surrogateescape"))
        return lines if self._ended or len(lines) == 1 else lines[:-1]

    def rows(self) -> Iterator[formats.NumberedRow]:
        """Return an iterator of rows with their line numbers, or raise at once if the input can't be read at all."""
        head = self._read_head()
        is_detected = self.format is None
        self.format = self.format or formats.detect_format(self._path, head, self._column, self._template_names)
        self.had_bom = self._head.startswith(codecs.BOM_UTF8)
        text = io.TextIOWrapper(io.BufferedReader(self), encoding="utf-8-sig", errors="surrogateescape")
        if self.format == "lines":
            return formats.plain_lines(text, reject_json=is_detected)
        if self.format == "jsonl":
            return formats.json_lines(text)
        if self.format == "json":
            values = formats.json_values(text, self.name)
            self.length = len(values)
            return iter(values)
        check_utf8("\n".join(head), self.name)
        columns = self._template_names if self._column is None else [self._column]
        rows = table_rows(text, columns, self.name, self.format != "csv", IS_QUOTED.get(self.format))
        return ((row.line, row) for row in rows)


class BatchInputs:
    """Iterates over the rows of all the inputs.

    If there is a pipe among them, a thread does the reading, so that waiting for a row delays no earlier row's result.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        format: InputFormat | None = None,
        column: str | None = None,
        template: str | None = None,
    ) -> None:
        template_names = [] if template is None else RowTemplate(template).names
        self._files = [_InputFile(path, format, column, template_names) for path in paths]
        self.is_interactive = any(each.is_interactive for each in self._files)
        self.first: LocatedRow | None = None

        # Regular files are opened here, so that a bad one is rejected before any row runs.
        self._opened = {each: each.rows() for each in self._files if each.is_file}
        self._queue: queue.Queue[LocatedRow | Exception | None] | None = None
        if len(self._opened) < len(self._files):
            self._queue = queue.Queue(_READ_AHEAD_ROWS)
            threading.Thread(target=self._fill_queue, daemon=True).start()

    def _read(self) -> Iterator[LocatedRow]:
        several = len(self._files) > 1
        length = sum(each.length for each in self._files)
        finished_length = 0
        for file in self._files:
            for count, (line, row) in enumerate(self._opened.get(file) or file.rows(), 1):
                done = finished_length + min(file.length, count if file.format == "json" else line)
                progress = done / length if len(self._opened) == len(self._files) else None
                keys_vary = several or file.format in ("json", "jsonl")
                yield LocatedRow(row, file.name if several else None, line, progress, file.had_bom, keys_vary)
            finished_length += file.length

    def _fill_queue(self) -> None:
        assert self._queue
        try:
            for located in self._read():
                self._queue.put(located)
        except Exception as error:
            self._queue.put(error)
        self._queue.put(None)

    def ready(self) -> bool:
        """Return whether the next row can be taken without waiting."""
        return self._queue is None or not self._queue.empty()

    def __iter__(self) -> Iterator[LocatedRow]:
        for located in self._read() if self._queue is None else iter(self._queue.get, None):
            if isinstance(located, Exception):
                raise located
            self.first = self.first or located
            yield located
