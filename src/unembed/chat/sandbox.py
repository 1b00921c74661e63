"""Has chat templates rendered by `sandbox_worker.py`: one process for all models, which ends when this one does."""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from unembed.errors import CheckpointError, InputError
from unembed.systems import system
from unembed.systems.subprocesses import start_python

MAX_SECONDS = 3
_MAX_ADDED = 1 << 20  # characters that a template may write, beyond twice what it is given


class Runaway(CheckpointError):
    """A template ran out of time, and would again."""


class _Sandbox:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._worker: Popen[bytes] | None = None

    def start(self) -> Popen[bytes]:
        if self._worker is None or self._worker.poll() is not None:
            script = str(Path(__file__).with_name("sandbox_worker.py"))
            self._worker = start_python("-S", script, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, **system.APART)
        return self._worker

    def ask(self, request: bytes) -> bytes:
        """The reply, or nothing if the worker ended first."""
        with self._turn:
            worker = self.start()
            reply = b""
            assert worker.stdin and worker.stdout
            try:
                with suppress(OSError):  # it has ended
                    worker.stdin.write(request + b"\n")
                    worker.stdin.flush()
                    reply = worker.stdout.readline()
            finally:
                if not reply:  # a late one would be taken for the reply to the next request
                    worker.kill()
                    worker.wait()
            return reply


_sandboxes = defaultdict[int, _Sandbox](_Sandbox)  # by process id, since a forked child must not talk to its parent's


def warm_up() -> None:
    """Let the worker start while this process does something else."""
    _sandboxes[os.getpid()].start()


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The variables must be plain data."""
    size = len(json.dumps(variables, ensure_ascii=False))
    request = {"source": source, "variables": variables, "max_length": 2 * size + _MAX_ADDED, "seconds": MAX_SECONDS}
    line = _sandboxes[os.getpid()].ask(json.dumps(request).encode())
    if not line:
        raise Runaway(f"The model's chat template didn't finish within {MAX_SECONDS} seconds, and was stopped.")
    reply = json.loads(line)
    if "refusal" in reply:
        raise InputError(f"The chat template refuses these messages: {reply['refusal']}")
    if "failure" in reply:
        raise CheckpointError(f"The model's chat template failed ({reply['failure']}).")
    return str(reply["text"])
