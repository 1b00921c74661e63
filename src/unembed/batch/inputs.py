"""The rows of all a batch's inputs in turn, and where each came from."""

import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from unembed.batch.template import RowTemplate
from unembed.cli.batch.source import RowSource
from unembed.cli.options import Input, InputFormat
from unembed.cli.prompt_input import paths_of
from unembed.errors import InputError

_READ_AHEAD = 128


class LocatedRow(NamedTuple):
    row: Any  # for the API, which may be an error
    file: str | None  # if there are several
    line: int
    share: float | None  # of the input, up to this row
    had_bom: bool
    may_differ: bool  # whether other rows may have other keys


class BatchInputs:
    """With a pipe among them, they are read on another thread, so that waiting for a row holds up no answer."""

    def __init__(
        self, source: Input, format: InputFormat | None = None, column: str | None = None, template: str | None = None
    ) -> None:
        if source.ids is not None:
            raise InputError('--ids is one prompt. In a batch, give rows such as {"ids": [464, 3797]}.')
        paths = paths_of(source)
        if source.text is not None and source.text != "-":
            paths.append(Path(source.text))
        template_names = [] if template is None else RowTemplate(template).names
        self._sources = [RowSource(path, format, column, template_names) for path in paths]
        self.is_typed = any(each.is_typed for each in self._sources)
        self.first: LocatedRow | None = None

        # Files are looked at now, so that one that is refused is refused before any row runs.
        self._opened = {each: each.rows() for each in self._sources if each.is_file}
        self._queue: queue.Queue[LocatedRow | Exception | None] | None = None
        if len(self._opened) < len(self._sources):
            self._queue = queue.Queue(_READ_AHEAD)
            threading.Thread(target=self._fill, daemon=True).start()

    def _placed_rows(self) -> Iterator[LocatedRow]:
        several = len(self._sources) > 1
        length = sum(each.length for each in self._sources)
        before = 0  # the length of the sources that are done
        for source in self._sources:
            for count, (line, row) in enumerate(self._opened.get(source) or source.rows(), 1):
                done = before + min(source.length, count if source.format == "json" else line)
                share = done / length if len(self._opened) == len(self._sources) else None
                may_differ = several or source.format in ("json", "jsonl")
                yield LocatedRow(row, source.name if several else None, line, share, source.had_bom, may_differ)
            before += source.length

    def _fill(self) -> None:
        assert self._queue
        try:
            for placed in self._placed_rows():
                self._queue.put(placed)
        except Exception as error:
            self._queue.put(error)
        self._queue.put(None)

    def ready(self) -> bool:
        return self._queue is None or not self._queue.empty()

    def __iter__(self) -> Iterator[LocatedRow]:
        for placed in self._placed_rows() if self._queue is None else iter(self._queue.get, None):
            if isinstance(placed, Exception):
                raise placed
            self.first = self.first or placed
            yield placed
