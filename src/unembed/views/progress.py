"""Progress and notices on stderr."""

import logging
import sys
import time
from types import TracebackType

from unembed.views.escape import inert


class ProgressBar:
    """Drawn only on a terminal, and only when told of progress, so an idle command stays idle."""

    def __init__(self, after: float = 0.3) -> None:
        self._due, self._shown = time.monotonic() + after, False

    def update(self, label: str, done: float | None) -> None:
        if time.monotonic() < self._due or not sys.stderr.isatty():
            return
        from unembed.views.lines import ACCENT, crop
        from unembed.views.screen import Screen

        self._screen = self._screen if self._shown else Screen(sys.stderr)
        filled = round(20 * (done or 0))
        meter = [] if done is None else [("━" * filled, ACCENT), ("─" * (20 - filled) + f" {done:4.0%} ", "dim")]
        if self._screen.can_redraw:
            self._screen.redraw([], [crop([*meter, (inert(label), "")], self._screen.size[0])])
            self._due, self._shown = time.monotonic() + 0.1, True

    def clear(self) -> None:
        if self._shown:
            self._screen.redraw([], [])
            self._due, self._shown = 0.0, False

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.clear()


class Notices(logging.Handler):
    """Shows the package's log. Records with a `done` share make a bar on a terminal, and one line elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self.bar = ProgressBar(after=0)

    def emit(self, record: logging.LogRecord) -> None:
        done = getattr(record, "done", None)
        if done is not None and done < 1 and sys.stderr.isatty():
            self.bar.update(record.getMessage(), done)
            return
        self.bar.clear()
        if not done:
            sys.stderr.write(f"{inert(record.getMessage())}\n")
