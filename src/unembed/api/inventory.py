"""Lists, describes, downloads and deletes models, and clears their prepared copies from the cache."""

import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from unembed.backends import cache
from unembed.checkpoint import hub, hub_cache, lm_studio, ollama
from unembed.checkpoint.catalog import aliases, default_draft
from unembed.checkpoint.files import ADAPTER_WEIGHTS, Parts
from unembed.checkpoint.locate import Checkpoint, locate
from unembed.checkpoint.on_disk import StoredModel, in_checkpoints, in_hub_cache, in_other_programs
from unembed.checkpoint.resolve import CHECKPOINTS, hub_id
from unembed.checkpoint.spec import AttentionSpec, Spec
from unembed.checkpoint.tensors import StoredTensor, missing_tensor_error, stored_tensors
from unembed.errors import InputError, NotOnDisk, UnembedError
from unembed.results.base import Record

_FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CLEAR_HINT = "`unembed models clear` frees its prepared copy."


@dataclass(frozen=True)
class ListedModel(Record):
    name: str
    alias: str
    family: str
    bytes: int
    prepared_bytes: int
    path: str
    base: str  # the base model, if this is an adapter
    disk_bytes: int  # of all its files, in every revision
    runnable: bool = True
    problem: str = ""  # why it can't be run
    shared_bytes: int = 0  # of disk_bytes, in files that a model earlier in the list has too


@dataclass(frozen=True)
class ExpertsDescription(Record):
    count: int  # in each of `layers` blocks
    chosen: int  # for each token
    width: int
    layers: int
    active_parameters: int  # the model's parameters, less those of the experts that a token doesn't use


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
    experts: ExpertsDescription | None = None


def _on_disk(name: str) -> Checkpoint:
    """Locate a model that is already on disk, even if it has no tokenizer."""
    return locate(name, parts=Parts.CONFIG | Parts.WEIGHTS, download=False)


def _prepared_from(checkpoint: Checkpoint) -> list[Path]:
    own = checkpoint.adapter.file if checkpoint.adapter else checkpoint.weights[0]
    return [entry.path for entry in cache.readable_entries() if own in entry.weights]


def _sizes(files: Iterable[Path]) -> dict[Path, int]:
    """Return the sizes of the files that exist, with a file that several links point to only once."""
    return {file: file.stat().st_size for file in {file.resolve() for file in files} if file.is_file()}


def list_models() -> list[ListedModel]:
    """List the models under checkpoints/, in the Hub's cache, in other programs' stores, and any others once run."""
    cache.remove_obsolete()
    prepared_bytes = Counter[Path]()
    for entry in cache.readable_entries():
        if entry.weights:
            is_adapted = entry.weights[-1].name == ADAPTER_WEIGHTS
            prepared_bytes[entry.weights[-1 if is_adapted else 0]] += len(entry.data)
    alias_of = {repo: alias for alias, repo in aliases().items()}
    listed: list[ListedModel] = []
    counted: set[Path] = set()

    def add(stored: StoredModel) -> None:
        name, alias = stored.name, alias_of.get(stored.name, "")
        try:
            model = _on_disk(name)
            if model.location.gguf:  # which may be cut short, or have a type that isn't implemented
                stored_tensors(model.spec, model.weights, model.changes)
            adapter = model.adapter
            weights = (adapter.file,) if adapter else model.weights
            sizes = _sizes(stored.files or weights)
            base = model.name.removesuffix(f" + {adapter.name}") if adapter else ""
            size, prepared = sum(_sizes(weights).values()), prepared_bytes.pop(weights[0], 0)
            entry = ListedModel(name, alias, model.spec.family, size, prepared, str(weights[0].parent), base, 0)
        except (UnembedError, OSError) as error:
            sizes = _sizes(stored.files)
            entry = ListedModel(name, alias, "", 0, 0, str(stored.path), "", 0, False, str(error))
        if disk_bytes := sum(sizes.values()):
            shared_bytes = sum(size for file, size in sizes.items() if file in counted)
            listed.append(replace(entry, disk_bytes=disk_bytes, shared_bytes=shared_bytes))
            counted.update(sizes)

    for stored in chain(in_checkpoints(), in_hub_cache(), in_other_programs()):
        add(stored)
    for first in sorted(prepared_bytes):
        add(StoredModel(str(first), first, []))
    return listed


def cache_use() -> tuple[Path, int]:
    """Return the cache's folder and its size in bytes."""
    return cache.location(), sum(map(cache.size_on_disk, cache.entries()))


