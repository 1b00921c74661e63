"""Which of a folder's or repository's files make up a model."""

from collections.abc import Collection
from pathlib import Path

from unembed.checkpoint.config import read_json
from unembed.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def refuse_other_formats(where: str, names: Collection[str]) -> None:
    """Name what these files are, if they are weights of a kind that isn't loaded."""
    if any(name.startswith("adapter_") for name in names):
        raise CheckpointError(
            f"{where} is an adapter (LoRA), not a whole model. Merge it with PEFT's merge_and_unload() and save that."
        )
    if any(name.endswith(".gguf") for name in names):
        raise CheckpointError(f"{where} is in llama.cpp's GGUF format. Use the safetensors model it was made from.")
    if any(name.endswith(_PICKLES) for name in names):
        raise CheckpointError(
            f"{where} has its weights in a pickle, which can run code and is never loaded. "
            "Save the model as safetensors, as Transformers' save_pretrained() does."
        )


def main_weights(where: str, names: Collection[str]) -> str:
    """The weights file, or the index of the shards."""
    for name in (WEIGHTS, INDEX):
        if name in names:
            return name
    found = sorted(name for name in names if name.endswith(".safetensors") and not name.startswith(("adapter_", ".")))
    if any("-of-" in name for name in found):
        raise CheckpointError(f"{where} has shards but no {INDEX}. Fetch that file too.")
    if len(found) > 1:
        raise CheckpointError(f"{where} has several weight files ({', '.join(found[:3])}). Give the path of one.")
    if not found:
        refuse_other_formats(where, names)
        raise CheckpointError(f"{where} has no .safetensors weights.")
    return found[0]


def tokenizer_files(where: str, names: Collection[str]) -> list[str]:
    for files in (["tokenizer.json"], ["vocab.json", "merges.txt"]):
        if all(name in names for name in files):
            return files
    raise CheckpointError(
        f"{where} has neither tokenizer.json nor vocab.json and merges.txt. "
        "Save the tokenizer beside the weights with Transformers' save_pretrained()."
    )


def shard_names(index: Path) -> list[str]:
    table = read_json(index).get("weight_map")
    if not isinstance(table, dict) or not all(isinstance(n, str) and n == Path(n).name for n in table.values()):
        raise CheckpointError(f"{index} needs a `weight_map` from tensor names to files in the same folder.")
    return sorted(set(table.values()))


def weight_files(folder: Path, chosen: str | None = None) -> tuple[Path, ...]:
    """The weights of a folder that holds a whole model. `chosen` is a file the user pointed at."""
    names = [path.name for path in folder.iterdir() if path.is_file()]
    main = chosen if chosen and "-of-" not in chosen else main_weights(str(folder), names)
    if "config.json" not in names:
        raise CheckpointError(f"{folder} has no config.json. Put the model's config beside its weights.")
    tokenizer_files(str(folder), names)
    files = shard_names(folder / INDEX) if main == INDEX else [main]
    for name in files:
        if name not in names:
            raise CheckpointError(f"{folder} lacks the shard {name}. Fetch or copy it again.")
    return tuple(folder / name for name in files)
