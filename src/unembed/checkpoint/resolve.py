"""Resolve the name of a model, adapter or tokenizer to the folder or GGUF file that holds it."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from unembed.checkpoint import files, gguf_names, hub, hub_cache, lm_studio, ollama
from unembed.checkpoint.catalog import aliases
from unembed.checkpoint.files import Parts
from unembed.errors import CheckpointError, InputError, NotOnDisk

log = logging.getLogger(__name__)
CHECKPOINTS = Path("checkpoints")
_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?::(\w[\w./+-]*))?(?:@(\w[\w./-]*))?", re.ASCII)
_HUB_HOST = re.compile(r"^(?:https://)?(?:hf|huggingface)\.co/(?=.*/)")  # Model cards give Ollama users this form.
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-\d+")


class ModelLocation(NamedTuple):
    name: str
    folder: Path
    named_file: str | None = None  # The user named this file in the folder.
    repo: str | None = None  # This is set if the folder is a snapshot in the Hub's cache.
    trainer_folder: Path | None = None  # This is set if the folder is one of a Trainer's checkpoints.
    gguf: tuple[Path, ...] = ()  # These are the parts of a GGUF file, beside which nothing in the folder counts.
    modelfile: ollama.Modelfile | None = None

    @property
    def is_adapter(self) -> bool:
        if self.gguf:
            return False
        if self.named_file:
            return self.named_file == files.ADAPTER_WEIGHTS
        return files.is_adapter(str(self.folder), files.file_names(self.folder), from_hub=self.repo is not None)

    def fetch_missing(self, names: tuple[str, ...]) -> None:
        """Complete a cached Hub snapshot if it may lack one of these files."""
        if self.repo:
            hub.fetch_missing(self.repo, self.folder, names)


def hub_id(name: str) -> tuple[str, str, str]:
    """Return the repository, the revision and any GGUF tag that an alias or Hub id stands for."""
    match = _HUB_ID.fullmatch(_HUB_HOST.sub("", name))
    # A tag needs an owner, as in llama.cpp. A name such as gemma3:4b is Ollama's.
    if not match or name.startswith(f"{CHECKPOINTS}/") or (match[2] and "/" not in match[1]):
        raise hub.no_such_model_error(name)
    return aliases().get(match[1].lower(), match[1]), match[3] or "main", match[2] or ""


def _has_weights(folder: Path) -> bool:
    return files.has_safetensors(files.file_names(folder))


def _gguf_location(name: str, file: Path) -> ModelLocation:
    """Return the location of a GGUF file, given any of its parts."""
    folder = file.parent.resolve()
    parts = gguf_names.checked_parts(str(folder), files.file_names(folder), file.name)
    return ModelLocation(name, folder, gguf=tuple(folder / part for part in parts))


def _is_gguf(path: Path) -> bool:
    if path.suffix == gguf_names.SUFFIX:
        return True
    with path.open("rb") as file:  # Ollama's blobs have no suffix.
        return file.read(4) == b"GGUF"


def _only_gguf_model(name: str, folder: Path, names: list[str], remedy: str) -> ModelLocation:
    """Return the one model among a folder's GGUF files. Several may be unrelated, so none is the default."""
    first, *others = gguf_names.models(names)
    if others:
        raise InputError(f"{name} holds several GGUF files ({', '.join([first, *others][:6])}). {remedy}")
    return _gguf_location(name, folder / first)


def _find_in_folder(name: str, folder: Path, parts: Parts) -> ModelLocation:
    """Use the folder itself or, if a Trainer hasn't yet saved its final model there, its latest checkpoint."""
    steps = [path for path in folder.glob("checkpoint-*/") if _TRAINER_CHECKPOINT.fullmatch(path.name)]
    is_enough = files.tokenizer_files(files.file_names(folder)) if parts == Parts.TOKENIZER else _has_weights(folder)
    if not is_enough and not steps and gguf_names.models(names := files.file_names(folder)):
        return _only_gguf_model(name, folder, names, "Give the path of one.")
    if is_enough or not steps:
        folder = folder.resolve()
        parent = folder.parent if _TRAINER_CHECKPOINT.fullmatch(folder.name) else None
        return ModelLocation(name, folder, trainer_folder=parent)
    latest = max(steps, key=lambda path: (_has_weights(path), int(path.name.removeprefix("checkpoint-"))))
    log.info("Using %s, the latest checkpoint in %s.", latest.name, name)
    return ModelLocation(str(Path(name, latest.name)), latest.resolve(), trainer_folder=folder.resolve())


