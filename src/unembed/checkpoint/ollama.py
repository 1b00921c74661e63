"""Find models in Ollama's store, which is only ever read.

A model's manifest is a JSON file at HOST/NAMESPACE/MODEL/TAG that lists its layers. Each layer is a file in `blobs/`,
named by its digest. A manifest list has one manifest for each of Ollama's runners.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from unembed.checkpoint.config import read_json
from unembed.errors import CheckpointError, NotOnDisk

PREFIX = "ollama:"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # Ollama's installer for Linux puts it here.
_MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # The first to have a name wins.
_DEFAULT_START = re.compile(r"^(?:https?://)?(?:(?:registry\.ollama\.ai|ollama\.com)/)?(?:library/)?", re.IGNORECASE)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_GGUF_RUNNERS = ("llamacpp", "ggml")


class Modelfile(NamedTuple):
    """These are the settings that Ollama keeps beside a model's GGUF file."""

    parameters: dict[str, Any]
    system: str
    messages: list[dict[str, str]]  # These go before every conversation.
    go_template: str
    renderer: str  # This names code in Ollama that formats chats in the place of a template.


def _stores() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(given)]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _full_name(name: str) -> str:
    """Return a name as `ollama list` shows it: with its tag, and without the default host and namespace."""
    name = _DEFAULT_START.sub("", name, count=1)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def manifests() -> dict[str, Path]:
    """Map the name of every model in the store, with `ollama:` before it, to its manifest."""
    found: dict[str, Path] = {}
    for store in _stores():
        for folder in _MANIFEST_FOLDERS:
            for path in sorted(store.glob(f"{folder}/*/*/*/[!.]*")):
                host, namespace, model, tag = path.parts[-4:]
                if path.is_file():
                    name = _full_name(f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}")
                    found.setdefault(PREFIX + name, path)
    return found


def find_manifest(name: str) -> tuple[str, Path]:
    """Return the full name and the manifest of the model `ollama:NAME[:TAG]`, ignoring case as Ollama does."""
    wanted = _full_name(name.removeprefix(PREFIX))
    found = manifests()
    for each, path in found.items():
        if each.lower() == f"{PREFIX}{wanted}".lower():
            return each, path
    siblings = [each for each in found if each.lower().startswith(f"{PREFIX}{wanted.rpartition(':')[0]}:".lower())]
    if siblings:
        hint = f"It has {', '.join(siblings)}."
    elif found:
        hint = "Fetch it with `ollama pull`. `unembed models` lists the models that it has."
    else:
        hint = f"No models can be read in {' or '.join(map(str, _stores()))}. Set OLLAMA_MODELS if they are elsewhere."
    raise NotOnDisk(f"Ollama's store has no model {wanted!r}. {hint}")


def has_model(name: str) -> bool:
    return f"{PREFIX}{_full_name(name)}".lower() in map(str.lower, manifests())


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"Ollama's files for {name} can't be read ({error}). Pull the model again.") from error


def _blob(manifest: Path, layer: dict[str, Any]) -> Path:
    if not (match := _DIGEST.fullmatch(layer["digest"])):
        raise ValueError("a digest is malformed")
    return manifest.parents[4].resolve() / "blobs" / f"sha256-{match[1]}"


def _layers(manifest: Path) -> dict[str, list[Path]]:
    """Map each kind of layer, such as `model` or `params`, to its blobs. A manifest list gives its GGUF model's."""
    values = read_json(manifest)
    children = [
        read_json(_blob(manifest, child)) if "digest" in child else child
        for runner in (*_GGUF_RUNNERS, "mlx")
        for child in values.get("manifests", ())
        if child.get("runner") == runner
    ]
    values = next(filter(None, children), values)  # Only some of a list's manifests may have been pulled.
    layers: dict[str, list[Path]] = {}
    for layer in values.get("layers") or ():
        layers.setdefault(layer["mediaType"].rpartition(".")[2], []).append(_blob(manifest, layer))
    if values.get("config", {}).get("digest"):
        layers["config"] = [_blob(manifest, values["config"])]
    return layers


def blobs(name: str, manifest: Path) -> list[Path]:
    """List all of a model's files, even if it can't be run."""
    with _reading(name):
        return [blob for blobs in _layers(manifest).values() for blob in blobs]


def read_model(name: str, manifest: Path) -> tuple[tuple[Path, ...], Modelfile]:
    """Return the parts of a model's GGUF file, and the settings beside it."""
    with _reading(name):
        layers = _layers(manifest)
        if "model" not in layers:
            kind = "is stored for Ollama's MLX runner" if "tensor" in layers else "has no weights on this machine"
            raise CheckpointError(f"{name} {kind}. Pull a tag of it that is a GGUF file.")
        if "adapter" in layers:
            raise CheckpointError(f"{name} has an adapter in GGUF format, which isn't implemented. Merge it first.")
        for part in layers["model"]:
            part.stat()

        def text(kind: str, default: str = "") -> str:
            return layers[kind][-1].read_text("utf-8") if kind in layers else default

        messages = json.loads(text("messages", "[]"))
        return tuple(layers["model"]), Modelfile(
            parameters=dict(json.loads(text("params", "{}"))),
            system=text("system"),
            messages=[{"role": str(each["role"]), "content": str(each["content"])} for each in messages],
            go_template=text("template"),
            renderer=str(json.loads(text("config", "{}")).get("renderer", "")),
        )
