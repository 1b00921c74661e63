"""Lets the threads that wait on an engine take turns at driving it."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class StepLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.driver: int | None = None  # the thread that is in a step

    def drive(self, step: Callable[[], None], until: Callable[[], object]) -> None:
        """Step, or wait while another thread does."""
        me = threading.get_ident()
        while not until():
            signals = HeldSignals()
            try:
                with self._changed:
                    self._changed.wait_for(lambda: self.driver is None or until())
                    if self.driver is not None:
                        return
                    self.driver = me
                signals.hold()
                while not until() and not signals.waiting:
                    step()
                    with self._changed:
                        self._changed.notify_all()
            finally:
                if self.driver == me:
                    with self._changed:
                        self.driver = None
                        self._changed.notify_all()
                signals.release()


_HELD_BACK = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]  # Ctrl-C, and timeouts


class HeldSignals:
    """A first signal waits for `release`. A second one, as from a user who presses again, is handled at once."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}  # the program's own, while ours is in their place
        self.waiting: list[int] = []

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _HELD_BACK:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._arrived)

    def _arrived(self, number: int, frame: FrameType | None) -> None:
        if number in self.waiting:
            self.waiting.remove(number)
            self._handlers[number](number, frame)
        else:
            self.waiting.append(number)

    def release(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in self.waiting:
            self._handlers[number](number, None)
