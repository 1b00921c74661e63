"""Lists, describes, downloads and deletes models, and clears their prepared copies from the cache."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unembed.backends import cache
from unembed.checkpoint import hub, hub_cache
from unembed.checkpoint.catalog import aliases, default_draft
from unembed.checkpoint.files import ADAPTER_WEIGHTS, Parts
from unembed.checkpoint.locate import Checkpoint, locate
from unembed.checkpoint.resolve import CHECKPOINTS, hub_id
from unembed.checkpoint.spec import AttentionSpec
from unembed.checkpoint.tensors import missing_tensor_error, stored_tensors
from unembed.errors import InputError, NotOnDisk, UnembedError
from unembed.results.base import Record

_WEIGHT_FILES = "*.safetensors", "*.gguf", "pytorch_model*.bin"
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
    disk_bytes: int  # of all its files, in every revision
    runnable: bool = True
    problem: str = ""  # why it can't be run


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
        if any(any(child.glob(pattern)) for pattern in _WEIGHT_FILES):
            yield child
        yield from _saved_under(child, depth - 1)


def _prepared_from(checkpoint: Checkpoint) -> list[Path]:
    own = checkpoint.adapter.file if checkpoint.adapter else checkpoint.weights[0]
    return [entry.path for entry in cache.readable_entries() if own in entry.weights]


def _disk_bytes(files: Iterable[Path]) -> int:
    """Add up the sizes of files, counting one that several links point to only once."""
    return sum(file.stat().st_size for file in {file.resolve() for file in files} if file.is_file())


def download_bytes(repo: str) -> int:
    """Return the size of all of a repository's revisions in the Hub's cache."""
    return _disk_bytes(hub_cache.repo_folder(repo).rglob("*"))


def list_models() -> list[ListedModel]:
    """List the models under checkpoints/, in the Hub's cache, and wherever else one has been prepared from."""
    cache.remove_obsolete()
    prepared_bytes = Counter[Path]()
    for entry in cache.readable_entries():
        if entry.weights:
            is_adapted = entry.weights[-1].name == ADAPTER_WEIGHTS
            prepared_bytes[entry.weights[-1 if is_adapted else 0]] += len(entry.data)
    alias_of = {repo: alias for alias, repo in aliases().items()}
    listed: dict[Path, ListedModel] = {}

    def add(name: str, folder: Path, disk_bytes: int) -> None:
        alias = alias_of.get(name, "")
        try:
            model = _on_disk(name)
            adapter = model.adapter
            first = adapter.file if adapter else model.weights[0]
            size = first.stat().st_size if adapter else model.size
        except (UnembedError, OSError) as error:
            listed[folder] = ListedModel(name, alias, "", 0, 0, str(folder), "", disk_bytes, False, str(error))
            return
        base = model.name.removesuffix(f" + {adapter.name}") if adapter else ""
        about = model.spec.family, size, prepared_bytes[first], str(first.parent), base
        listed[first] = ListedModel(name, alias, *about, disk_bytes or size)

    for folder in _saved_under(CHECKPOINTS):
        add(folder.as_posix(), folder.resolve(), _disk_bytes(folder.iterdir()))
    for repo in hub_cache.repos():
        add(repo, hub_cache.repo_folder(repo), download_bytes(repo))
    for first in sorted(prepared_bytes.keys() - listed.keys()):
        add(str(first), first, 0)
    return [model for model in listed.values() if model.disk_bytes]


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
    """Fetch a model and its default draft, or their latest files. A folder under checkpoints/ is never written over."""
    repo, revision = hub_id(name)
    folder = CHECKPOINTS / repo.rpartition("/")[2]
    if to_checkpoints and folder.exists():
        raise InputError(f"{folder} exists already. Move it away first.")
    on_disk = hub_cache.snapshot(repo, revision)
    if not to_checkpoints:
        fetched = on_disk if on_disk and hub.offline() else hub.download(repo, revision)
        if draft := default_draft(repo):
            with suppress(UnembedError):  # a run that lacks the draft says so
                pull(draft)
        return fetched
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


def downloaded_repo(name: str) -> str:
    """Return the repository in the Hub's cache that an alias or Hub id names. Anything else is an error."""
    for repo in (name, aliases().get(name.lower())):
        if repo in hub_cache.repos():
            return repo
    if Path(name).expanduser().exists() or (CHECKPOINTS / name).exists():
        raise InputError(f"{name} is your own, and not a download from the Hub, so delete it yourself.")
    hint = "Leave out the revision: all of them are deleted together." if "@" in name else "See `unembed models`."
    raise InputError(f"{name} is not among the downloads from the Hub. {hint}")


def remove(name: str) -> int:
    """Delete a download from the Hub and its prepared copies, and return their size in bytes."""
    repo = downloaded_repo(name)
    size = download_bytes(repo) + cache_use()[1]
    hub_cache.delete(repo)
    cache.remove_obsolete()
    return size - cache_use()[1]
