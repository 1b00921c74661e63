"""Which of a folder's or repository's files make up a model."""

from collections.abc import Collection
from pathlib import Path

from unembed.checkpoint.config import read_json
from unembed.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATES = ("chat_template.jinja", "chat_template.json")
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATES,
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


def _is_shard(name: str) -> bool:
    return "-of-" in name and name.endswith(".safetensors")


def main_weights(where: str, names: Collection[str], published: bool = False) -> str:
    """The weights file, or the index of the shards.

    Saving a model in one form leaves an older save in the other form lying there. In a `published` repository
    both forms hold the same weights.
    """
    shards = sorted(filter(_is_shard, names))
    if WEIGHTS in names and shards and not published:
        raise CheckpointError(
            f"{where} has both {WEIGHTS} and shards such as {shards[0]}, which may be different weights. "
            "Give the path of the one to run."
        )
    for name in (WEIGHTS, INDEX):
        if name in names:
            return name
    if shards:
        raise CheckpointError(f"{where} has shards but no {INDEX}. Fetch that file too.")
    others = sorted(name for name in names if name.endswith(".safetensors") and not name.startswith(("adapter_", ".")))
    if len(others) > 1:
        raise CheckpointError(f"{where} has several weight files ({', '.join(others[:3])}). Give the path of one.")
    if not others:
        refuse_other_formats(where, names)
        raise CheckpointError(f"{where} has no .safetensors weights.")
    return others[0]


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


def check_settings(folder: Path) -> None:
    names = [path.name for path in folder.iterdir() if path.is_file()]
    if "config.json" not in names:
        raise CheckpointError(f"{folder} has no config.json. Put the model's config beside its weights.")
    tokenizer_files(str(folder), names)


def weight_files(folder: Path, chosen: str | None = None, published: bool = False) -> tuple[Path, ...]:
    """`chosen` is a file the user pointed at."""
    names = [path.name for path in folder.iterdir() if path.is_file()]
    if chosen is None:
        main = main_weights(str(folder), names, published)
    elif _is_shard(chosen):
        main = main_weights(str(folder), [name for name in names if name != WEIGHTS])
    else:
        main = chosen
    files = shard_names(folder / INDEX) if main == INDEX else [main]
    if chosen not in (None, INDEX, *files):
        raise CheckpointError(f"{chosen} is not among the shards that {folder / INDEX} lists: it is from another save.")
    for name in files:
        if name not in names:
            raise CheckpointError(f"{folder} lacks the shard {name}. Fetch or copy it again.")
    return tuple(folder / name for name in files)
