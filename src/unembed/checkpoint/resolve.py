"""Resolve the name of a model, adapter or tokenizer to the folder that holds it."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from unembed.checkpoint import files, hub, hub_cache
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.files import Parts
from unembed.errors import CheckpointError, InputError, NotOnDisk

log = logging.getLogger(__name__)
CHECKPOINTS = Path("checkpoints")
_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-\d+")


class ModelLocation(NamedTuple):
    name: str
    folder: Path
    named_file: str | None = None  # The user named this file in the folder.
    repo: str | None = None  # This is set if the folder is a snapshot in the Hub's cache.
    trainer_folder: Path | None = None  # This is set if the folder is one of a Trainer's checkpoints.

    @property
    def is_adapter(self) -> bool:
        if self.named_file:
            return self.named_file == files.ADAPTER_WEIGHTS
        return files.is_adapter(str(self.folder), files.file_names(self.folder), from_hub=self.repo is not None)

    def fetch_missing(self, names: tuple[str, ...]) -> None:
        """Complete a cached Hub snapshot if it may lack one of these files."""
        if self.repo:
            hub.fetch_missing(self.repo, self.folder, names)


def hub_id(name: str) -> tuple[str, str]:
    """Return the repository and revision that an alias or Hub id stands for."""
    base, at, revision = name.partition("@")
    match = _HUB_ID.fullmatch(aliases().get(base.lower(), base) + at + revision)
    if not match or name.startswith(f"{CHECKPOINTS}/"):
        raise hub.no_such_model_error(name)
    return match[1], match[2] or "main"


def _has_weights(folder: Path) -> bool:
    return any(name.endswith(".safetensors") for name in files.file_names(folder))


def _find_in_folder(name: str, folder: Path, parts: Parts) -> ModelLocation:
    """Use the folder itself or, if a Trainer hasn't yet saved its final model there, its latest checkpoint."""
    steps = [path for path in folder.glob("checkpoint-*/") if _TRAINER_CHECKPOINT.fullmatch(path.name)]
    is_enough = files.tokenizer_files(files.file_names(folder)) if parts == Parts.TOKENIZER else _has_weights(folder)
    if is_enough or not steps:
        folder = folder.resolve()
        parent = folder.parent if _TRAINER_CHECKPOINT.fullmatch(folder.name) else None
        return ModelLocation(name, folder, trainer_folder=parent)
    latest = max(steps, key=lambda path: (_has_weights(path), int(path.name.removeprefix("checkpoint-"))))
    log.info("Using %s, the latest checkpoint in %s.", latest.name, name)
    return ModelLocation(str(Path(name, latest.name)), latest.resolve(), trainer_folder=folder.resolve())


def _find_local(name: str, parts: Parts) -> ModelLocation | None:
    if not name:
        return None
    path = Path(name).expanduser()
    paths = [path, CHECKPOINTS / name]
    if name.lower() in aliases() and not (path / "config.json").is_file():
        paths.remove(path)  # A stray file or folder with an alias's name doesn't hide the alias.
    for path in paths:
        if path.is_dir():
            return _find_in_folder(name, path, parts)
        if path.is_file():
            if parts == Parts.TOKENIZER and path.name == "tokenizer.json":
                return ModelLocation(name, path.parent.resolve())
            if path.suffix != ".safetensors" and path.name != files.INDEX:
                files.reject_other_formats(name, [path.name])
                raise CheckpointError(f"{name} is not a model. Give its folder or its .safetensors file.")
            return ModelLocation(name, path.parent.resolve(), path.name)
    return None


def find(name: str | os.PathLike[str], parts: Parts, download: bool = True) -> ModelLocation:
    """Find a model on disk or, if `download` allows, fetch its `parts` from the Hub."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"A model's name must be a string or a path, not {type(name).__name__}.")
    name = os.fspath(name)
    if location := _find_local(name, parts):
        return location
    repo, revision = hub_id(name)
    label = repo if revision == "main" else f"{repo}@{revision}"
    ownerless = repo.partition("/")[2]  # Other tools cache gpt2 under its old name, which has no owner.
    for cache_name in (repo, ownerless) if ownerless == name.partition("@")[0] else (repo,):
        if folder := hub_cache.snapshot(cache_name, revision, parts):
            location = ModelLocation(label, folder.resolve(), repo=cache_name)
            if download:
                location.fetch_missing(("generation_config.json", "tokenizer_config.json"))
            return location
    if not download:
        raise NotOnDisk(f"{repo} is not on disk. Fetch it with `unembed models pull {name}`.")
    return ModelLocation(label, hub.download(repo, revision, parts=parts).resolve(), repo=repo)
