"""Opens a model on the CUDA kernels, which are compiled in the background the first time that they are needed."""

import logging
import pickle
import subprocess
import tempfile
from importlib.util import find_spec
from typing import Any

import torch

from unembed.backends import cache
from unembed.backends.base import Backend
from unembed.backends.cuda import self_check
from unembed.errors import KernelsUnavailable
from unembed.model.decoder import Decoder
from unembed.systems import system
from unembed.systems.subprocesses import start_python

log = logging.getLogger(__name__)


class _SelfCheck:
    """Tracks the kernels' self-check for one model shape on one GPU, and starts it if no result is cached."""

    def __init__(self, test_model: object, device: str) -> None:
        import triton

        code = cache.source_stamp("backends/cuda/**/*.py"), torch.__version__, triton.__version__
        self._stamp = cache.digest(test_model, torch.cuda.get_device_name(device), cache.VERSION, code)
        self._path = cache.private_folder() / f"cuda-{self._stamp}"
        self._has_passed = False
        self._child: subprocess.Popen[bytes] | None = None
        if cache.read(self._path, self._stamp):
            self._read()
            return
        with tempfile.TemporaryFile(dir=self._path.parent) as stdin:
            pickle.dump(test_model, stdin)
            stdin.seek(0)
            streams: dict[str, Any] = {"stdin": stdin, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            arguments = "-m", self_check.__name__, str(self._path), self._stamp, device
            self._child = start_python(*arguments, **system.DETACHED, **streams)

    def _read(self) -> None:
        entry = cache.read(self._path, self._stamp)
        if not entry:
            raise KernelsUnavailable("The self-check of the CUDA kernels was stopped, or ran out of memory.")
        if fault := entry.manifest["fault"]:
            raise KernelsUnavailable(
                f"The CUDA kernels failed their self-check on this machine: {fault.rstrip('.')} "
                "(`unembed models clear` tries again)."
            )
        self._has_passed = True

    def wait(self, model_name: str) -> None:
        if child := self._child:
            self._child = None
            log.info("Preparing %s for this GPU (once)", model_name, extra={"done": 0.0})
            child.wait()
            log.info("Preparing %s for this GPU (once)", model_name, extra={"done": 1.0})
            self._read()

    def has_passed(self) -> bool:
        """Say whether the check has passed by now, without waiting for it."""
        if self._child and self._child.poll() is not None:
            self._child = None
            try:
                self._read()
            except KernelsUnavailable as error:
                log.warning("%s Using torch, which is slower.", error)
        return self._has_passed


def open_kernels(decoder: Decoder, model_name: str, device: str, threads: int, wait: bool) -> Backend:
    """Return the CUDA backend. Unless `wait` is set, it starts on torch and switches once the kernels are ready."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise KernelsUnavailable("The CUDA kernels need an NVIDIA GPU of the Ampere generation or later.")
    if decoder.spec.experts:
        raise KernelsUnavailable("The CUDA kernels don't run mixtures of experts.")
    if not find_spec("triton"):
        raise KernelsUnavailable("The CUDA kernels need Triton, which this torch came without.")
    from unembed.backends.cuda.backend import CudaBackend
    from unembed.backends.cuda.self_test_model import CudaSelfTestModel

    with cache.writing():
        check = _SelfCheck(CudaSelfTestModel.of(decoder), device)
    if wait:
        check.wait(model_name)
    return CudaBackend(decoder, device, threads, check.has_passed)
