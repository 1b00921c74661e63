"""From what a user calls a model to its files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unembed.checkpoint import files, hub, hub_cache
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.config import Config, read_json
from unembed.checkpoint.families import read_spec
from unembed.checkpoint.spec import Spec
from unembed.errors import CheckpointError, InputError
from unembed.lazy import lazy

CHECKPOINTS = Path("checkpoints")
_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    weights: tuple[Path, ...]
    config: dict[str, Any]
    spec: Spec
    repo: str | None = None  # if the folder is a snapshot in the Hub's cache

    @classmethod
    def read(
        cls, name: str, folder: Path, with_weights: bool, chosen: str | None = None, repo: str | None = None
    ) -> "Checkpoint":
        folder = folder.resolve()
        weights = files.weight_files(folder, chosen, published=repo is not None) if with_weights else ()
        files.check_settings(folder)
        config = read_json(folder / "config.json")
        spec = read_spec(Config(config))
        of_text_model = Config(config).section("text_config").values  # may have the ids of special tokens
        config = of_text_model | {key: value for key, value in config.items() if value is not None}
        return cls(name, folder, weights, config, spec, repo)

    def fetch_if_left_out(self, names: Sequence[str]) -> None:
        if self.repo:
            hub.complete(self.repo, self.folder, names)

    @lazy
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder / "generation_config.json")

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.weights)


def hub_id(name: str) -> tuple[str, str]:
    """The repository and revision that an alias or Hub id stands for."""
    base, at, revision = name.partition("@")
    match = _HUB_ID.fullmatch(aliases().get(base.lower(), base) + at + revision)
    if not match or name.startswith(f"{CHECKPOINTS}/"):
        raise hub.no_such_model(name)
    return match[1], match[2] or "main"


def _local(name: str, with_weights: bool) -> Checkpoint | None:
    if not name:
        return None
    path = Path(name).expanduser()
    places = [path, CHECKPOINTS / name]
    if name.lower() in aliases() and not (path / "config.json").is_file():
        places.remove(path)  # a stray file or folder that happens to be called like an alias doesn't hide the alias
    for place in places:
        if place.is_dir():
            return Checkpoint.read(name, place, with_weights)
        if place.is_file():
            is_weights = place.suffix == ".safetensors" or place.name == files.INDEX
            if not is_weights or place.name.startswith("adapter_"):
                files.refuse_other_formats(name, [place.name])
                raise CheckpointError(f"{name} is not a model. Give its folder or its .safetensors file.")
            return Checkpoint.read(name, place.parent, with_weights, place.name)
    return None


def _cached(repo: str, revision: str, name: str, with_weights: bool) -> Checkpoint | None:
    """Other tools keep a model that they fetched by its old name with no owner, such as gpt2, under that name."""
    cache_names = [repo]
    if repo.partition("/")[2] == name.partition("@")[0]:
        cache_names.append(repo.partition("/")[2])
    for cache_name in cache_names:
        if folder := hub_cache.snapshot(cache_name, revision, with_weights):
            return Checkpoint.read(_label(repo, revision), folder, with_weights, repo=cache_name)
    return None


def _label(repo: str, revision: str) -> str:
    return repo if revision == "main" else f"{repo}@{revision}"


def locate(name: str | os.PathLike[str], download: bool = True, with_weights: bool = True) -> Checkpoint:
    """Find a model on disk, or else fetch it."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"A model's name must be a string or a path, not {type(name).__name__}.")
    name = os.fspath(name)
    if checkpoint := _local(name, with_weights):
        return checkpoint
    repo, revision = hub_id(name)
    if checkpoint := _cached(repo, revision, name, with_weights):
        if download:
            checkpoint.fetch_if_left_out(["generation_config.json", "tokenizer_config.json"])
        return checkpoint
    if not download:
        raise InputError(f"{repo} is not on disk. Fetch it with `unembed models pull {name}`.")
    folder = hub.download(repo, revision, with_weights=with_weights)
    return Checkpoint.read(_label(repo, revision), folder, with_weights, repo=repo)
