"""From what a user calls a model to its files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unembed.checkpoint import files, hub
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.config import Config, read_json
from unembed.checkpoint.families import read_spec
from unembed.checkpoint.spec import Spec
from unembed.errors import CheckpointError, InputError
from unembed.lazy import lazy

CHECKPOINTS = Path("checkpoints")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    weights: tuple[Path, ...]
    config: dict[str, Any]
    spec: Spec

    @classmethod
    def read(cls, name: str, folder: Path, chosen: str | None = None) -> "Checkpoint":
        folder = folder.resolve()
        weights = files.weight_files(folder, chosen)
        config = read_json(folder / "config.json")
        return cls(name, folder, weights, config, read_spec(Config(config)))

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
        raise InputError(
            f"No model {name!r}. Give a folder, a name under checkpoints/, a Hub id such as owner/name, "
            f"or one of {', '.join(aliases())}."
        )
    return match[1], match[2] or "main"


def locate(name: str | os.PathLike[str], download: bool = True) -> Checkpoint:
    """Find a model on disk, or else fetch it."""
    name = os.fspath(name)
    path = Path(name).expanduser()
    # A stray file or folder that happens to be called like an alias doesn't hide the alias.
    shadowed = name.lower() in aliases() and not (path / "config.json").is_file()
    for candidate in ([] if shadowed else [path]) + [CHECKPOINTS / name] if name else []:
        if candidate.is_dir():
            return Checkpoint.read(name, candidate)
        if candidate.is_file():
            if candidate.suffix != ".safetensors" or candidate.name.startswith("adapter_"):
                files.refuse_other_formats(name, [candidate.name])
                raise CheckpointError(f"{name} is not a model. Give its folder or its .safetensors file.")
            return Checkpoint.read(name, candidate.parent, candidate.name)
    repo, revision = hub_id(name)
    folder = hub.cached(repo, revision)
    if folder is None and not download:
        raise InputError(f"{repo} is not on disk. Fetch it with `unembed models pull {name}`.")
    return Checkpoint.read(repo if revision == "main" else f"{repo}@{revision}", folder or hub.download(repo, revision))
