"""Single key presses from the terminal, even when stdin is a pipe."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from select import select


@contextmanager
def keyboard(on_resume: Callable[[], object]) -> Iterator[Callable[[], bytes] | None]:
    """Yields a function that waits for a key, or None without a terminal. Meanwhile typing isn't echoed.

    `on_resume` is called when the job continues after Ctrl-Z.
    """
    with ExitStack() as stack:
        wait = None
        with suppress(ImportError, OSError):
            import termios
            import tty

            terminal = os.open("/dev/tty", os.O_RDONLY)
            stack.callback(os.close, terminal)
            if os.tcgetpgrp(terminal) == os.getpgrp():  # a background job would be stopped for changing the mode
                stack.callback(termios.tcsetattr, terminal, termios.TCSADRAIN, termios.tcgetattr(terminal))
                tty.setcbreak(terminal, termios.TCSADRAIN)

                def resume(*_: object) -> None:
                    if os.tcgetpgrp(terminal) == os.getpgrp():
                        tty.setcbreak(terminal, termios.TCSADRAIN)
                    on_resume()

                stack.callback(signal.signal, signal.SIGCONT, signal.signal(signal.SIGCONT, resume))

                def wait() -> bytes:
                    key = os.read(terminal, 1)
                    return key + os.read(terminal, 2) if key == b"\x1b" and select([terminal], [], [], 0)[0] else key

        yield wait
