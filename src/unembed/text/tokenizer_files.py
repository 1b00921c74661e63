"""Read a checkpoint's tokenizer files into a `tokenizers.Tokenizer`."""

import codecs
from pathlib import Path
from typing import Any

import tokenizers

from unembed.checkpoint.config import check_not_lfs_pointer, read_json
from unembed.checkpoint.locate import Checkpoint
from unembed.checkpoint.spec import Spec
from unembed.errors import CheckpointError


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def special_tokens_map(config: dict[str, Any]) -> dict[str, str]:
    """Map keys such as `bos_token` and `eos_token` to the names of those tokens."""
    return {key: name for key, value in config.items() if key.endswith("_token") and (name := _content(value))}


def _from_json(path: Path, spec: Spec, config: dict[str, Any]) -> tokenizers.Tokenizer:
    data = path.read_bytes()  # Decoding it in Python would add 4% to a short run.
    inner = tokenizers.Tokenizer.from_buffer(data.removeprefix(codecs.BOM_UTF8))
    # Llama 2's file puts a space after every special token. Transformers follows the config beside it instead.
    is_llama = spec.llama_tokenizer and "Llama" in str(config.get("tokenizer_class"))
    if is_llama and inner.normalizer is not None and b'"Prepend"' in inner.normalizer.__getstate__():
        scheme = "always" if config.get("legacy") else "first"
        if config.get("add_prefix_space") is False:
            scheme = "never"
        inner.normalizer = None
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return inner


def _from_merges(path: Path, spec: Spec, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if not spec.gpt2_tokenizer:
        raise ValueError("without tokenizer.json, only GPT-2's way of splitting text is known")
    inner = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")))
    inner.decoder = tokenizers.decoders.ByteLevel()
    added = {int(i): _content(token) or "" for i, token in config.get("added_tokens_decoder", {}).items()}
    added |= {i: token for token, i in read_json(path.with_name("added_tokens.json")).items()}
    for i, token in sorted(added.items()):
        inner.add_tokens([token])
        if inner.token_to_id(token) != i:
            raise ValueError(f"the added token {token!r} doesn't follow the vocabulary")
    if inner.token_to_id("<|endoftext|>") is not None:
        inner.add_special_tokens(["<|endoftext|>"])
    return inner


def read_tokenizer(checkpoint: Checkpoint, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """Read tokenizer.json, or else vocab.json and merges.txt. `config` is the tokenizer_config.json."""
    has_json = (checkpoint.tokenizer.folder / "tokenizer.json").is_file()
    path = checkpoint.tokenizer.folder / ("tokenizer.json" if has_json else "vocab.json")
    check_not_lfs_pointer(path)
    try:
        inner = (_from_json if has_json else _from_merges)(path, checkpoint.spec, config)
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{path} can't be read as a tokenizer ({error}). Fetch or save it again.") from error

    # As in Transformers, a token that the config names is special even if the file has it only in its vocabulary.
    added = inner.get_added_tokens_decoder()
    named = dict.fromkeys(special_tokens_map(config).values())
    if unmarked := [name for name in named if inner.token_to_id(name) not in (None, *added)]:
        inner.add_special_tokens(unmarked)

    # A tokenizer saved after training often still truncates and pads its input, or skips merges at random.
    inner.no_truncation()
    inner.no_padding()
    if isinstance(inner.model, tokenizers.models.BPE):
        inner.model.dropout = None
    return inner
