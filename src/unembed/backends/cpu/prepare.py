"""Open a model on the kernels, first making whatever the cache lacks."""

import logging
from collections.abc import Callable
from pathlib import Path

from unembed.backends import cache
from unembed.backends.cpu import integrity
from unembed.backends.cpu.backend import KernelBackend
from unembed.backends.cpu.target import host_target, kernels_stamp
from unembed.checkpoint.families import FAMILIES
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import KernelsUnavailable, UnembedError

log = logging.getLogger(__name__)


def _open(path: Path, stamp: str) -> cache.Entry | None:
    entry = cache.read(path, stamp)
    if entry and not integrity.is_sound(entry):
        log.warning("A prepared copy in the cache was damaged, and is being made again.")
        return None
    return entry


def _refuse_if_faulty(kernels: cache.Entry | None) -> None:
    if kernels and (fault := kernels.manifest["fault"]):
        raise KernelsUnavailable(
            f"The CPU kernels failed their self-check on this machine: {fault} (`unembed models clear` tries again)."
        )


def open_kernels(checkpoint: Checkpoint, threads: int, int8: bool, sample: Callable[[], list[int]]) -> KernelBackend:
    """`sample` gives the tokens of some ordinary text, which quantising measures the activations on."""
    target = host_target()
    code_stamp = kernels_stamp()
    family = FAMILIES[checkpoint.spec.family]
    layout = checkpoint.spec, family.names, family.quirks
    changed_by = (checkpoint.adapter.file,) if checkpoint.adapter and checkpoint.changes else ()
    files = checkpoint.weights + changed_by
    states = [cache.file_state(path) for path in files]
    # Only an int8 copy's results depend on the sample, and so on the tokenizer.
    model_stamp = cache.digest(layout, checkpoint.changes, states, sample() if int8 else None)
    with cache.writing():
        folder = cache.private_folder()
        cache.remove_leftovers()
        kernels_path = folder / target.cache_name
        model_path = (
            folder / f"model-{cache.digest(*map(str, (files[0], *changed_by)), target.lanes, int8, cache.VERSION)}"
        )
        kernels = _open(kernels_path, code_stamp)
        _refuse_if_faulty(kernels)
        prepared = _open(model_path, model_stamp)
        if not (kernels and prepared):
            from unembed.backends.cpu import building
            from unembed.backends.cpu.building import BuildJob, KernelsBuildJob, ModelBuildJob

            cache.remove_obsolete()
            orders: list[BuildJob] = []
            size = 0 if prepared else building.prepared_size(checkpoint, int8)
            if not kernels:
                orders.append(KernelsBuildJob(kernels_path, code_stamp, target))
            if not prepared:
                building.check_room(checkpoint, size, folder)
                what = checkpoint.spec, checkpoint.weights, checkpoint.changes, files
                orders.append(ModelBuildJob(model_path, model_stamp, *what, target.lanes, int8, sample()))
            building.build(orders, checkpoint.name, size)
            kernels = cache.read(kernels_path, code_stamp)
            _refuse_if_faulty(kernels)
            prepared = cache.read(model_path, model_stamp)
    if not (kernels and prepared):
        raise UnembedError(f"The prepared copy of {checkpoint.name} changed as it was opened. Try again.")
    backend = KernelBackend(checkpoint.spec, kernels.checked_part("code"), prepared, threads)
    if checkpoint.adapter and checkpoint.adapter.side_paths:
        backend.adapt(checkpoint.adapter)
    return backend
