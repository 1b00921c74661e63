"""Choose the backend that runs a model."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from unembed.backends.base import Backend
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import KernelsUnavailable
from unembed.settings.runtime import Runtime
from unembed.systems import system
from unembed.systems.resources import usable_cores

log = logging.getLogger(__name__)


@contextmanager
def _falling_back_to_torch(runtime: Runtime) -> Iterator[None]:
    try:
        yield
    except KernelsUnavailable as error:
        if runtime.needs_kernels:
            raise
        log.warning("%s Using torch, which is slower.", error)


def open_backend(
    checkpoint: Checkpoint,
    runtime: Runtime,
    encode: Callable[[str], list[int]],
    self_draft: bool = True,
    with_blocks: bool = False,
) -> Backend:
    """Open the fastest backend that `runtime` allows. `encode` tokenizes the calibration text, if that is needed.

    Without `self_draft`, the CPU kernels needn't make a quantised copy of the model to draft for it.
    `with_blocks` is for a model whose draft is a quantised GGUF file, since the two share their machine code.
    """

    def calibration_ids() -> list[int]:
        return encode(Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8"))

    threads = runtime.threads or usable_cores()
    if runtime.backend != "torch" and runtime.device == "cpu":
        from unembed.backends.cpu import prepare as cpu

        with _falling_back_to_torch(runtime):
            int8 = runtime.quantize == "int8"
            return cpu.open_kernels(checkpoint, threads, int8, self_draft, calibration_ids, with_blocks)
    if "torch" in sys.modules and system.is_forked():
        threads = 1  # torch's thread pool doesn't survive a fork, and using it would hang
    from unembed.backends.torch_backend import TorchBackend, load_onto

    decoder = load_onto(runtime.device, checkpoint, threads)
    if runtime.backend != "torch" and runtime.is_on_cuda:
        from unembed.backends.cuda import prepare as cuda

        wait = runtime.compile or runtime.needs_kernels
        with _falling_back_to_torch(runtime):
            return cuda.open_kernels(decoder, checkpoint.name, runtime.device, threads, wait)
    return TorchBackend(decoder, runtime.device, threads)
