"""Build cache entries in parallel worker processes, whose exit gives back the memory of torch and Numba.

As a program, this module is a worker: it reads a pickled job from stdin, and writes a JSON message on each line.
"""

import errno
import gc
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from unembed.backends import cache
from unembed.backends.cpu import ggml
from unembed.backends.cpu.target import Target
from unembed.checkpoint.locate import Checkpoint
from unembed.checkpoint.tensors import stored_tensors
from unembed.errors import CheckpointError, KernelsUnavailable
from unembed.systems import resources, system
from unembed.systems.resources import format_bytes
from unembed.systems.subprocesses import pipe_to_parent, start_python

log = logging.getLogger(__name__)
_SCALE_BITS = 0.5  # a weight's share of its quantization group's scale
type Report = Callable[[float], None]  # takes the fraction of the work that is done


@dataclass(frozen=True)
class BuildJob(ABC):
    """All that a worker needs to write one cache entry."""

    path: Path
    stamp: str

    def run(self, report: Report) -> None:
        with cache.create(self.path, self.stamp) as writer:
            self._write(writer, report)

    @abstractmethod
    def _write(self, writer: cache.EntryWriter, report: Report) -> None: ...


@dataclass(frozen=True)
class KernelsBuildJob(BuildJob):
    target: Target

    def _write(self, writer: cache.EntryWriter, report: Report) -> None:
        from unembed.backends.cpu.compile import compile_kernels
        from unembed.backends.cpu.self_check import compile_and_check

        code, writer.manifest["fault"] = compile_and_check(lambda: compile_kernels(self.target), self.target)
        writer.write_checked("code", code)


@dataclass(frozen=True)
class ModelBuildJob(BuildJob):
    checkpoint: Checkpoint
    files: tuple[Path, ...]  # the weights, and the adapter's file if it changes any of them
    lanes: int
    int8: bool
    self_draft: bool
    calibration_ids: list[int]

    def _write(self, writer: cache.EntryWriter, report: Report) -> None:
        from unembed.backends.cpu.convert import convert

        convert(writer, self.checkpoint, self.calibration_ids, self.lanes, self.int8, self.self_draft, report)
        writer.manifest["weights"] = [str(path) for path in self.files]


def prepared_size(checkpoint: Checkpoint, int8: bool, self_draft: bool) -> int:
    """Estimate the bytes in a checkpoint's prepared copy."""
    spec = checkpoint.spec
    tensors = stored_tensors(spec, checkpoint.weights, checkpoint.changes).values()
    weights, stored = sum(each.parameters for each in tensors), sum(each.size for each in tensors)
    if not (int8 or self_draft):  # a quantised type that the kernels lack is widened to float32
        return stored + sum(
            4 * each.parameters - each.size for each in tensors if each.is_quantized and each.dtype not in ggml.TYPES
        )
    head = spec.vocab * spec.width
    embeddings = (head if spec.tied else 2 * head) + spec.vocab * spec.layer_input_width * len(spec.layers)
    blocks = max(0, weights - embeddings)

    def quantized(bits: int) -> float:
        return (blocks * (bits + _SCALE_BITS) + head * (8 + _SCALE_BITS)) / 8

    model = quantized(8) + stored * (1 - blocks / max(1, weights)) if int8 else stored
    draft = quantized(8 if stored >= 4 * weights and not int8 else 5) + head / 8
    return round(model + self_draft * draft)


def check_room(checkpoint: Checkpoint, model_bytes: int, folder: Path) -> None:
    tensors = stored_tensors(checkpoint.spec, checkpoint.weights, checkpoint.changes).values()
    in_experts = checkpoint.spec.expert_parameters / max(1, sum(each.parameters for each in tensors))
    memory = checkpoint.size * max(0, 1 - in_experts) / 2  # experts are small, and are read one at a time
    resources.require_memory(round(memory), f"Preparing {checkpoint.name}")
    if shutil.disk_usage(folder).free < model_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _start_worker(job: BuildJob, stack: ExitStack, is_alone: bool) -> tuple[subprocess.Popen[str], IO[str]]:
    """Return the process and the file that takes its stderr. Closing `stack` kills the process."""
    stdin = stack.enter_context(tempfile.TemporaryFile(dir=cache.location()))  # noqa: SIM115
    stderr = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace", dir=cache.location()))  # noqa: SIM115
    pickle.dump(job, stdin)
    stdin.seek(0)
    env = {} if is_alone else {"OMP_WAIT_POLICY": "PASSIVE"}  # or torch's idle threads spin on the compiler's core
    process = start_python("-m", __name__, env=env, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process, stderr


def build(jobs: list[BuildJob], model_name: str, model_bytes: int) -> None:
    """Run the jobs and log their progress. `model_bytes` is the size of the prepared copy, or 0 if that exists."""
    what = f"a {format_bytes(model_bytes)} copy of {model_name}" if model_bytes else "the kernels"

    def report(done: float) -> None:
        log.info("Preparing %s for this CPU (once)", what, extra={"done": done})

    # A process that has torch saves importing it again, unless it was forked, after which torch's threads would hang.
    can_use_torch = "torch" in sys.modules and not system.is_forked()
    report(0.0)
    with ExitStack() as stack:
        workers = []
        for job in jobs:  # the model's job is last, so the kernels compile while it runs
            stack.enter_context(cache.locked(job.path))
            if cache.read(job.path, job.stamp):  # another process got there first
                continue
            if isinstance(job, ModelBuildJob) and can_use_torch:
                job.run(report)
            else:
                workers.append(_start_worker(job, stack, is_alone=len(jobs) == 1))
        for process, stderr in reversed(workers):  # only the model's worker has progress to show
            for kind, value in map(json.loads, process.stdout or ()):
                if kind == "checkpoint_error":
                    raise CheckpointError(value)
                if kind == "os_error":
                    raise OSError(*value)
                report(value)
            if process.wait():
                stderr.seek(0)
                cause = (stderr.read().strip() or f"status {process.returncode}; out of memory?").splitlines()[-1]
                raise KernelsUnavailable(f"Preparing {model_name} failed ({cause}).")
    report(1.0)


def _main() -> None:
    messages = pipe_to_parent()
    gc.set_threshold(100_000)  # which speeds up importing torch

    def send(kind: str, value: object) -> None:
        messages.write(json.dumps([kind, value]) + "\n")

    try:
        pickle.load(sys.stdin.buffer).run(lambda done: send("progress", done))
    except CheckpointError as error:
        send("checkpoint_error", str(error))
    except OSError as error:
        send("os_error", [error.errno, error.strerror or str(error)])
    os._exit(0)  # unloading torch or Numba takes a noticeable time


if __name__ == "__main__":
    _main()
