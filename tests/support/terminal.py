"""Runs a command on a pseudo-terminal."""

import os
import select
import struct
import subprocess
import time

import pyte
import pytest
from rich.terminal_theme import TerminalTheme

from support.running import ON_WINDOWS, TIMEOUT_SECONDS, command

if not ON_WINDOWS:
    import fcntl
    import pty
    import termios

_UNUSED_PALETTE = [(0, 0, 0)] * 8  # No view uses the first 16 colours, which differ between terminals.
THEMES = {
    "dark": TerminalTheme((24, 24, 27), (225, 225, 225), _UNUSED_PALETTE),
    "light": TerminalTheme((255, 255, 255), (24, 24, 27), _UNUSED_PALETTE),
}


class Terminal:
    """A command on a pseudo-terminal, with an emulator to read its screen."""

    def __init__(self, *args, columns=80, rows=24, env=None, **streams):
        if ON_WINDOWS:
            pytest.skip("Windows has no pseudo-terminals")
        self.master, self.slave = pty.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        self.mode_before, self.raw = termios.tcgetattr(self.slave), b""
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream = pyte.ByteStream(self.screen)
        self.screen.write_process_input = self.press  # so that it answers where the cursor is
        inherited = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            command(*args),
            env=inherited | {"TERM": "xterm-256color"} | (env or {}),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(2, termios.TIOCSCTTY, 0),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave) | streams,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.process:
            self.process.kill()
        os.close(self.master)
        os.close(self.slave)

    def _read(self):
        if ready := select.select([self.master], [], [], 0.02)[0]:
            data = os.read(self.master, 1 << 16)
            self.raw += data
            self._stream.feed(data)
        return ready

    @property
    def lines(self):
        """List the scrollback's lines and then the screen's."""
        past = ["".join(row[x].data for x in range(self.screen.columns)) for row in self.screen.history.top]
        return [line.rstrip() for line in past + self.screen.display]

    @property
    def text(self):
        return "\n".join(self.lines)

    def wait_for(self, text):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while text not in self.text:
            assert self._read() or (self.process.poll() is None and time.monotonic() < deadline), self.text

    def wait_for_prompt(self):
        while self._read() or self.screen.display[self.screen.cursor.y].rstrip() != ">":
            assert self.process.poll() is None, self.text

    def press(self, keys):
        os.write(self.master, keys.encode())

    def finish(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self._read() or self.process.poll() is None:
            assert time.monotonic() < deadline, self.text
        while self._read():
            pass
        assert termios.tcgetattr(self.slave) == self.mode_before
        assert not self.screen.cursor.hidden
        return self.process.returncode
