"""Lets the threads that wait on an engine take turns at driving it."""

import threading
from collections.abc import Callable

from unembed.engine.signals import HeldSignals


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