def _quantized_types(tensors: Iterable[StoredTensor]) -> str:
    """List the quantised types among the tensors, with the one that holds the most parameters first."""
    parameters = Counter[str]()
    for tensor in tensors:
        if tensor.is_quantized:
            parameters[tensor.dtype] += tensor.parameters
    return ", ".join(dtype for dtype, _ in parameters.most_common())


def _describe_experts(spec: Spec, parameters: int) -> ExpertsDescription | None:
    if (experts := spec.experts) is None:
        return None
    unused = spec.expert_parameters * (experts.count - experts.chosen) // experts.count
    return ExpertsDescription(experts.count, experts.chosen, experts.width, len(experts.blocks), parameters - unused)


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
    parameters = sum(tensor.parameters for tensor in tensors.values())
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
        dtype=_quantized_types(tensors.values()) or _FLOAT_NAMES[head.dtype],
        parameters=parameters,
        bytes=model.size,
        tied=tied,
        head_parameters=head.parameters,
        head_bytes=head.size,
        kv_bytes_per_token=spec.kv_bytes_per_token,
        experts=_describe_experts(spec, parameters),
    )


def pull(name: str, to_checkpoints: bool = False) -> Path:
    """Fetch a model and its default draft, or their latest files, and return its folder or its GGUF file.

    A folder under checkpoints/ is never written over.
    """
    if name.startswith((ollama.PREFIX, lm_studio.PREFIX)):
        raise InputError(f"{name} is in another program's store, which is only read. Fetch it with that program.")
    repo, revision, tag = hub_id(name)
    folder = CHECKPOINTS / repo.rpartition("/")[2]
    if to_checkpoints and folder.exists():
        raise InputError(f"{folder} exists already. Move it away first.")
    snapshot = None if tag else hub_cache.snapshot(repo, revision)
    gguf = [] if snapshot else hub_cache.gguf_parts(repo, revision, tag, settle=hub.offline())
    if not to_checkpoints:
        on_disk = gguf[0] if gguf else snapshot
        fetched = on_disk if on_disk and hub.offline() else hub.download(repo, revision, tag)
        if not tag and (draft := default_draft(repo)):
            with suppress(UnembedError):  # a run that lacks the draft says so
                pull(draft)
        return fetched
    unfinished = folder.with_name(f".{folder.name}.part")
    if snapshot:
        fetched = shutil.copytree(snapshot, unfinished, dirs_exist_ok=True)
    elif gguf:
        unfinished.mkdir(parents=True, exist_ok=True)
        fetched, *_ = (shutil.copyfile(part, unfinished / part.name) for part in gguf)
    else:
        fetched = hub.download(repo, revision, tag, unfinished)
    return unfinished.rename(folder) / fetched.absolute().relative_to(unfinished.absolute())


def clear(name: str | None = None) -> int:
    """Delete the prepared copies of one model or all, and return the bytes freed. Weights are never touched."""
    try:
        paths = cache.entries() if name is None else _prepared_from(_on_disk(name))
    except NotOnDisk:
        paths = []
    return sum(map(cache.remove, paths))


def find_download(name: str) -> StoredModel:
    """Return the download in the Hub's cache that an alias or Hub id names. Anything else is an error.

    A repository's name stands for all of its files, and a tag for one GGUF file.
    """
    base, colon, tag = name.partition(":")
    for repo in (base, aliases().get(base.lower(), base)):
        if repo in hub_cache.repos():
            folder = hub_cache.repo_folder(repo)
            if not colon:
                return StoredModel(repo, folder, list(folder.rglob("*")))
            for each, parts in hub_cache.gguf_files(repo).items():
                if each.lower() == tag.lower():
                    return StoredModel(f"{repo}:{each}", folder, parts)
    if name.startswith(ollama.PREFIX):
        raise InputError(f"{name} is Ollama's, so delete it with `ollama rm`. {_CLEAR_HINT}")
    if name.startswith(lm_studio.PREFIX):
        raise InputError(f"{name} is LM Studio's, so delete it there. {_CLEAR_HINT}")
    if Path(name).expanduser().exists() or (CHECKPOINTS / name).exists():
        raise InputError(f"{name} is your own, and not a download from the Hub, so delete it yourself.")
    hint = "Leave out the revision: all of them are deleted together." if "@" in name else "See `unembed models`."
    raise InputError(f"{name} is not among the downloads from the Hub. {hint}")


def download_bytes(download: StoredModel) -> int:
    return sum(_sizes(download.files).values())


def remove(name: str) -> int:
    """Delete a download from the Hub and its prepared copies, and return their size in bytes."""
    download = find_download(name)
    size = download_bytes(download) + cache_use()[1]
    repo, _, tag = download.name.partition(":")
    hub_cache.delete(repo, download.files if tag else ())
    cache.remove_obsolete()
    return size - cache_use()[1]
