"""Ways to run the product: its back ends, its commands in a pipe, and its commands in a terminal."""

import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import pyte
import pytest
import torch

from unembed.backends.base import MAX_ROWS, Feed
from unembed.backends.pages import KVSequence
from unembed.engine.pace import Pace

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds; only so that a hang fails instead of lasting
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
RUNTIMES = [
    pytest.param({"backend": "kernels"}, id="kernels"),
    pytest.param({"backend": "torch"}, id="torch"),
    pytest.param({"device": "cuda"}, id="cuda", marks=needs_cuda),
]


def projected(backend, hidden, draft=False):
    return np.stack([row.values for row in backend.project(hidden, draft)])


def feed(backend, sequence, ids, draft=False):
    """The logits after each of these further tokens of a sequence."""
    start = len(sequence)
    for i in range(0, len(ids), MAX_ROWS):
        backend.forward([Feed(sequence, ids[i : i + MAX_ROWS])], draft=draft)
    return projected(backend, sequence.hidden(start), draft)


def logits_of(model, ids, draft=False):
    return feed(model.backend, KVSequence(), ids, draft)


def logprobs_of(model, ids, **options):
    return torch.tensor(logits_of(model, ids, **options)).log_softmax(-1).numpy()


def count_rows(model, monkeypatch):
    """A list that gets the number of tokens in each exact pass from now on, with nothing cached before."""
    model.engine.cache.clear()
    passes, forward = [], model.backend._forward

    def counted(feeds, sites, rewrites, draft):
        if not draft:
            passes.append(sum(len(each.tokens) for each in feeds))
        return forward(feeds, sites, rewrites, draft)

    monkeypatch.setattr(model.backend, "_forward", counted)
    return passes


def command(program, *args):
    return [str(BIN / program), *map(str, args)]


def run(program, *args, stdin=b"", env=None, status=0, **options):
    done = subprocess.run(
        command(program, *args),
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=PATIENCE,
        **options,
    )
    done.out, done.err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.err
    return done


def _no_constants(name):
    raise AssertionError(f"{name} in JSON")


def json_lines(text):
    return [json.loads(line, parse_constant=_no_constants) for line in text.splitlines()]


def run_json(program, *args, **options):
    [result] = json_lines(run(program, *args, "--format", "json", **options).out)
    return result


def refusal(program, *args, status=2, **options):
    """The message of a command that must fail in a line or two, with nothing on stdout."""
    done = run(program, *args, status=status, **options)
    lines = [line for line in done.err.splitlines() if not line.startswith(("Preparing", "Downloading"))]
    assert done.out == ""
    assert 1 <= len(lines) <= 2, done.err
    assert "This is a bug" not in done.err
    return "\n".join(lines)


def cpu_seconds(pid):
    import psutil

    return sum(psutil.Process(pid).cpu_times()[:2])


class Terminal:
    """A command on a pseudo-terminal, with an emulator to read its screen."""

    def __init__(self, *args, columns=80, rows=24, env=None, **streams):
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
        """The scrollback, then the screen."""
        past = ["".join(row[x].data for x in range(self.screen.columns)) for row in self.screen.history.top]
        return [line.rstrip() for line in past + self.screen.display]

    @property
    def text(self):
        return "\n".join(self.lines)

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self.text:
            assert self._read() or (self.process.poll() is None and time.monotonic() < deadline), self.text

    def wait_for_prompt(self):
        while self._read() or self.screen.display[self.screen.cursor.y].rstrip() != ">":
            assert self.process.poll() is None, self.text

    def press(self, keys):
        os.write(self.master, keys.encode())

    def finish(self):
        deadline = time.monotonic() + PATIENCE
        while self._read() or self.process.poll() is None:
            assert time.monotonic() < deadline, self.text
        while self._read():
            pass
        assert termios.tcgetattr(self.slave) == self.mode_before
        assert not self.screen.cursor.hidden
        return self.process.returncode


def always_guess(patch):
    """A tiny model never gains from guesses, and has to be made to use them."""
    patch.setattr(Pace, "is_worth", lambda self, chance: chance > 0)
    patch.setattr(Pace, "asks_for_draft", lambda self, chance: True)
    patch.setattr(Pace, "is_draft_worth", True)
