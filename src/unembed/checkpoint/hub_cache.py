"""The Hub's cache on disk, read by its documented layout: importing the client takes longer than a whole warm run."""

import os
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants

from unembed.checkpoint import files
from unembed.checkpoint.files import Parts
from unembed.errors import CheckpointError


def _root(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def conversion_ref(revision: str) -> str:
    """Ours, for the commit in which the Hub converted a revision's pickles. Other tools keep the revision's own ref."""
    return f"{revision}-as-safetensors"


def _holds(folder: Path, parts: Parts) -> bool:
    try:
        names = files.names_in(folder)
        if parts != Parts.TOKENIZER and files.is_adapter(str(folder), names, published=True):
            files.check_adapter(str(folder), names)
            return True
        if Parts.WEIGHTS in parts:
            files.weight_files(folder, published=True)
    except CheckpointError, FileNotFoundError:
        return False
    lacks_config = Parts.CONFIG in parts and "config.json" not in names
    return not (lacks_config or (Parts.TOKENIZER in parts and not files.tokenizer_files(names)))


def snapshot(repo: str, revision: str = "main", parts: Parts = Parts.ALL) -> Path | None:
    """The folder of a model, if these parts of it are on disk."""
    for name in (revision, conversion_ref(revision)):
        ref = _root(repo) / "refs" / name
        folder = _root(repo) / "snapshots" / (ref.read_text().strip() if ref.is_file() else name)
        if _holds(folder, parts):
            return folder
    return None


def repos() -> list[str]:
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def point(repo: str, revision: str, commit: str) -> None:
    """Make a branch or tag stand for this commit's snapshot, in one step."""
    if revision == commit:
        return
    ref = _root(repo) / "refs" / revision
    ref.parent.mkdir(parents=True, exist_ok=True)
    unfinished = _root(repo) / f".ref-{os.getpid()}"
    unfinished.write_text(commit)
    unfinished.replace(ref)


def _absence_mark(folder: Path, name: str) -> Path:
    return folder.parents[1] / ".no_exist" / folder.name / name


def mark_absent(folder: Path, names: Iterable[str]) -> None:
    """Record that a snapshot's commit has no such files."""
    for name in names:
        mark = _absence_mark(folder, name)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def never_asked_for(folder: Path, names: Iterable[str]) -> list[str]:
    """Those files that are neither in a snapshot nor known to be absent from its commit."""
    return [name for name in names if not (folder / name).exists() and not _absence_mark(folder, name).exists()]
