"""Which back end runs a model."""

import logging
import sys
from collections.abc import Callable

from unembed.backends.base import Backend
from unembed.backends.machine import usable_cores
from unembed.checkpoint.locate import Checkpoint
from unembed.settings.runtime import Runtime
from unembed.systems import system

log = logging.getLogger(__name__)


def open_backend(checkpoint: Checkpoint, runtime: Runtime, sample: Callable[[], list[int]]) -> Backend:
    threads = runtime.threads or usable_cores()
    if not runtime.needs_torch:
        from unembed.backends.cpu.prepare import open_kernels
        from unembed.errors import KernelsUnavailable

        try:
            return open_kernels(checkpoint, threads, runtime.quantize == "int8", sample)
        except KernelsUnavailable as error:
            if runtime.needs_kernels:
                raise
            log.warning("%s Using torch, which is slower.", error)
    if "torch" in sys.modules and system.is_forked():
        threads = 1
    if runtime.compile:
        from unembed.backends.static_backend import StaticBackend

        return StaticBackend(checkpoint, runtime.device, threads)
    from unembed.backends.torch_backend import TorchBackend

    return TorchBackend(checkpoint, runtime.device, threads)
