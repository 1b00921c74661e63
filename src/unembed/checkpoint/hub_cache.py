"""Read and update the Hub's cache through its documented layout.

Importing the client's `try_to_load_from_cache` takes about 245 ms of CPU time and `scan_cache_dir` 125 ms, against 7 ms
for its constants (huggingface_hub 2.9). Either would be a large part of a warm run.
"""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from unembed.checkpoint import files, gguf_names
from unembed.checkpoint.files import Parts
from unembed.errors import CheckpointError, InputError, UnembedError


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def conversion_ref(revision: str) -> str:
    """Return the ref under which a revision's safetensors conversion is cached. Other tools use the plain ref."""
    return f"{revision}-as-safetensors"


def gguf_ref(revision: str, tag: str) -> str:
    """Return the ref under which a GGUF file is cached, so that fetching one never hides a file of an older commit."""
    return f"{revision}-as-gguf-{re.sub(r'[^A-Z0-9]', '_', tag.upper()) or 'default'}"


def _snapshot_folder(repo: str, revision: str) -> Path:
    ref = repo_folder(repo) / "refs" / revision
    return repo_folder(repo) / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)


def _has_parts(folder: Path, parts: Parts) -> bool:
    try:
        needed = files.needed_files(str(folder), files.file_names(folder), parts)
        if files.INDEX in needed:
            files.weight_files(folder, from_hub=True)  # This checks that every shard is there.
    except CheckpointError, FileNotFoundError:
        return False
    return Parts.CONFIG not in parts or "config.json" in needed or files.ADAPTER_CONFIG in needed


def snapshot(repo: str, revision: str = "main", parts: Parts = Parts.ALL) -> Path | None:
    """Return a model's folder in the cache, or None unless these `parts` of it are there."""
    for name in (revision, conversion_ref(revision)):
        if _has_parts(folder := _snapshot_folder(repo, name), parts):
            return folder
    return None


def gguf_parts(repo: str, revision: str, tag: str, settle: bool) -> list[Path]:
    """Return the parts of the cached GGUF file that a tag names, or an empty list.

    Without a tag, only the Hub can say which file is the default, or whether there are safetensors. So that is taken
    from an earlier download, unless `settle` says to make do with any file that is here.
    """
    refs = [gguf_ref(revision, tag)]
    if tag or settle:
        folder = repo_folder(repo) / "refs"
        refs += [revision, *sorted(ref.relative_to(folder).as_posix() for ref in folder.glob(f"{revision}-as-gguf-*"))]
    for ref in refs:
        folder = _snapshot_folder(repo, ref)
        with suppress(InputError):
            return [folder.resolve() / name for name in gguf_names.choose(repo, gguf_names.names_under(folder), tag)]
    return []


def gguf_files(repo: str) -> dict[str, list[Path]]:
    """Map the tag of each of a repository's cached GGUF files to its parts, in every revision."""
    snapshots = sorted(repo_folder(repo).glob("snapshots/*/"))
    names = {name for folder in snapshots for name in gguf_names.names_under(folder)}
    return {
        gguf_names.tag_of(first, names): [
            path for folder in snapshots for name in gguf_names.part_names(first) if (path := folder / name).is_file()
        ]
        for first in gguf_names.first_parts(names)
    }


def repos() -> list[str]:
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def _blob(link: Path) -> Path:
    """Return the repository's own blob for a file of a snapshot. That may be a link too, to a shared blob."""
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def delete(repo: str, only: Collection[Path] = ()) -> None:
    """Delete every revision of a repository, or `only` these files of its snapshots.

    A blob goes too, unless another file or another repository uses it.
    """
    from huggingface_hub import DeleteCacheStrategy

    # The client's `delete_revisions` goes by commit, which a repository shares with its copy under an older name.
    nothing = frozenset[Path]()
    folder = repo_folder(repo)
    kept = {path for path in folder.glob("snapshots/**/*") if path.is_file()}.difference(only) if only else set()
    if kept:
        unused = {*map(_blob, only)} - {*map(_blob, kept)}
        links, blobs, repos = frozenset(only), frozenset(b for b in unused if b.parent == folder / "blobs"), nothing
    else:
        links, blobs, repos = nothing, nothing, frozenset([folder])
    DeleteCacheStrategy(
        0, files=links, blobs=blobs, refs=nothing, repos=repos, snapshots=nothing, cache_dir=folder.parent
    ).execute()
    if any(path.exists() for path in blobs | repos):  # The client only logs its failures.
        raise UnembedError(f"Can't delete all of {folder}. Check its permissions, and that no program is using it.")


def write_ref(repo: str, revision: str, commit: str) -> None:
    """Atomically point a branch or tag at a commit's snapshot."""
    if revision == commit:
        return
    ref = repo_folder(repo) / "refs" / revision
    ref.parent.mkdir(parents=True, exist_ok=True)
    unfinished = repo_folder(repo) / f".ref-{os.getpid()}"
    unfinished.write_text(commit)
    unfinished.replace(ref)


def _no_exist_marker(folder: Path, name: str) -> Path:
    return folder.parents[1] / ".no_exist" / folder.name / name


def mark_absent(folder: Path, names: Iterable[str]) -> None:
    """Record that the commit of the snapshot in `folder` has no files with these names."""
    for name in names:
        marker = _no_exist_marker(folder, name)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def unknown_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Return the files that are neither in the snapshot nor recorded as absent from its commit."""
    return [name for name in names if not (folder / name).exists() and not _no_exist_marker(folder, name).exists()]
