"""Read and update the Hub's cache through its documented layout.

Importing the client's `try_to_load_from_cache` takes about 245 ms of CPU time and `scan_cache_dir` 125 ms, against 7 ms
for its constants (huggingface_hub 2.9). Either would be a large part of a warm run.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants

from unembed.checkpoint import files
from unembed.checkpoint.files import Parts
from unembed.errors import CheckpointError, UnembedError


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def conversion_ref(revision: str) -> str:
    """Return the ref under which a revision's safetensors conversion is cached. Other tools use the plain ref."""
    return f"{revision}-as-safetensors"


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
        ref = repo_folder(repo) / "refs" / name
        folder = repo_folder(repo) / "snapshots" / (ref.read_text().strip() if ref.is_file() else name)
        if _has_parts(folder, parts):
            return folder
    return None


def repos() -> list[str]:
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def delete(repo: str) -> None:
    """Delete every revision of a repository, and any shared blobs that no other repository uses."""
    from huggingface_hub import DeleteCacheStrategy

    # The client's `delete_revisions` goes by commit, which a repository shares with its copy under an older name.
    nothing = frozenset[Path]()
    folder = repo_folder(repo)
    repos = frozenset([folder])
    DeleteCacheStrategy(
        0, blobs=nothing, refs=nothing, repos=repos, snapshots=nothing, cache_dir=folder.parent
    ).execute()
    if folder.exists():  # The client only logs its failures.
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
