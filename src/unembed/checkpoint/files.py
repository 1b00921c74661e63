"""Which of a folder's or repository's files make up a model."""

from collections.abc import Collection
from enum import Flag, auto
from pathlib import Path

from unembed.checkpoint.config import read_json
from unembed.errors import CheckpointError, MissingPart

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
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


class Parts(Flag):
    """Of a model, that a job needs. An adapter is small, and is always taken whole."""

    CONFIG = auto()
    TOKENIZER = auto()
    WEIGHTS = auto()
    ALL = CONFIG | TOKENIZER | WEIGHTS


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def has_only_pickles(names: Collection[str]) -> bool:
    is_pickled = any(name.startswith("pytorch_model") and name.endswith(".bin") for name in names)
    return is_pickled and not any(name.endswith(".safetensors") for name in names)


def refuse_other_formats(where: str, names: Collection[str]) -> None:
    """Name what these files are, if they are weights of a kind that isn't loaded."""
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


def tokenizer_files(names: Collection[str]) -> list[str]:
    """Empty if there is no tokenizer."""
    kinds = ["tokenizer.json"], ["vocab.json", "merges.txt"]
    return next((files for files in kinds if all(name in names for name in files)), [])


def no_tokenizer(where: str) -> MissingPart:
    return MissingPart(
        f"{where} has neither tokenizer.json nor vocab.json and merges.txt. Give `tokenizer` the model that it was "
        "tuned from, or save the tokenizer beside the weights."
    )


def is_adapter(where: str, names: Collection[str], published: bool) -> bool:
    """Where a repository has a merged model too, that is the same model. In a folder, it may be an older one."""
    is_whole = "config.json" in names and (WEIGHTS in names or INDEX in names)
    if is_whole and ADAPTER_WEIGHTS in names and not published:
        raise CheckpointError(
            f"{where} has both a whole model and an adapter. Give the path of {WEIGHTS} or of {ADAPTER_WEIGHTS}."
        )
    return not is_whole and (ADAPTER_CONFIG in names or ADAPTER_WEIGHTS in names)


def check_adapter(where: str, names: Collection[str]) -> None:
    if ADAPTER_WEIGHTS not in names:
        refuse_other_formats(where, [name for name in names if name.startswith("adapter_")])
    for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        if name not in names:
            raise CheckpointError(f"{where} is an adapter without its {name}. Save it with PEFT's save_pretrained().")


def shard_names(index: Path) -> list[str]:
    table = read_json(index).get("weight_map")
    if not isinstance(table, dict) or not all(isinstance(n, str) and n == Path(n).name for n in table.values()):
        raise CheckpointError(f"{index} needs a `weight_map` from tensor names to files in the same folder.")
    return sorted(set(table.values()))


def weight_files(folder: Path, chosen: str | None = None, published: bool = False) -> tuple[Path, ...]:
    """`chosen` is a file the user pointed at."""
    names = names_in(folder)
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
