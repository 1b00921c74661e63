"""A model as it is run: its weights, with any adapter, and its tokenizer."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unembed.checkpoint import files
from unembed.checkpoint.adapters import Adapter, adapter_config, read_adapter
from unembed.checkpoint.config import Config, read_json
from unembed.checkpoint.families import read_spec
from unembed.checkpoint.files import Parts
from unembed.checkpoint.resolve import ModelLocation, find
from unembed.checkpoint.spec import Spec
from unembed.checkpoint.tensors import AdapterChanges
from unembed.errors import CheckpointError, InputError, MissingPart, UnembedError

type Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    weights: tuple[Path, ...]
    config: dict[str, Any]
    spec: Spec
    tokenizer: ModelLocation
    adapter: Adapter | None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        own = read_json(self.adapter.file.with_name("generation_config.json")) if self.adapter else {}
        return own or read_json(self.folder / "generation_config.json")

    @property
    def changes(self) -> AdapterChanges:
        return self.adapter.changes if self.adapter else AdapterChanges()

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.weights)


def _base_of(adapter: ModelLocation, parts: Parts, download: bool) -> ModelLocation:
    config = adapter_config(adapter.folder)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    remedy = f"Name the base as the model, with `adapter` {adapter.name}."
    if not isinstance(name, str) or not name:
        raise MissingPart(f"{adapter.name} is an adapter that doesn't say which model it is for. {remedy}")
    try:
        base = find(f"{name}@{revision}" if revision and not Path(name).exists() else name, parts, download)
    except UnembedError as error:
        raise MissingPart(f"{adapter.name} is an adapter for {name}. {str(error).split('. ')[0]}. {remedy}") from error
    if base.is_adapter:
        raise MissingPart(f"{adapter.name} is an adapter for {name}, which is an adapter too. {remedy}")
    return base


def _own_tokenizer(place: ModelLocation) -> ModelLocation | None:
    """A Trainer's checkpoint may leave it in the folder above."""
    for each in (place, place._replace(folder=place.run or place.folder)):
        if files.tokenizer_files(files.names_in(each.folder)):
            return each
    return None


def locate(
    name: Name,
    adapter: Name | None = None,
    tokenizer: Name | None = None,
    parts: Parts = Parts.ALL,
    download: bool = True,
) -> Checkpoint:
    """Find a model on disk, or else fetch it. The name may be an adapter's, which then names its base."""
    words = None if tokenizer is None else find(tokenizer, Parts.TOKENIZER, download)
    tuning = None if adapter is None else find(adapter, Parts.CONFIG | Parts.WEIGHTS, download)
    if tuning and not tuning.is_adapter:
        raise CheckpointError(f"{tuning.name} is no adapter: it has no {files.ADAPTER_CONFIG}. Give it as the model.")
    if words or (tuning and _own_tokenizer(tuning)):
        parts &= ~Parts.TOKENIZER
    place = find(name, parts, download)
    if place.is_adapter:
        if tuning:
            raise InputError(f"{place.name} is an adapter itself, and a model takes only one. Name its base instead.")
        tuning = place
        place = _base_of(tuning, parts & ~Parts.TOKENIZER if _own_tokenizer(tuning) else parts, download)

    weights: tuple[Path, ...] = ()
    if Parts.WEIGHTS in parts:
        weights = files.weight_files(place.folder, place.chosen, published=place.repo is not None)
    if not (place.folder / "config.json").is_file():
        raise CheckpointError(f"{place.folder} has no config.json. Put the model's config beside its weights.")
    config = read_json(place.folder / "config.json")
    spec = read_spec(Config(config))
    of_text_model = Config(config).section("text_config").values  # may have the ids of special tokens
    config = of_text_model | {key: value for key, value in config.items() if value is not None}

    words = _own_tokenizer(words) if words else (tuning and _own_tokenizer(tuning)) or _own_tokenizer(place)
    if words is None and (tokenizer is not None or Parts.TOKENIZER in parts):
        raise files.no_tokenizer(os.fspath(tokenizer or place.name))
    if tuning is None:
        return Checkpoint(place.name, place.folder, weights, config, spec, words or place, None)
    files.check_adapter(str(tuning.folder), files.names_in(tuning.folder))
    lora = read_adapter(tuning.name, tuning.folder, spec)
    return Checkpoint(
        f"{place.name} + {lora.name}", place.folder, weights, config, lora.resized(spec), words or place, lora
    )
