"""Decide which files of a folder or Hub repository make up a model.

In these functions, `names` lists the files, `where` is what errors call their folder, and `from_hub` says that they
come from a Hub repository, where two forms of the weights can be trusted to be the same model.
"""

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
CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATES,
)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Parts(Flag):
    """These flags name the parts of a model that a caller needs. An adapter is small, so it is fetched whole."""

    CONFIG = auto()
    TOKENIZER = auto()
    WEIGHTS = auto()
    ALL = CONFIG | TOKENIZER | WEIGHTS


def file_names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def has_only_pickles(names: Collection[str]) -> bool:
    is_pickled = any(name.startswith("pytorch_model") and name.endswith(".bin") for name in names)
    return is_pickled and not has_safetensors(names)


def has_safetensors(names: Collection[str]) -> bool:
    return any(name.endswith(".safetensors") for name in names)


def reject_pickles(where: str, names: Collection[str]) -> None:
    if any(name.endswith(_PICKLES) for name in names):
        raise CheckpointError(
            f"{where} has its weights in a pickle, which can run code and is never loaded. "
            "Save the model as safetensors, as Transformers' save_pretrained() does."
        )


def _is_shard(name: str) -> bool:
    return "-of-" in name and name.endswith(".safetensors")


def main_weights_file(where: str, names: Collection[str], from_hub: bool = False) -> str:
    """Return the name of the weights file, or of the index of the shards.

    A local folder that has both is rejected, since saving in one form leaves behind an older save in the other.
    """
    shards = sorted(filter(_is_shard, names))
    if WEIGHTS in names and shards and not from_hub:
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
        reject_pickles(where, names)
        raise CheckpointError(f"{where} has no .safetensors weights, and no model in a GGUF file.")
    return others[0]


def tokenizer_files(names: Collection[str]) -> list[str]:
    """Return the names of the tokenizer's files, or an empty list if there is no tokenizer."""
    kinds = ["tokenizer.json"], ["vocab.json", "merges.txt"]
    return next((files for files in kinds if all(name in names for name in files)), [])


def no_tokenizer_error(where: str) -> MissingPart:
    return MissingPart(
        f"{where} has neither tokenizer.json nor vocab.json and merges.txt. Give `tokenizer` the model that it was "
        "tuned from, or save the tokenizer beside the weights."
    )


def is_adapter(where: str, names: Collection[str], from_hub: bool) -> bool:
    """Return whether the files are an adapter. A merged model beside it wins, but only on the Hub.

    In a local folder the merged model may be an older one, so having both is an error.
    """
    is_whole = "config.json" in names and (WEIGHTS in names or INDEX in names)
    if is_whole and ADAPTER_WEIGHTS in names and not from_hub:
        raise CheckpointError(
            f"{where} has both a whole model and an adapter. Give the path of {WEIGHTS} or of {ADAPTER_WEIGHTS}."
        )
    return not is_whole and (ADAPTER_CONFIG in names or ADAPTER_WEIGHTS in names)


def check_adapter(where: str, names: Collection[str]) -> None:
    if ADAPTER_WEIGHTS not in names:
        reject_pickles(where, [name for name in names if name.startswith("adapter_")])
    for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        if name not in names:
            raise CheckpointError(f"{where} is an adapter without its {name}. Save it with PEFT's save_pretrained().")


def needed_files(repo: str, names: Collection[str], parts: Parts) -> list[str]:
    """List a Hub repository's files that `parts` needs. Weights come last, so a snapshot that has them is complete."""
    tokenizer = tokenizer_files(names)
    configs = [name for name in CONFIG_FILES if name in names]
    if parts != Parts.TOKENIZER and is_adapter(repo, names, from_hub=True):
        check_adapter(repo, names)
        return [*configs, *tokenizer, ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    weights = [main_weights_file(repo, names, from_hub=True)] if Parts.WEIGHTS in parts else []
    if Parts.TOKENIZER in parts and not tokenizer:
        raise no_tokenizer_error(repo)
    return [*configs, *tokenizer, *weights]


def shard_names(index: Path) -> list[str]:
    table = read_json(index).get("weight_map")
    if not isinstance(table, dict) or not all(isinstance(n, str) and n == Path(n).name for n in table.values()):
        raise CheckpointError(f"{index} needs a `weight_map` from tensor names to files in the same folder.")
    return sorted(set(table.values()))


def weight_files(folder: Path, named_file: str | None = None, from_hub: bool = False) -> tuple[Path, ...]:
    """Return the paths of a model's weights. `named_file` is a file in the folder that the user asked for."""
    names = file_names(folder)
    if named_file is None:
        main = main_weights_file(str(folder), names, from_hub)
    elif _is_shard(named_file):
        main = main_weights_file(str(folder), [name for name in names if name != WEIGHTS])
    else:
        main = named_file
    files = shard_names(folder / INDEX) if main == INDEX else [main]
    if named_file not in (None, INDEX, *files):
        raise CheckpointError(
            f"{named_file} is not among the shards that {folder / INDEX} lists: it is from another save."
        )
    for name in files:
        if name not in names:
            raise CheckpointError(f"{folder} lacks the shard {name}. Fetch or copy it again.")
    return tuple(folder / name for name in files)
