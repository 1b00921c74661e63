"""Start a large BPE tokenizer without loading all of it.

A text can only use tokens that are substrings of it, so the library is given just those tokens and their merges. The
whole tokenizer is loaded once that has cost as much as loading it would.

Starting up and encoding a short prompt takes 0.24 s of CPU time in place of 0.87 s with 152,000 tokens, and 0.37 s in
place of 3.0 s with 262,000 (tokenizers 0.23, on the tokenizers of benchmarks/shapes.py).
"""

import json
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

_BUDGET_CHARACTERS = 30_000  # Encoding this much text costs about as much as loading the whole tokenizer.
_CALL_COST_CHARACTERS = 300
_BPE_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")


def split_tokenizer(whole: tokenizers.Tokenizer) -> dict[str, Any] | None:
    """Return the data for a PartialTokenizer, or None if a text could use a token that isn't a substring of it."""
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
    # Added tokens keep their ids only if they join the vocabulary, where BPE must not mistake one for a character,
    # a byte or a whole word.
    looks_up_whole_words = model["ignore_merges"] and (model["byte_fallback"] or model["unk_token"])
    if any(len(name) == 1 or name.startswith("<0x") or looks_up_whole_words for name in added.keys() - vocab):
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
    """This class stands in for `tokenizers.Tokenizer`. `parts` comes from `split_tokenizer`."""

    def __init__(self, parts: dict[str, Any], load_whole: Callable[[], tokenizers.Tokenizer]) -> None:
        self._parts = parts
        self._load_whole = load_whole
        self._names: list[str] = parts["names"]
        self._ids = dict(zip(self._names, range(len(self._names)), strict=True))
        self._budget = _BUDGET_CHARACTERS
        self._lock = threading.Lock()

        # The base tokenizer has no merges, so it splits a text into the symbols that BPE starts from.
        self._base = tokenizers.Tokenizer.from_buffer(parts["base"])
        self.model = self._base.model
        self.normalizer = self._base.normalizer
        self.pre_tokenizer = self._base.pre_tokenizer
        self.decoder = self._base.decoder
        self.get_added_tokens_decoder = self._base.get_added_tokens_decoder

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
        substrings = {symbols[start : start + length] for start in range(len(symbols)) for length in lengths}
        size = self._parts["vocab_size"]
        vocab = {name: self._ids[name] for name in substrings if self._ids.get(name, size) < size}
        is_substring = np.zeros(len(self._names), bool)
        is_substring[list(vocab.values())] = True
        left, right, result = np.frombuffer(self._parts["merges"], np.int32).reshape(3, -1)
        needed = is_substring[result].nonzero()[0]
        merges = [(self._names[a], self._names[b]) for a, b in zip(left[needed], right[needed], strict=True)]
        return tokenizers.models.BPE(vocab, merges, **self._parts["options"])

    def encode(self, text: str, add_special_tokens: bool = True) -> tokenizers.Encoding:
        self._budget -= len(text) + _CALL_COST_CHARACTERS
        if self._budget < 0 or not self._lock.acquire(blocking=False):
            return self._whole.encode(text, add_special_tokens=add_special_tokens)
        try:
            self._base.model = self._model_for("".join(self._base.encode(text, add_special_tokens=False).tokens))
            return self._base.encode(text, add_special_tokens=add_special_tokens)
        finally:
            self._base.model = self.model
            self._lock.release()
