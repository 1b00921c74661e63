"""Progress and notices on stderr."""

import logging
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from unembed.systems import system
from unembed.views.escape import escape_controls

if TYPE_CHECKING:
    from unembed.views.screen import Screen

_SECONDS_TO_ESTIMATE = 2


class ProgressBar:
    """A bar that appears on a terminal `after` some seconds. It has no timer, so an idle command stays idle."""

    showing: ClassVar[ProgressBar | None] = None

    def __init__(self, after: float = 0.3) -> None:
        self._due = time.monotonic() + after
        self._screen: Screen | None = None  # is set while the bar is showing
        self._shown = 0.0  # the fraction done that the bar shows
        self._first: tuple[float, float] | None = None  # the time and the share done at the first sign of progress

    def reset(self) -> None:
        """Forget the rate of progress, because another task starts."""
        self._first = None

    def _time_left(self, done: float | None) -> str:
        if not done:
            return ""
        self._first = self._first or (time.monotonic(), done)
        spent, progress = time.monotonic() - self._first[0], done - self._first[1]
        if spent < _SECONDS_TO_ESTIMATE or progress <= 0:
            return ""
        seconds = spent * (1 - done) / progress
        size, unit = (3600, "h") if seconds > 7200 else (60, "min") if seconds > 90 else (1, "s")
        return f"({seconds / size:.0f} {unit} left) "

    def update(self, label: str, done: float | None) -> None:
        time_left = self._time_left(done)
        # Rows finish in bursts, after which the bar mustn't be left far behind.
        has_moved = self._screen is not None and abs((done or 0) - self._shown) >= 0.005
        if (time.monotonic() < self._due and not has_moved) or not system.is_terminal(sys.stderr):
            return
        # These import Rich, which a command that shows no bar shouldn't wait for.
        from unembed.views.colours import ACCENT
        from unembed.views.lines import crop
        from unembed.views.screen import Screen

        screen = self._screen or Screen(sys.stderr)
        filled = round(20 * (done or 0))
        rest = "─" * (20 - filled)
        meter = [] if done is None else [("━" * filled, ACCENT), (f"{rest} {done:4.0%} {time_left}", "dim")]
        if screen.can_redraw:
            screen.redraw([], [crop([*meter, (escape_controls(label), "")], screen.size[0])])
            self._due = time.monotonic() + 0.1
            self._screen = screen
            self._shown = done or 0
            ProgressBar.showing = self

    def counting(self, things: str) -> Callable[[int, int], None]:
        """Return a progress callback, which labels the bar with how many `things` are done."""
        return lambda done, total: self.update(f"{done:,} of {total:,} {things}", done / total)

    def clear(self) -> None:
        if self._screen:
            self._screen.redraw([], [])
            self._due = 0.0
            self._screen = None

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()


def write_message(message: str) -> None:
    """Write a line to stderr, in place of any progress bar."""
    if ProgressBar.showing:
        ProgressBar.showing.clear()
    sys.stderr.write(f"{escape_controls(message)}\n")


class LogHandler(logging.Handler):
    """Shows each of the package's log messages once. On a terminal, a record with a `done` fraction is a bar."""

    def __init__(self) -> None:
        super().__init__()
        self.bar = ProgressBar(after=0)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        done = getattr(record, "done", None)
        if done is not None and done < 1 and system.is_terminal(sys.stderr):
            self.bar.update(record.getMessage(), done)
            return
        if done is not None:
            self.bar.reset()
        self.bar.clear()
        if not done and record.getMessage() not in self._seen:
            self._seen.add(record.getMessage())
            write_message(record.getMessage())
