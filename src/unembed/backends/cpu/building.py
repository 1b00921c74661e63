"""Has cache entries made side by side in other processes, which take torch's and Numba's memory along when they end."""

import errno
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from unembed.backends import cache
from unembed.backends.cpu import integrity
from unembed.backends.cpu.target import Target
from unembed.checkpoint.locate import Checkpoint
from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import AdapterChanges, stored_tensors
from unembed.errors import CheckpointError, KernelsUnavailable
from unembed.systems import resources, system
from unembed.systems.resources import format_bytes
from unembed.systems.subprocesses import line_to_parent, start_python

log = logging.getLogger(__name__)
_SCALE_BITS = 0.5  # a weight's share of its group's scale


class _Child(NamedTuple):
    process: subprocess.Popen[str]
    stderr: IO[str]


def prepared_size(checkpoint: Checkpoint, int8: bool) -> int:
    """About how many bytes its prepared copy takes."""
    spec = checkpoint.spec
    tensors = stored_tensors(spec, checkpoint.weights, checkpoint.changes).values()
    weights, stored = sum(each.parameters for each in tensors), sum(each.size for each in tensors)
    head = spec.vocab * spec.width
    blocks = max(
        0, weights - (head if spec.tied else 2 * head) - spec.vocab * spec.layer_input_width * len(spec.layers)
    )
    bits = 8 if int8 or stored >= 4 * weights else 5
    rounded = (blocks * (bits + _SCALE_BITS) + head * (8 + _SCALE_BITS)) / 8
    return round(rounded + (stored * (1 - blocks / max(1, weights)) if int8 else stored + head / 8))


def check_room(checkpoint: Checkpoint, model_bytes: int, folder: Path) -> None:
    resources.require_memory(checkpoint.size // 2, f"Preparing {checkpoint.name}")
    if shutil.disk_usage(folder).free < model_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _start(order: BuildJob, stack: ExitStack, is_alone: bool) -> _Child:
    stdin = stack.enter_context(tempfile.TemporaryFile(dir=cache.location()))  # noqa: SIM115
    stderr = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace", dir=cache.location()))  # noqa: SIM115
    pickle.dump(order, stdin)
    stdin.seek(0)
    env = {} if is_alone else {"OMP_WAIT_POLICY": "PASSIVE"}  # or torch's idle threads spin on the compiler's core
    process = start_python(
        "-c",
        f"import {__name__}; {__name__}._main()",
        env=env,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return _Child(process, stderr)


def build(orders: list[BuildJob], model_name: str, model_bytes: int) -> None:
    what = f"a {format_bytes(model_bytes)} copy of {model_name}" if model_bytes else "the kernels"

    def report(done: float) -> None:
        log.info("Preparing %s for this CPU (once)", what, extra={"done": done})

    torch_is_at_hand = "torch" in sys.modules and not system.is_forked()
    report(0.0)
    with ExitStack() as stack:
        children: list[_Child] = []
        own_orders: list[BuildJob] = []
        for order in orders:
            stack.enter_context(cache.locked(order.path))
            if cache.read(order.path, order.stamp):  # another process got there first
                continue
            if isinstance(order, ModelBuildJob) and torch_is_at_hand:
                own_orders.append(order)
            else:
                children.append(_start(order, stack, is_alone=len(orders) == 1))
        for order in own_orders:
            make(order, report)
        for process, stderr in reversed(children):  # the model's comes last, and has the progress to show
            for line in process.stdout or ():
                relay(line, report)
            if process.wait():
                stderr.seek(0)
                cause = (stderr.read().strip() or f"status {process.returncode}; out of memory?").splitlines()[-1]
                raise KernelsUnavailable(f"Preparing {model_name} failed ({cause}).")
    report(1.0)


@dataclass(frozen=True)
class KernelsBuildJob:
    path: Path
    stamp: str
    target: Target


@dataclass(frozen=True)
class ModelBuildJob:
    path: Path
    stamp: str
    spec: Spec
    weights: tuple[Path, ...]
    changes: AdapterChanges  # by an adapter
    files: tuple[Path, ...]  # the weights, and that adapter's if it makes any changes
    lanes: int
    int8: bool
    sample: list[int]  # the tokens of some ordinary text, which quantising measures the activations on


type BuildJob = KernelsBuildJob | ModelBuildJob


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
