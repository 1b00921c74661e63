"""Open a model on the kernels, first making whatever the cache lacks."""

import logging
from collections.abc import Callable
from pathlib import Path

from unembed.backends import cache
from unembed.backends.cpu import integrity
from unembed.backends.cpu.backend import KernelBackend
from unembed.backends.cpu.target import host_target, kernels_stamp
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import KernelsUnavailable, UnembedError

log = logging.getLogger(__name__)


def _open(path: Path, stamp: str) -> cache.Entry | None:
    entry = cache.read(path, stamp)
    if entry and not integrity.is_usable(entry):
        log.warning("A prepared copy in the cache was damaged, and is being made again.")
        return None
    return entry


def _reject_if_faulty(kernels: cache.Entry | None) -> None:
    if kernels and (fault := kernels.manifest["fault"]):
        raise KernelsUnavailable(
            f"The CPU kernels failed their self-check on this machine: {fault} (`unembed models clear` tries again)."
        )


def open_kernels(
    checkpoint: Checkpoint, threads: int, int8: bool, self_draft: bool, calibration_ids: Callable[[], list[int]]
) -> KernelBackend:
    """Open a checkpoint on the CPU kernels. `calibration_ids` returns the tokens to calibrate quantization on.

    Without `self_draft`, no quantised copy is made to draft for the model, though one that exists is kept.
    """
    self_draft = self_draft and not (int8 or checkpoint.is_quantized)  # which are about as fast as a draft would be
    rounds_activations = int8 and checkpoint.is_quantized  # which needs no copy of its own
    int8 = int8 and not rounds_activations
    target = host_target()
    code_stamp = kernels_stamp()
    changed_by = (checkpoint.adapter.file,) if checkpoint.adapter and checkpoint.changes else ()
    files = checkpoint.weights + changed_by
    states = [cache.file_state(path) for path in files]
    # Only an int8 copy's results depend on the calibration text, and so on the tokenizer.
    contents = checkpoint.spec, checkpoint.changes, states, calibration_ids() if int8 else None
    model_stamp = cache.digest(*contents, self_draft)
    with cache.writing():
        folder = cache.private_folder()
        cache.remove_leftovers()
        kernels_path = folder / target.cache_name
        key = cache.digest(*map(str, (files[0], *changed_by)), target.lanes, int8, cache.VERSION)
        model_path = folder / f"model-{key}"
        kernels = _open(kernels_path, code_stamp)
        _reject_if_faulty(kernels)
        prepared = _open(model_path, model_stamp)
        if not (prepared or self_draft):
            prepared = _open(model_path, cache.digest(*contents, True))
        if not (kernels and prepared):
            from unembed.backends.cpu import building

            cache.remove_obsolete()
            jobs: list[building.BuildJob] = []
            size = 0 if prepared else building.prepared_size(checkpoint, int8, self_draft)
            if not kernels:
                jobs.append(building.KernelsBuildJob(kernels_path, code_stamp, target))
            if not prepared:
                building.check_room(checkpoint, size, folder)
                inputs = checkpoint, files, target.lanes, int8, self_draft, calibration_ids()
                jobs.append(building.ModelBuildJob(model_path, model_stamp, *inputs))
            building.build(jobs, checkpoint.name, size)
            kernels = cache.read(kernels_path, code_stamp)
            _reject_if_faulty(kernels)
            prepared = prepared or cache.read(model_path, model_stamp)
    if not (kernels and prepared):
        raise UnembedError(f"The prepared copy of {checkpoint.name} changed as it was opened. Try again.")
    backend = KernelBackend(checkpoint.spec, kernels.checked_part("code"), prepared, threads)
    if rounds_activations:
        backend.round_activations()
    if checkpoint.adapter and checkpoint.adapter.block_lora:
        backend.add_lora(checkpoint.adapter)
    return backend
