"""Assemble a Checkpoint from a model's weights, its tokenizer and any adapter."""

import os
from dataclasses import dataclass, replace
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
    location: ModelLocation  # This is where the weights are from.

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        from_adapter = read_json(self.adapter.file.with_name("generation_config.json")) if self.adapter else {}
        if self.location.gguf and not from_adapter:
            from unembed.checkpoint.gguf.defaults import generation_config

            return generation_config(self.weights[0], self.location.modelfile)
        return from_adapter or read_json(self.folder / "generation_config.json")

    @property
    def changes(self) -> AdapterChanges:
        return self.adapter.changes if self.adapter else AdapterChanges()

    @cached_property
    def is_quantized(self) -> bool:
        """Whether this is a GGUF file with any quantised tensor."""
        if not self.spec.layout.converted_from:
            return False
        from unembed.checkpoint.gguf.header import FLOAT_TYPE_IDS, read_header

        records = (record for path in self.weights for record in read_header(path).tensors.values())
        return any(record.type_id not in FLOAT_TYPE_IDS for record in records)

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


def _find_tokenizer(*locations: ModelLocation | None) -> ModelLocation | None:
    """Return the first location that has a tokenizer. A Trainer's checkpoint may keep it in the folder above."""
    for location in filter(None, locations):
        if location.gguf:
            return location
        for folder in filter(None, (location.folder, location.trainer_folder)):
            if files.tokenizer_files(files.file_names(folder)):
                return location._replace(folder=folder)
    return None


def _read_model(model: ModelLocation, parts: Parts) -> tuple[tuple[Path, ...], dict[str, Any], Spec]:
    """Return a model's weight files, the values of its config.json, and its Spec."""
    if model.gguf:
        from unembed.checkpoint.gguf.architectures import gguf_spec
        from unembed.checkpoint.gguf.model_file import open_model

        return model.gguf, {}, gguf_spec(open_model(model.gguf))
    weights = files.weight_files(model.folder, model.named_file, bool(model.repo)) if Parts.WEIGHTS in parts else ()
    if not (model.folder / "config.json").is_file():
        raise CheckpointError(f"{model.folder} has no config.json. Put the model's config beside its weights.")
    config = Config(read_json(model.folder / "config.json"))
    spec = read_spec(config)
    # A multimodal model may keep the ids of its special tokens in the text model's section.
    values = config.section("text_config").values | {k: v for k, v in config.values.items() if v is not None}
    return weights, values, spec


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
    given_tokenizer = None if tokenizer is None else find(tokenizer, Parts.TOKENIZER, download)
    tuned = None if adapter is None else find(adapter, Parts.CONFIG | Parts.WEIGHTS, download)
    if tuned and not tuned.is_adapter:
        raise CheckpointError(f"{tuned.name} is no adapter: it has no {files.ADAPTER_CONFIG}. Give it as the model.")
    if given_tokenizer or _find_tokenizer(tuned):
        parts &= ~Parts.TOKENIZER
    base = find(name, parts, download)
    if base.is_adapter:
        if tuned:
            raise InputError(f"{base.name} is an adapter itself, and a model takes only one. Name its base instead.")
        tuned = base
        base = _find_base(tuned, parts & ~Parts.TOKENIZER if _find_tokenizer(tuned) else parts, download)

    weights, values, spec = _read_model(base, parts)
    found_tokenizer = _find_tokenizer(given_tokenizer) if given_tokenizer else _find_tokenizer(tuned, base)
    if found_tokenizer is None and (given_tokenizer or Parts.TOKENIZER in parts):
        raise files.no_tokenizer_error(os.fspath(tokenizer or base.name))
    checkpoint = Checkpoint(base.name, base.folder, weights, values, spec, found_tokenizer or base, None, base)
    if tuned is None:
        return checkpoint
    lora = read_adapter(tuned.name, tuned.folder, spec)
    return replace(checkpoint, name=f"{base.name} + {lora.name}", spec=lora.resized(spec), adapter=lora)
