"""Assemble a Checkpoint from a model's weights, its tokenizer and any adapter."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unembed.checkpoint import files
from unembed.checkpoint.adapters import Adapter, read_adapter, read_adapter_config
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
        from_adapter = read_json(self.adapter.file.with_name("generation_config.json")) if self.adapter else {}
        return from_adapter or read_json(self.folder / "generation_config.json")

    @property
    def changes(self) -> AdapterChanges:
        return self.adapter.changes if self.adapter else AdapterChanges()

    @property
    def size(self) -> int:
        """Return the size of the weight files in bytes."""
        return sum(path.stat().st_size for path in self.weights)


def _find_base(adapter: ModelLocation, parts: Parts, download: bool) -> ModelLocation:
    config = read_adapter_config(adapter.folder)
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


def _find_tokenizer(location: ModelLocation) -> ModelLocation | None:
    """Look for a tokenizer in a folder, and then in its parent if the folder is a Trainer's checkpoint."""
    for each in (location, location._replace(folder=location.trainer_folder or location.folder)):
        if files.tokenizer_files(files.file_names(each.folder)):
            return each
    return None


def locate(
    name: Name,
    adapter: Name | None = None,
    tokenizer: Name | None = None,
    parts: Parts = Parts.ALL,
    download: bool = True,
) -> Checkpoint:
    """Find a model on disk or on the Hub, and read its config. If `name` is an adapter, find its base too.

    `tokenizer` names another model or folder to take the tokenizer from. Only the given `parts` have to exist, and
    without `download` they have to be on disk.
    """
    tokenizer_at = None if tokenizer is None else find(tokenizer, Parts.TOKENIZER, download)
    adapter_at = None if adapter is None else find(adapter, Parts.CONFIG | Parts.WEIGHTS, download)
    if adapter_at and not adapter_at.is_adapter:
        raise CheckpointError(
            f"{adapter_at.name} is no adapter: it has no {files.ADAPTER_CONFIG}. Give it as the model."
        )
    if tokenizer_at or (adapter_at and _find_tokenizer(adapter_at)):
        parts &= ~Parts.TOKENIZER
    model_at = find(name, parts, download)
    if model_at.is_adapter:
        if adapter_at:
            raise InputError(
                f"{model_at.name} is an adapter itself, and a model takes only one. Name its base instead."
            )
        adapter_at = model_at
        model_at = _find_base(adapter_at, parts & ~Parts.TOKENIZER if _find_tokenizer(adapter_at) else parts, download)

    weights: tuple[Path, ...] = ()
    if Parts.WEIGHTS in parts:
        weights = files.weight_files(model_at.folder, model_at.named_file, from_hub=model_at.repo is not None)
    if not (model_at.folder / "config.json").is_file():
        raise CheckpointError(f"{model_at.folder} has no config.json. Put the model's config beside its weights.")
    config = read_json(model_at.folder / "config.json")
    spec = read_spec(Config(config))
    text_config = Config(config).section("text_config").values  # This may hold the special tokens' ids.
    config = text_config | {key: value for key, value in config.items() if value is not None}

    tokenizer_at = (
        _find_tokenizer(tokenizer_at)
        if tokenizer_at
        else (adapter_at and _find_tokenizer(adapter_at)) or _find_tokenizer(model_at)
    )
    if tokenizer_at is None and (tokenizer is not None or Parts.TOKENIZER in parts):
        raise files.no_tokenizer_error(os.fspath(tokenizer or model_at.name))
    if adapter_at is None:
        return Checkpoint(model_at.name, model_at.folder, weights, config, spec, tokenizer_at or model_at, None)
    files.check_adapter(str(adapter_at.folder), files.file_names(adapter_at.folder))
    lora = read_adapter(adapter_at.name, adapter_at.folder, spec)
    return Checkpoint(
        f"{model_at.name} + {lora.name}",
        model_at.folder,
        weights,
        config,
        lora.resized(spec),
        tokenizer_at or model_at,
        lora,
    )
