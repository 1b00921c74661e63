"""Open a model on the kernels, first making whatever the cache lacks."""

import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from unembed import errors
from unembed.backends.cpu import cache
from unembed.backends.cpu.backend import KernelBackend
from unembed.backends.cpu.target import KernelsUnavailable, host_target
from unembed.checkpoint.locate import Checkpoint

log = logging.getLogger(__name__)
Job = dict[str, Any]


def _file_stamp(path: Path) -> tuple[object, ...]:
    status = path.stat()  # unlike the modification time, the change time can't be set back
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def open_kernels(checkpoint: Checkpoint, threads: int, int8: bool, sample: Callable[[], list[int]]) -> KernelBackend:
    """`sample` gives the tokens of some ordinary text, which quantising measures the activations on."""
    target, code = host_target(), cache.code_stamp()
    model_stamp = cache.digest(code, checkpoint.config, [_file_stamp(path) for path in checkpoint.weights])
    try:
        folder = cache.private_folder()
        kernels_path = folder / f"kernels-{cache.digest(astuple(target))}"
        model_path = folder / f"model-{cache.digest(str(checkpoint.weights[0]), target.lanes, int8)}"
        kernels, model = cache.read(kernels_path, code), cache.read(model_path, model_stamp)
        if not (kernels and model):
            jobs: list[Job] = [
                {"path": str(kernels_path), "stamp": code, "target": asdict(target)},
                {"path": str(model_path), "stamp": model_stamp, "lanes": target.lanes, "int8": int8},
            ]
            if not model:
                _check_room(checkpoint, folder)
                jobs[1] |= {"config": checkpoint.config, "sample": sample()}
                jobs[1] |= {"weights": [str(path) for path in checkpoint.weights]}
            _build([job for job, ready in zip(jobs, (kernels, model), strict=True) if not ready], checkpoint.name)
            kernels, model = cache.read(kernels_path, code), cache.read(model_path, model_stamp)
    except OSError as error:
        raise KernelsUnavailable(
            f"Can't write to the cache {cache.location()} ({error.strerror}). Set UNEMBED_CACHE to a folder with room."
        ) from error
    if not (kernels and model):
        raise errors.UnembedError(f"The prepared copy of {checkpoint.name} changed as it was opened. Try again.")
    return KernelBackend(checkpoint.spec, kernels, model, threads)


def _check_room(checkpoint: Checkpoint, folder: Path) -> None:
    import errno
    import shutil

    from unembed.backends.machine import require_memory

    require_memory(checkpoint.size * 3 // 2, f"Preparing {checkpoint.name}")
    if shutil.disk_usage(folder).free < checkpoint.size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _build(jobs: list[Job], name: str) -> None:
    """Run the jobs side by side in other processes, which take torch's and Numba's memory with them when they end."""
    import subprocess
    import tempfile

    from unembed.backends.cpu import worker

    def report(done: float) -> None:
        log.info("Preparing %s for this CPU (once)", name, extra={"done": done})

    report(0.0)
    with ExitStack() as stack:
        started, here = [], []
        for job in jobs:
            lock = stack.enter_context(cache.locked(Path(job["path"])))
            if cache.read(Path(job["path"]), job["stamp"]):  # another process got there first
                continue
            if "weights" in job and "torch" in sys.modules:
                here.append(job)
                continue
            orders, noise = (stack.enter_context(tempfile.TemporaryFile("w+", dir=cache.location())) for _ in range(2))
            json.dump(job, orders)
            orders.seek(0)
            command = [sys.executable, "-P", "-m", worker.__name__]
            env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            process = subprocess.Popen(
                command, stdin=orders, stdout=subprocess.PIPE, stderr=noise, text=True, env=env, pass_fds=[lock]
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, noise))
        for job in here:
            worker.build(job, report)
        for process, noise in reversed(started):
            for line in process.stdout or ():
                worker.relay(line, report)
            if process.wait():
                noise.seek(0)
                cause = (noise.read().strip() or f"status {process.returncode}; out of memory?").splitlines()[-1]
                raise KernelsUnavailable(f"Preparing {name} failed ({cause}).")
    report(1.0)
