"""Compiles a model's kernels into Triton's cache and tries them, in a process of its own.

As a program, it takes a cache entry's path and stamp and a device, reads a CudaSelfTestModel from stdin, and writes
the result in that entry. It may outlive the command that started it, so that even a short command leaves the kernels
compiled.
"""

import os
import pickle
import sys
from pathlib import Path

from unembed.backends import cache


def _fault(device: str) -> str | None:
    import torch

    try:
        fault: str | None = pickle.load(sys.stdin.buffer).mismatch(device)
    except Exception as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError) or "out of memory" in str(error):
            raise  # which says nothing about the kernels
        return f"{type(error).__name__}: {str(error).strip().rpartition('\n')[2]}"
    return fault


def _main(path: Path, stamp: str, device: str) -> None:
    with cache.locked(path):  # before torch is imported, so that a process that only waits is small
        if not cache.read(path, stamp):
            fault = _fault(device)
            with cache.create(path, stamp) as writer:
                writer.manifest["fault"] = fault
    os._exit(0)  # unloading torch takes a noticeable time


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *sys.argv[2:])
