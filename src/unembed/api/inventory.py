"""Lists, describes and downloads models, and clears their prepared copies from the cache."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unembed.backends import cache
from unembed.checkpoint import hub, hub_cache
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.files import ADAPTER_WEIGHTS, Parts
from unembed.checkpoint.locate import Checkpoint, locate
from unembed.checkpoint.resolve import CHECKPOINTS, hub_id
from unembed.checkpoint.spec import AttentionSpec
from unembed.checkpoint.tensors import missing_tensor_error, stored_tensors
from unembed.errors import InputError, NotOnDisk, UnembedError
from unembed.results.base import Record

_MAX_FOLDER_DEPTH = 4  # under checkpoints/


@dataclass(frozen=True)
class ListedModel(Record):
    name: str
    alias: str
    family: str
    bytes: int
    prepared_bytes: int
    path: str
    base: str  # the base model, if this is an adapter


@dataclass(frozen=True)
class Description(Record):
    name: str
    path: str
    family: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    vocab_size: int
    dtype: str
    parameters: int
    bytes: int
    tied: bool
    head_parameters: int  # of the output projection, which tying saves
    head_bytes: int
    kv_bytes_per_token: int
    attention_layers: int  # the head counts above are those of the first of these


def _on_disk(name: str) -> Checkpoint:
    """Locate a model that is already on disk, even if it has no tokenizer."""
    return locate(name, parts=Parts.CONFIG | Parts.WEIGHTS, download=False)


def _saved_under(folder: Path, depth: int = _MAX_FOLDER_DEPTH) -> Iterator[Path]:
    """Yield the folders below this one that hold weights."""
    for child in sorted(folder.glob("[!.]*/")) if depth else ():
        if any(child.glob("*.safetensors")):
            yield child
        yield from _saved_under(child, depth - 1)


def _prepared_from(checkpoint: Checkpoint) -> list[Path]:
    own = checkpoint.adapter.file if checkpoint.adapter else checkpoint.weights[0]
    return [entry.path for entry in cache.readable_entries() if own in entry.weights]


def list_models() -> list[ListedModel]:
    """List the runnable models under checkpoints/, in the Hub's cache, and wherever else one has been prepared from."""
    cache.remove_obsolete()
    prepared_bytes = Counter[Path]()
    for entry in cache.readable_entries():
        if entry.weights:
            is_adapted = entry.weights[-1].name == ADAPTER_WEIGHTS
            prepared_bytes[entry.weights[-1 if is_adapted else 0]] += len(entry.data)
    alias_of = {repo: alias for alias, repo in aliases().items()}
    listed: dict[Path, ListedModel] = {}

    def add(name: str) -> None:
        with suppress(UnembedError, OSError):
            model = _on_disk(name)
            adapter = model.adapter
            first = adapter.file if adapter else model.weights[0]
            size = first.stat().st_size if adapter else model.size
            base = model.name.removesuffix(f" + {adapter.name}") if adapter else ""
            about = model.spec.family, size, prepared_bytes[first], str(first.parent), base
            listed[first] = ListedModel(name, alias_of.get(name, ""), *about)

    for name in [*map(Path.as_posix, _saved_under(CHECKPOINTS)), *hub_cache.repos()]:
        add(name)
    for first in sorted(prepared_bytes.keys() - listed.keys()):
        add(str(first))
    return list(listed.values())


def cache_use() -> tuple[Path, int]:
    """Return the cache's folder and its size in bytes."""
    return cache.location(), sum(map(cache.size_on_disk, cache.entries()))


def describe(name: str) -> Description:
    model = _on_disk(name)
    spec = model.spec
    layout = spec.layout
    tensors = stored_tensors(spec, model.weights, model.changes)
    tied = spec.tied and layout.weight_name("head") not in tensors
    head_name = layout.weight_name("embed" if tied else "head")
    if head_name not in tensors:
        raise missing_tensor_error(head_name)
    head = tensors[head_name]
    attention = next(iter(spec.attentions.values()), AttentionSpec(heads=0, kv_heads=0, head_dim=0, scale=1))
    return Description(
        name=model.name,
        path=str(model.folder),
        family=spec.family,
        layers=len(spec.layers),
        width=spec.width,
        attention_layers=len(spec.attentions),
        mlp_width=spec.mlp_widths[0],
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        context=spec.max_positions,
        vocab_size=spec.vocab,
        dtype={"F32": "float32", "F16": "float16", "BF16": "bfloat16"}[head.dtype],
        parameters=sum(tensor.parameters for tensor in tensors.values()),
        bytes=model.size,
        tied=tied,
        head_parameters=head.parameters,
        head_bytes=head.size,
        kv_bytes_per_token=spec.kv_bytes_per_token,
    )


def pull(name: str, to_checkpoints: bool = False) -> Path:
    """Fetch a model, or its latest files. A folder under checkpoints/ is never written over."""
    repo, revision = hub_id(name)
    folder = CHECKPOINTS / repo.rpartition("/")[2]
    if to_checkpoints and folder.exists():
        raise InputError(f"{folder} exists already. Move it away first.")
    on_disk = hub_cache.snapshot(repo, revision)
    if not to_checkpoints:
        return on_disk if on_disk and hub.offline() else hub.download(repo, revision)
    unfinished = folder.with_name(f".{folder.name}.part")
    if on_disk:
        shutil.copytree(on_disk, unfinished, dirs_exist_ok=True)
    else:
        hub.download(repo, revision, unfinished)
    return unfinished.rename(folder)


def clear(name: str | None = None) -> int:
    """Delete the prepared copies of one model or all, and return the bytes freed. Weights are never touched."""
    try:
        paths = cache.entries() if name is None else _prepared_from(_on_disk(name))
    except NotOnDisk:
        paths = []
    return sum(map(cache.remove, paths))
