"""--batch: rows from lines of input, and results to lines of output."""

import json
import os
import queue
import re
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from unembed.cli.command import complain
from unembed.cli.options import Input
from unembed.cli.reading import check_utf8, open_text, reads_stdin
from unembed.errors import InputError, UnembedError
from unembed.text.prompts import MAX_TEXT, BatchRow
from unembed.views.escape import one_line
from unembed.views.progress import ProgressBar
from unembed.views.records import record, write_json

_READ_AHEAD = 128
_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
Numbered = tuple[int, str | UnembedError]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _parse(line: str) -> str | dict[str, Any]:
    check_utf8(line, "The line")
    if _ARRAY.match(line):
        raise InputError("The line starts a JSON array, but rows go one to a line. Convert it with `jq -c '.[]'`.")
    if not line.lstrip().startswith("{"):
        return line
    try:
        row: dict[str, Any] = json.loads(line, parse_constant=_refuse_constant)
        json.dumps(row.get("id"), allow_nan=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(
            f"The line starts with {{ but is not valid JSON ({cause}). Write a whole object a line."
        ) from error
    return row


class Rows:
    """A pipe is read on another thread, so that waiting for a row never holds up the answers to earlier ones."""

    def __init__(self, source: Input, adapt: Callable[[str | dict[str, Any]], BatchRow]) -> None:
        self._adapt = adapt
        self._file = open_text(None if reads_stdin(source) else source.file or Path(source.text or ""))
        status = os.fstat(self._file.fileno())
        self._size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        self._read, self._typed = 0, self._file.isatty()
        self._lines, self._queue = self._numbered(), queue.Queue[Numbered | None](_READ_AHEAD)
        self._unanswered: deque[tuple[int, int, dict[str, Any]]] = deque()
        if not self._size:
            threading.Thread(target=self._fill, args=(self._lines,), daemon=True).start()
            self._lines = iter(self._queue.get, None)

    def _numbered(self) -> Iterator[Numbered]:
        number = 0
        try:
            with self._file as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT + 1), ""), 1):
                    self._read += len(line)
                    if len(line.removesuffix("\n")) > MAX_TEXT:
                        yield number, InputError(f"The line is over the limit of {MAX_TEXT:,} characters.")
                        while line and not line.endswith("\n"):
                            line = file.readline(MAX_TEXT)
                    elif line.strip():
                        yield number, line.removesuffix("\n")
        except OSError as error:
            yield number + 1, UnembedError(f"The input can't be read any further ({error.strerror}).")

    def _fill(self, lines: Iterator[Numbered]) -> None:
        for line in lines:
            self._queue.put(line)
        self._queue.put(None)

    def ready(self) -> bool:
        return bool(self._size) or not self._queue.empty()

    def __iter__(self) -> Iterator[BatchRow]:
        for number, line in self._lines:
            row: BatchRow
            label = {}
            try:
                if isinstance(line, UnembedError):
                    raise line
                parsed = _parse(line)
                label = {"id": parsed["id"]} if isinstance(parsed, dict) and "id" in parsed else {}
                row = self._adapt(parsed)
            except UnembedError as error:
                row = error
            self._unanswered.append((number, self._read, label))
            yield row

    def write(
        self,
        results: Iterable[Any],
        as_text: Callable[[Any], str] | None,
        shortfall: Callable[[Any], str | None] = lambda result: None,
    ) -> None:
        """A line a result: JSON, or else its text. Exits with status 1 if any row failed."""
        failed, started = 0, time.monotonic()
        with ProgressBar(after=0) as bar:
            if self._typed:
                complain("Type a row a line, and Ctrl-D to end.")
            else:
                bar.update("Running the first rows", 0 if self._size else None)
            for count, result in enumerate(results, 1):
                number, read, label = self._unanswered.popleft()
                is_error = isinstance(result, UnembedError)
                problem = str(result) if is_error else shortfall(result)
                failed += bool(problem)
                if sys.stdout.isatty() or problem:
                    bar.clear()
                if as_text:
                    sys.stdout.write(f"{'' if problem else one_line(as_text(result))}\n")
                    sys.stdout.flush()
                else:
                    failure = {"line": number, "error": problem} if problem else {}
                    write_json(sys.stdout, label | failure | ({} if is_error else record(result)))
                if problem:
                    complain(f"Error in line {number}: {problem}")
                rate = count / (time.monotonic() - started)
                if not self._typed:
                    bar.update(f"{count:,} rows, {rate:,.1f} a second", read / self._size if self._size else None)
        if failed:
            raise typer.Exit(1)
