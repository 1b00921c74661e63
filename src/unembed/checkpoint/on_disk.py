"""List the models on disk by the names that select them, without opening their weights."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unembed.checkpoint import gguf_names, hub_cache, lm_studio, ollama
from unembed.checkpoint.resolve import CHECKPOINTS
from unembed.errors import UnembedError

_WEIGHT_FILES = "*.safetensors", "pytorch_model*.bin"
_MAX_FOLDER_DEPTH = 4  # under checkpoints/


class StoredModel(NamedTuple):
    name: str
    path: Path
    files: list[Path]  # These take up its space on disk, in every revision. Another model may share some.


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


def _other_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.suffix != gguf_names.SUFFIX]


def in_checkpoints(folder: Path = CHECKPOINTS, depth: int = _MAX_FOLDER_DEPTH) -> Iterator[StoredModel]:
    for first in gguf_names.first_parts([path.name for path in folder.glob(f"*{gguf_names.SUFFIX}")]):
        parts = [folder / name for name in gguf_names.part_names(first)]
        yield StoredModel((folder / first).as_posix(), folder.resolve(), parts)
    for child in sorted(folder.glob("[!.]*/")) if depth else ():
        if _has_weights(child):
            yield StoredModel(child.as_posix(), child.resolve(), _other_files(child))
        yield from in_checkpoints(child, depth - 1)


def in_hub_cache() -> Iterator[StoredModel]:
    """Yield each GGUF file of each repository, and then the repository itself if it has any other files."""
    for repo in hub_cache.repos():
        folder = hub_cache.repo_folder(repo)
        tagged = hub_cache.gguf_files(repo)
        for tag, parts in tagged.items():
            yield StoredModel(f"{repo}:{tag}", folder, parts)
        ggufs = {part.resolve() for parts in tagged.values() for part in parts}
        others = [*folder.glob("snapshots/**/*"), *folder.glob("blobs/*")]
        if others := [path for path in others if path.is_file() and path.resolve() not in ggufs]:
            yield StoredModel(repo, folder, others)


def in_other_programs() -> Iterator[StoredModel]:
    """Yield the models in Ollama's and LM Studio's stores."""
    for name, manifest in ollama.manifests().items():
        files = [manifest]
        with suppress(UnembedError):  # It is listed all the same, and locating it gives the reason.
            files += ollama.blobs(name, manifest)
        yield StoredModel(name, manifest, files)
    for name, folder in lm_studio.folders().items():
        names = gguf_names.names_under(folder)
        for first in gguf_names.first_parts(names):
            parts = [folder / part for part in gguf_names.part_names(first)]
            yield StoredModel(f"{name}:{gguf_names.tag_of(first, names)}", folder, parts)
        if _has_weights(folder):
            yield StoredModel(name, folder, _other_files(folder))
