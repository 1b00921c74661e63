"""Translate a GGUF file's special tokens and sampling defaults into the fields of a generation_config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unembed.checkpoint.gguf.header import read_metadata
from unembed.checkpoint.ollama import Modelfile

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# These map names in `general.sampling` and in Ollama's parameters to the fields, where they differ.
_FIELDS = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
}
_SAME_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "presence_penalty", "frequency_penalty"),
    *("mirostat", "xtc_probability"),  # These aren't implemented, and are passed on so that a run can say so.
)


def token_id(metadata: Mapping[str, Any], role: str) -> int | None:
    token = metadata.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int and token >= 0 else None


def _id_list(metadata: Mapping[str, Any], key: str) -> list[int]:
    values = metadata.get(f"tokenizer.ggml.{key}")
    return [token for token in values if type(token) is int] if isinstance(values, list) else []


def end_ids(metadata: Mapping[str, Any]) -> list[int]:
    """Return the tokens that the file says end generation, with EOS first. Only Ollama writes `eos_token_ids`."""
    listed = [token for role in _END_ROLES if (token := token_id(metadata, role)) is not None]
    return listed + _id_list(metadata, "eos_token_ids")


def generation_config(path: Path, modelfile: Modelfile | None) -> dict[str, Any]:
    """Return the file's defaults, with any of Ollama's parameters laid over them."""
    metadata = read_metadata(path)
    config: dict[str, Any] = {
        "bos_token_id": token_id(metadata, "bos"),
        "eos_token_id": end_ids(metadata),
        "suppress_tokens": _id_list(metadata, "suppress_tokens"),
    }
    stored = {k.removeprefix("general.sampling."): v for k, v in metadata.items() if k.startswith("general.sampling.")}
    for name, value in (*stored.items(), *(modelfile.parameters.items() if modelfile else ())):
        if name in _FIELDS or name in _SAME_FIELDS:
            # A float32 holds 0.95 as 0.949999988.
            config[_FIELDS.get(name, name)] = float(f"{value:.6g}") if isinstance(value, float) else value
    if isinstance(limit := config.get("max_new_tokens"), int) and limit <= 0:  # This means that there is none.
        del config["max_new_tokens"]
    return config
