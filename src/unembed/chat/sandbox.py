"""Render chat templates in a worker process, which all models share and which exits with this one.

A template is untrusted code. Jinja's ImmutableSandboxedEnvironment keeps it from the system, but limits neither time
nor memory. `{{ 9 ** 999999999 }}` or `{{ 'a' * 1500000000 }}` is a single operation in C, which a check between steps
can't stop, and a limit on memory applies to a whole process. The worker also imports Jinja, about 55 ms of CPU time,
while the model loads.
"""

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

TIMEOUT_SECONDS = 3
_MAX_EXTRA_CHARACTERS = 1 << 20  # A template may write this much, beyond twice the size of its input.


class TemplateLimitError(CheckpointError):
    """A template ran out of time or memory, so there is no point in trying it on other messages."""


class _Sandbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: Popen[bytes] | None = None

    def start(self) -> Popen[bytes]:
        if self._worker is None or self._worker.poll() is not None:
            script = str(Path(__file__).with_name("sandbox_worker.py"))
            self._worker = start_python("-S", script, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, **system.DETACHED)
        return self._worker

    def request(self, line: bytes) -> dict[str, Any]:
        """Send a request and return the reply, which is empty if the worker exited first."""
        with self._lock:
            worker = self.start()
            reply: dict[str, Any] = {}
            assert worker.stdin and worker.stdout
            try:
                with suppress(OSError):  # The worker has exited.
                    worker.stdin.write(line + b"\n")
                    worker.stdin.flush()
                    reply = json.loads(worker.stdout.readline() or "{}")
            finally:
                # A late reply would be mistaken for the next request's, and memory that ran out may stay in use.
                if not reply or "out_of_memory" in reply:
                    worker.kill()
                    worker.wait()
            return reply


# The key is a process id, since a forked child must not talk to its parent's worker.
_sandboxes = defaultdict[int, _Sandbox](_Sandbox)


def warm_up() -> None:
    """Start the worker early, so that its start-up overlaps with other work."""
    _sandboxes[os.getpid()].start()


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Render the template `source` with `variables`, which must be JSON data."""
    size = len(json.dumps(variables, ensure_ascii=False))
    request = {
        "source": source,
        "variables": variables,
        "max_length": 2 * size + _MAX_EXTRA_CHARACTERS,
        "seconds": TIMEOUT_SECONDS,
    }
    reply = _sandboxes[os.getpid()].request(json.dumps(request).encode())
    if not reply:
        raise TemplateLimitError(
            f"The model's chat template didn't finish within {TIMEOUT_SECONDS} seconds, and was stopped."
        )
    if "rejection" in reply:
        raise InputError(f"The chat template refuses these messages: {reply['rejection']}")
    if "failure" in reply:
        error = TemplateLimitError if "out_of_memory" in reply else CheckpointError
        raise error(f"The model's chat template failed ({reply['failure']}).")
    return str(reply["text"])
