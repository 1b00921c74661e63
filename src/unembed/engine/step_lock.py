"""The lock that lets one thread at a time run an engine's steps."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# These are the signals of Ctrl-C and of timeouts, whose handlers usually raise.
_DEFERRED_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]


class _DeferredSignals:
    """Keep a signal's handler from raising in the middle of a step, where it would break other callers' jobs.

    A first signal waits for `release`. A second, as from a user who presses Ctrl-C again, is handled at once.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}  # These are the program's own handlers, while ours is in their place.
        self.pending: list[int] = []

    def defer(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _DEFERRED_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number in self.pending:
            self.pending.remove(number)
            self._handlers[number](number, frame)
        else:
            self.pending.append(number)

    def release(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in self.pending:
            self._handlers[number](number, None)


class StepLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.owner: int | None = None  # This is the id of the thread that is taking steps.

    def run_until(self, condition: Callable[[], object], step: Callable[[], None]) -> None:
        """Call `step` until `condition` is true, or wait while another thread does."""
        thread = threading.get_ident()
        while not condition():
            signals = _DeferredSignals()
            try:
                with self._changed:
                    self._changed.wait_for(lambda: self.owner is None or condition())
                    if self.owner is not None:
                        return
                    self.owner = thread
                signals.defer()
                while not condition() and not signals.pending:
                    step()
                    with self._changed:
                        self._changed.notify_all()
            finally:
                if self.owner == thread:
                    with self._changed:
                        self.owner = None
                        self._changed.notify_all()
                signals.release()
