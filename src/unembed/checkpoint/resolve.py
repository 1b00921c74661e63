"""From what a user calls a model, an adapter or a tokenizer to the folder that holds it."""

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
_STEP = re.compile(r"checkpoint-\d+")


class ModelLocation(NamedTuple):
    name: str
    folder: Path
    chosen: str | None = None  # a file in it that the user pointed at
    repo: str | None = None  # if the folder is a snapshot in the Hub's cache
    run: Path | None = None  # the Trainer's folder, if this is one of its checkpoints

    @property
    def is_adapter(self) -> bool:
        if self.chosen:
            return self.chosen == files.ADAPTER_WEIGHTS
        return files.is_adapter(str(self.folder), files.names_in(self.folder), published=self.repo is not None)

    def fetch_if_left_out(self, names: tuple[str, ...]) -> None:
        if self.repo:
            hub.complete(self.repo, self.folder, names)


def hub_id(name: str) -> tuple[str, str]:
    """The repository and revision that an alias or Hub id stands for."""
    base, at, revision = name.partition("@")
    match = _HUB_ID.fullmatch(aliases().get(base.lower(), base) + at + revision)
    if not match or name.startswith(f"{CHECKPOINTS}/"):
        raise hub.no_such_model(name)
    return match[1], match[2] or "main"


def _has_weights(folder: Path) -> bool:
    return any(name.endswith(".safetensors") for name in files.names_in(folder))


def _in_folder(name: str, folder: Path, parts: Parts) -> ModelLocation:
    """A Trainer's folder has weights of its own only once training has ended. Until then, its latest save counts."""
    steps = [path for path in folder.glob("checkpoint-*/") if _STEP.fullmatch(path.name)]
    is_enough = files.tokenizer_files(files.names_in(folder)) if parts == Parts.TOKENIZER else _has_weights(folder)
    if is_enough or not steps:
        folder = folder.resolve()
        return ModelLocation(name, folder, run=folder.parent if _STEP.fullmatch(folder.name) else None)
    latest = max(steps, key=lambda path: (_has_weights(path), int(path.name.removeprefix("checkpoint-"))))
    log.info("Using %s, the latest checkpoint in %s.", latest.name, name)
    return ModelLocation(str(Path(name, latest.name)), latest.resolve(), run=folder.resolve())


def _local(name: str, parts: Parts) -> ModelLocation | None:
    if not name:
        return None
    path = Path(name).expanduser()
    places = [path, CHECKPOINTS / name]
    if name.lower() in aliases() and not (path / "config.json").is_file():
        places.remove(path)  # a stray file or folder that happens to be called like an alias doesn't hide the alias
    for place in places:
        if place.is_dir():
            return _in_folder(name, place, parts)
        if place.is_file():
            if parts == Parts.TOKENIZER and place.name == "tokenizer.json":
                return ModelLocation(name, place.parent.resolve())
            if place.suffix != ".safetensors" and place.name != files.INDEX:
                files.refuse_other_formats(name, [place.name])
                raise CheckpointError(f"{name} is not a model. Give its folder or its .safetensors file.")
            return ModelLocation(name, place.parent.resolve(), place.name)
    return None


def find(name: str | os.PathLike[str], parts: Parts, download: bool = True) -> ModelLocation:
    """On disk, or else on the Hub, from where only these parts are fetched."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"A model's name must be a string or a path, not {type(name).__name__}.")
    name = os.fspath(name)
    if place := _local(name, parts):
        return place
    repo, revision = hub_id(name)
    label = repo if revision == "main" else f"{repo}@{revision}"
    cache_names = [repo]
    if repo.partition("/")[2] == name.partition("@")[0]:  # other tools keep gpt2 under that old name, with no owner
        cache_names.append(repo.partition("/")[2])
    for cache_name in cache_names:
        if folder := hub_cache.snapshot(cache_name, revision, parts):
            place = ModelLocation(label, folder.resolve(), repo=cache_name)
            if download:
                place.fetch_if_left_out(("generation_config.json", "tokenizer_config.json"))
            return place
    if not download:
        raise NotOnDisk(f"{repo} is not on disk. Fetch it with `unembed models pull {name}`.")
    return ModelLocation(label, hub.download(repo, revision, parts=parts).resolve(), repo=repo)
