"""Test newly compiled kernels in a separate process, where a crash does no harm.

As a program, this module says when it is ready, reads machine code from stdin, and writes a fault or a blank line.
"""

import gc
import os
import subprocess
import sys
import threading
from collections.abc import Callable

from unembed.backends.cpu.target import Target
from unembed.systems.subprocesses import pipe_to_parent, start_python

_TIMEOUT_SECONDS = 300  # the check takes under a second, but the machine may be busy or emulated
_READY = "ready"
_INTERRUPTED_STATUSES = (1, -9, -15)  # an error in Python, SIGKILL or SIGTERM, which aren't the kernels' fault


def compile_and_check(compile_code: Callable[[], bytes], target: Target) -> tuple[bytes, str | None]:
    """Return the machine code and its fault, if any. The child builds its test model while `compile_code` runs."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    arguments = "-m", __name__, str(target.lanes), str(int(target.has_blocks))
    with start_python(*arguments, env={"OMP_NUM_THREADS": "1"}, **pipes) as child:
        try:
            code = compile_code()
            assert child.stdout
            if child.stdout.readline().strip() != _READY.encode():  # which is no fault of the kernels'
                raise RuntimeError("The kernels' self-check could not start.")
            verdict, _ = child.communicate(code, _TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return code, "they hung"
        finally:
            child.kill()
    if child.returncode in _INTERRUPTED_STATUSES:
        raise RuntimeError("The kernels' self-check was stopped, or ran out of memory.")
    if child.returncode:
        return code, f"they crashed with status {child.returncode}"
    return code, verdict.decode().strip() or None


def _main() -> None:
    gc.disable()  # which speeds up importing torch
    import torch

    from unembed.backends.cpu.self_test_model import SelfTestModel

    messages = pipe_to_parent()

    def exit_with(fault: str | None) -> None:
        messages.write(f"{fault or ''}\n")
        os._exit(0)  # unloading torch takes a noticeable time

    with torch.no_grad():
        model = SelfTestModel(lanes=int(sys.argv[1]), has_blocks=bool(int(sys.argv[2])))
    messages.write(f"{_READY}\n")
    if code := sys.stdin.buffer.read():  # or else the parent has gone
        # On Windows, ctypes turns a crash into an OSError, in whichever thread it happens.
        threading.excepthook = lambda failure: exit_with(f"they crashed ({failure.exc_value})")
        try:
            exit_with(model.mismatch(code))
        except OSError as error:
            exit_with(f"they crashed ({error})")


if __name__ == "__main__":
    _main()
