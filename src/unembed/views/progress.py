"""Progress and notices on stderr."""

import logging
import sys
import time
from typing import TYPE_CHECKING

from unembed.views.escape import inert

if TYPE_CHECKING:
    from unembed.views.screen import Screen


class ProgressBar:
    """Drawn only on a terminal, and only when told of progress, so an idle command stays idle."""

    def __init__(self, after: float = 0.3) -> None:
        self._due = time.monotonic() + after
        self._screen: Screen | None = None  # while the bar is on it

    def update(self, label: str, done: float | None) -> None:
        if time.monotonic() < self._due or not sys.stderr.isatty():
            return
        from unembed.views.lines import ACCENT, crop
        from unembed.views.screen import Screen

        screen = self._screen or Screen(sys.stderr)
        filled = round(20 * (done or 0))
        meter = [] if done is None else [("━" * filled, ACCENT), ("─" * (20 - filled) + f" {done:4.0%} ", "dim")]
        if screen.can_redraw:
            screen.redraw([], [crop([*meter, (inert(label), "")], screen.size[0])])
            self._due, self._screen = time.monotonic() + 0.1, screen

    def clear(self) -> None:
        if self._screen:
            self._screen.redraw([], [])
            self._due, self._screen = 0.0, None

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *error: object) -> None:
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
