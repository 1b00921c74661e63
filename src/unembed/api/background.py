"""Prepare a model's draft after a command has ended, for later runs. As a program, this module does that."""

import json
import logging
import sys
from contextlib import suppress
from dataclasses import asdict

from unembed.backends import cache
from unembed.loaded_model import LoadedModel
from unembed.settings.runtime import Runtime
from unembed.systems import system

log = logging.getLogger(__name__)


def prepare_draft(name: str, runtime: Runtime) -> None:
    """Start a process of low priority that outlives this one."""
    from subprocess import DEVNULL

    from unembed.systems.subprocesses import start_python

    log.info("Preparing a draft model in the background (once), which will make later runs faster.")
    with suppress(OSError):  # The draft only adds speed.
        arguments = "-m", __name__, name, json.dumps(asdict(runtime))
        start_python(*arguments, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, **system.DETACHED)


if __name__ == "__main__":
    from filelock import lock_descriptor

    system.lower_own_priority()
    with (cache.private_folder() / "background.lock").open("a") as lock:
        if lock_descriptor(lock.fileno(), blocking=False):  # or a loop of commands would leave a queue of processes
            _ = LoadedModel(sys.argv[1], Runtime(**json.loads(sys.argv[2]))).speculator
