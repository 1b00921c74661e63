"""Make one cache entry. As a program, it reads the order from stdin and writes a JSON message a line."""

import json
import os
import pickle
import sys
from collections.abc import Callable

from unembed.backends import cache
from unembed.backends.cpu import integrity
from unembed.backends.cpu.build_jobs import BuildJob, KernelsBuildJob
from unembed.errors import CheckpointError
from unembed.systems.subprocesses import line_to_parent

type Report = Callable[[float], None]


def make(order: BuildJob, report: Report) -> None:
    with cache.create(order.path, order.stamp) as writer:
        if isinstance(order, KernelsBuildJob):
            from unembed.backends.cpu.compile import compile_kernels
            from unembed.backends.cpu.self_check import checked

            code, writer.manifest["fault"] = checked(lambda: compile_kernels(order.target), order.target.lanes)
            writer.write_checked("code", code)
        else:
            import torch

            from unembed.backends.cpu.convert import convert

            with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):  # whatever the caller set
                convert(writer, order, report)
    integrity.vouch_for(order.path)


def relay(line: str, report: Report) -> None:
    """In the parent, act on one of the worker's messages."""
    kind, value = json.loads(line)
    if kind == "checkpoint":
        raise CheckpointError(value)
    if kind == "system":
        raise OSError(*value)
    report(value)


def _main() -> None:
    messages = line_to_parent()

    def send(kind: str, value: object) -> None:
        messages.write(json.dumps([kind, value]) + "\n")

    try:
        make(pickle.load(sys.stdin.buffer), lambda done: send("done", done))
    except CheckpointError as error:
        send("checkpoint", str(error))
    except OSError as error:
        send("system", [error.errno, error.strerror or str(error)])
    os._exit(0)  # unloading torch or Numba takes a noticeable time


if __name__ == "__main__":
    _main()
