"""Open a model on the kernels, first making whatever the cache lacks."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from unembed.backends import cache
from unembed.backends.cpu import integrity
from unembed.backends.cpu.backend import KernelBackend
from unembed.backends.cpu.target import Target, host_target, kernels_stamp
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


def _find_kernels(target: Target, stamp: str) -> cache.Entry | None:
    """Open the target's kernels, or else sound ones that do more, and give the same results."""
    kernels = _open(cache.location() / target.cache_name, stamp)
    _reject_if_faulty(kernels)
    kernels = kernels or _open(cache.location() / replace(target, has_blocks=True).cache_name, stamp)
    return None if kernels and kernels.manifest["fault"] else kernels


def _source_files(checkpoint: Checkpoint) -> tuple[Path, ...]:
    """Return the weights, and the adapter's file if it changes any of them."""
    return checkpoint.weights + ((checkpoint.adapter.file,) if checkpoint.adapter and checkpoint.changes else ())


def _model_path(checkpoint: Checkpoint, lanes: int, int8: bool) -> Path:
    files = checkpoint.weights[0], *_source_files(checkpoint)[len(checkpoint.weights) :]
    return cache.location() / f"model-{cache.digest(*map(str, files), lanes, int8, cache.VERSION)}"


def _model_stamp(checkpoint: Checkpoint, int8_calibration: list[int] | None, self_draft: bool) -> str:
    """Only an int8 copy's results depend on the calibration text, and so on the tokenizer."""
    states = [cache.file_state(path) for path in _source_files(checkpoint)]
    return cache.digest(checkpoint.spec, checkpoint.changes, states, int8_calibration, self_draft)


def has_self_draft(checkpoint: Checkpoint) -> bool:
    """Return whether the cache has a copy of the checkpoint with a self-draft."""
    path = _model_path(checkpoint, host_target().lanes, int8=False)
    return cache.read(path, _model_stamp(checkpoint, None, self_draft=True)) is not None


def open_kernels(
    checkpoint: Checkpoint,
    threads: int,
    int8: bool,
    self_draft: bool,
    calibration_ids: Callable[[], list[int]],
    with_blocks: bool,
) -> KernelBackend:
    """Open a checkpoint on the CPU kernels. `calibration_ids` returns the tokens to calibrate quantization on.

    Without `self_draft`, no quantised copy is made to draft for the model, though one that exists is kept. With
    `with_blocks`, the kernels can run a quantised GGUF file even if the checkpoint isn't one.
    """
    self_draft = self_draft and not checkpoint.is_quantized  # which is about as fast as a draft would be
    rounds_activations = int8 and checkpoint.is_quantized  # which needs no copy of its own
    int8 = int8 and not rounds_activations
    target = replace(host_target(), has_blocks=checkpoint.is_quantized or with_blocks)
    code_stamp = kernels_stamp()
    int8_calibration = calibration_ids() if int8 else None
    model_stamp = _model_stamp(checkpoint, int8_calibration, self_draft)
    with cache.writing():
        folder = cache.private_folder()
        cache.remove_leftovers()
        model_path = _model_path(checkpoint, target.lanes, int8)
        kernels = _find_kernels(target, code_stamp)
        prepared = _open(model_path, model_stamp)
        if not (prepared or self_draft):
            prepared = _open(model_path, _model_stamp(checkpoint, int8_calibration, self_draft=True))
        if not (kernels and prepared):
            from unembed.backends.cpu import building

            cache.remove_obsolete()
            jobs: list[building.BuildJob] = []
            size = 0 if prepared else building.prepared_size(checkpoint, int8, self_draft)
            if not kernels:
                jobs.append(building.KernelsBuildJob(folder / target.cache_name, code_stamp, target))
            if not prepared:
                building.check_room(checkpoint, size, folder)
                inputs = checkpoint, _source_files(checkpoint), target.lanes, int8, self_draft, calibration_ids()
                jobs.append(building.ModelBuildJob(model_path, model_stamp, *inputs))
            building.build(jobs, checkpoint.name, size)
            kernels = kernels or cache.read(folder / target.cache_name, code_stamp)
            _reject_if_faulty(kernels)
            prepared = prepared or cache.read(model_path, model_stamp)
    if not (kernels and prepared):
        raise UnembedError(f"The prepared copy of {checkpoint.name} changed as it was opened. Try again.")
    backend = KernelBackend(checkpoint.spec, kernels.checked_part("code"), prepared, threads)
    backend.tile_rows = target.float_heights[0]
    if rounds_activations:
        backend.round_activations()
    if checkpoint.adapter and checkpoint.adapter.block_lora:
        backend.add_lora(checkpoint.adapter)
    return backend
