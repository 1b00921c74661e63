"""The models on disk, and our prepared copies of them."""

import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unembed.backends.cpu import cache
from unembed.checkpoint import hub, hub_cache
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.families import FAMILIES
from unembed.checkpoint.locate import CHECKPOINTS, Checkpoint, hub_id, locate
from unembed.checkpoint.spec import Attention
from unembed.checkpoint.tensors import missing_tensor, stored_tensors
from unembed.errors import InputError, UnembedError
from unembed.records import Record


@dataclass(frozen=True)
class Listed(Record):
    name: str
    alias: str
    family: str
    bytes: int
    prepared_bytes: int
    path: str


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
    head_parameters: int  # what tying saves, or would
    head_bytes: int
    kv_bytes_per_token: int
    attention_layers: int  # the other sizes are the first one's


def _prepared_from(checkpoint: Checkpoint) -> list[Path]:
    return [entry.path for entry in cache.readable_entries() if checkpoint.weights[0] in entry.weights]


def list_models() -> list[Listed]:
    """Those that can be run: under checkpoints/, in the Hub's cache, and wherever else one has been prepared from."""
    cache.reclaim_orphans()
    prepared_bytes = Counter[Path]()
    for entry in cache.readable_entries():
        if entry.weights:
            prepared_bytes[entry.weights[0]] += len(entry.data)
    alias_of = {repo: alias for alias, repo in aliases().items()}
    listed: dict[Path, Listed] = {}

    def add(name: str) -> None:
        with suppress(UnembedError, OSError):
            model = locate(name, download=False)
            first = model.weights[0]
            alias = alias_of.get(name, "")
            listed[first] = Listed(name, alias, model.spec.family, model.size, prepared_bytes[first], str(model.folder))

    for name in [*map(str, sorted(CHECKPOINTS.glob("*/"))), *hub_cache.repos()]:
        add(name)
    for first in sorted(prepared_bytes.keys() - listed.keys()):
        add(str(first))
    return list(listed.values())


def cache_use() -> tuple[Path, int]:
    """Where the prepared copies and the kernels are, and their bytes."""
    return cache.location(), sum(map(cache.size_on_disk, cache.entries()))


def describe(name: str) -> Description:
    model = locate(name, download=False)
    spec = model.spec
    family = FAMILIES[spec.family]
    tensors = stored_tensors(spec, model.weights)
    tied = spec.tied and family.weight_name("head") not in tensors
    head_name = family.weight_name("embed" if tied else "head")
    if head_name not in tensors:
        raise missing_tensor(head_name)
    head = tensors[head_name]
    attention = next(iter(spec.attentions.values()), Attention(heads=0, kv_heads=0, head_dim=0, scale=1))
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
    paths = cache.entries() if name is None else _prepared_from(locate(name, download=False))
    return sum(map(cache.remove, paths))
