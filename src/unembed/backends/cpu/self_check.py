"""Tries newly compiled kernels in a process of its own, where a crash does no harm.

As a program, it says when it is ready, reads the machine code from stdin, and writes what is wrong or a blank line.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable

from unembed.systems.subprocesses import line_to_parent, start_python

MAX_SECONDS = 300  # it takes under one, but may be on a busy or emulated machine
_READY = "ready"
_STOPPED = (1, -9, -15)  # by an error in Python, SIGKILL or SIGTERM, none of which is a verdict on the kernels


def checked(compile_code: Callable[[], bytes], lanes: int) -> tuple[bytes, str | None]:
    """The code, and its fault if it has one. The child imports torch and makes its model while the code compiles."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with start_python("-m", __name__, str(lanes), env={"OMP_NUM_THREADS": "1"}, **pipes) as child:
        try:
            code = compile_code()
            assert child.stdout
            if child.stdout.readline().strip() != _READY.encode():  # which is no fault of the kernels'
                raise RuntimeError("The kernels' self-check could not start.")
            verdict, _ = child.communicate(code, MAX_SECONDS)
        except subprocess.TimeoutExpired:
            return code, "they hung"
        finally:
            child.kill()
    if child.returncode in _STOPPED:
        raise RuntimeError("The kernels' self-check was stopped, or ran out of memory.")
    if child.returncode:
        return code, f"they crashed with status {child.returncode}"
    return code, verdict.decode().strip() or None


def _main() -> None:
    import torch

    from unembed.backends.cpu.self_test_model import SelfTestModel

    messages = line_to_parent()

    def conclude(fault: str | None) -> None:
        messages.write(f"{fault or ''}\n")
        os._exit(0)  # unloading torch takes a noticeable time

    with torch.no_grad():
        specimen = SelfTestModel(lanes=int(sys.argv[1]))
    messages.write(f"{_READY}\n")
    if code := sys.stdin.buffer.read():  # or else the parent has gone
        # On Windows, ctypes turns a crash into an OSError, in whichever thread it happens.
        threading.excepthook = lambda failure: conclude(f"they crashed ({failure.exc_value})")
        try:
            conclude(specimen.mismatch(code))
        except OSError as error:
            conclude(f"they crashed ({error})")


if __name__ == "__main__":
    _main()
