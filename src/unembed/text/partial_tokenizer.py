"""Starts a large BPE tokenizer in a fraction of the time that loading it takes.

A text can only ever use tokens that are spelled somewhere in it. So the library is given just those and their merges,
in their own order, and does all the rest as usual. Once that has cost as much as loading would, the whole is loaded.
"""

import json
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

_BUDGET = 30_000  # characters
_COST_OF_A_CALL = 300  # in characters
_BPE_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")


def take_apart(whole: tokenizers.Tokenizer) -> dict[str, Any] | None:
    """What an PartialTokenizer is made from. None if a token's name might not be spelled in a text that uses it."""
    settings = json.loads(whole.to_str())
    model = settings["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return None
    vocab: dict[str, int] = model["vocab"]
    added = {token["content"]: token["id"] for token in settings["added_tokens"]}
    names = list(vocab | added)
    alphabet = {name: token for name, token in vocab.items() if len(name) == 1 or name.startswith("<0x")}
    is_numbered_in_order = list((vocab | added).values()) == list(range(len(names)))
    if not is_numbered_in_order or (model["ignore_merges"] and set("".join(vocab.keys() - added)) - alphabet.keys()):
        return None
    # Added tokens keep their ids only in the vocabulary, where none may pass for a letter or a word that it lacks.
    spells_out_words = model["ignore_merges"] and (model["byte_fallback"] or model["unk_token"])
    if any(len(name) == 1 or name.startswith("<0x") or spells_out_words for name in added.keys() - vocab):
        return None
    merges = [(vocab[left], vocab[right], vocab[left + right]) for left, right in model["merges"]]
    if model["unk_token"] in vocab:
        alphabet[model["unk_token"]] = vocab[model["unk_token"]]
    settings["model"] = model | {"vocab": alphabet | added, "merges": []}
    return {
        "base": json.dumps(settings).encode(),
        "names": names,
        "merges": np.array(merges, np.int32).reshape(-1, 3).T.tobytes(),
        "vocab_size": len(vocab),
        "max_length": max(map(len, vocab)),
        "options": {key: model[key] for key in _BPE_OPTIONS if model[key] is not None},
    }


class PartialTokenizer:
    """As much of the library's Tokenizer as is used here. `parts` is what `take_apart` made."""

    def __init__(self, parts: dict[str, Any], load_whole: Callable[[], tokenizers.Tokenizer]) -> None:
        self._parts = parts
        self._load_whole = load_whole
        self._names: list[str] = parts["names"]
        self._ids = dict(zip(self._names, range(len(self._names)), strict=True))
        self._budget = _BUDGET
        self._in_use = threading.Lock()

        # With no merges, it cuts a text into the symbols that merging would start from.
        self._small = tokenizers.Tokenizer.from_buffer(parts["base"])
        self.model = self._small.model
        self.normalizer = self._small.normalizer
        self.pre_tokenizer = self._small.pre_tokenizer
        self.decoder = self._small.decoder
        self.get_added_tokens_decoder = self._small.get_added_tokens_decoder

    @cached_property
    def _whole(self) -> tokenizers.Tokenizer:
        return self._load_whole()

    def to_str(self) -> str:
        return self._whole.to_str()

    def id_to_token(self, token: int) -> str | None:
        return self._names[token] if 0 <= token < len(self._names) else None

    def token_to_id(self, name: str) -> int | None:
        return self._ids.get(name)

    def _model_for(self, symbols: str) -> tokenizers.models.BPE:
        lengths = range(1, self._parts["max_length"] + 1)
        spelled = {symbols[start : start + length] for start in range(len(symbols)) for length in lengths}
        size = self._parts["vocab_size"]
        vocab = {name: self._ids[name] for name in spelled if self._ids.get(name, size) < size}
        is_spelled = np.zeros(len(self._names), bool)
        is_spelled[list(vocab.values())] = True
        left, right, result = np.frombuffer(self._parts["merges"], np.int32).reshape(3, -1)
        needed = is_spelled[result].nonzero()[0]
        merges = [(self._names[a], self._names[b]) for a, b in zip(left[needed], right[needed], strict=True)]
        return tokenizers.models.BPE(vocab, merges, **self._parts["options"])

    def encode(self, text: str, add_special_tokens: bool = True) -> tokenizers.Encoding:
        self._budget -= len(text) + _COST_OF_A_CALL
        if self._budget < 0 or not self._in_use.acquire(blocking=False):
            return self._whole.encode(text, add_special_tokens=add_special_tokens)
        try:
            self._small.model = self._model_for("".join(self._small.encode(text, add_special_tokens=False).tokens))
            return self._small.encode(text, add_special_tokens=add_special_tokens)
        finally:
            self._small.model = self.model
            self._in_use.release()