def _find_local(name: str, parts: Parts) -> ModelLocation | None:
    if not name:
        return None
    path = Path(name).expanduser()
    paths = [path, CHECKPOINTS / name]
    if name.lower() in aliases() and not (path / "config.json").is_file():
        paths.remove(path)  # A stray file or folder with an alias's name doesn't hide the alias.
    for path in paths:
        if path.is_dir():
            return _find_in_folder(name, path, parts)
        if path.is_file():
            if parts == Parts.TOKENIZER and path.name == "tokenizer.json":
                return ModelLocation(name, path.parent.resolve())
            if path.suffix != ".safetensors" and path.name != files.INDEX:
                if _is_gguf(path):
                    return _gguf_location(name, path)
                files.reject_pickles(name, [path.name])
                raise CheckpointError(f"{name} is not a model. Give its folder, or its .safetensors or .gguf file.")
            return ModelLocation(name, path.parent.resolve(), path.name)
    return None


def _find_in_ollama(name: str) -> ModelLocation:
    name, manifest = ollama.find_manifest(name)
    parts, modelfile = ollama.read_model(name, manifest)
    return ModelLocation(name, parts[0].parent, gguf=parts, modelfile=modelfile)


def _find_in_lm_studio(name: str, parts: Parts) -> ModelLocation:
    repo, _, tag = name.removeprefix(lm_studio.PREFIX).partition(":")
    folders = {each.lower(): folder for each, folder in lm_studio.folders().items()}
    if (folder := folders.get(f"{lm_studio.PREFIX}{repo}".lower())) is None:
        raise NotOnDisk(f"LM Studio has no model {repo!r} in {lm_studio.store()}. `unembed models` lists its models.")
    names = gguf_names.names_under(folder)
    if tag:
        return _gguf_location(name, folder / gguf_names.choose(repo, names, tag)[0])
    if gguf_names.models(names):
        return _only_gguf_model(name, folder, names, "Add the tag of one, as `unembed models` lists it.")
    return _find_in_folder(name, folder, parts)


def _find_on_hub(name: str, parts: Parts, download: bool) -> ModelLocation:
    repo, revision, tag = hub_id(name)
    tagged = f"{repo}:{tag}" if tag else repo
    label = tagged if revision == "main" else f"{tagged}@{revision}"
    ownerless = repo.partition("/")[2]  # Other tools cache gpt2 under its old name, which has no owner.
    for cache_name in (repo, ownerless) if ownerless == name.partition("@")[0] else (repo,):
        if not tag and (folder := hub_cache.snapshot(cache_name, revision, parts)):
            location = ModelLocation(label, folder.resolve(), repo=cache_name)
            if download:
                location.fetch_missing(("generation_config.json", "tokenizer_config.json"))
            return location
    if cached := hub_cache.gguf_parts(repo, revision, tag, settle=hub.offline() or not download):
        return _gguf_location(label, cached[0])
    if not download:
        raise NotOnDisk(f"{tagged} is not on disk. Fetch it with `unembed models pull {name}`.")
    path = hub.download(repo, revision, tag, parts=parts)
    return _gguf_location(label, path) if path.is_file() else ModelLocation(label, path.resolve(), repo=repo)


def find(name: str | os.PathLike[str], parts: Parts, download: bool = True) -> ModelLocation:
    """Find a model on disk or, if `download` allows, fetch its `parts` from the Hub."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"A model's name must be a string or a path, not {type(name).__name__}.")
    name = os.fspath(name)
    if name.startswith(ollama.PREFIX):
        return _find_in_ollama(name)
    if name.startswith(lm_studio.PREFIX):
        return _find_in_lm_studio(name, parts)
    if location := _find_local(name, parts):
        return location
    if name.endswith(gguf_names.SUFFIX) and ":" not in name:
        raise InputError(f"There is no file {name}. For a file on the Hub, write OWNER/REPO:TAG.")
    try:
        return _find_on_hub(name, parts, download)
    except InputError as error:
        if ollama.has_model(name):
            raise InputError(f"For Ollama's model {name}, write {ollama.PREFIX}{name}.") from error
        raise
