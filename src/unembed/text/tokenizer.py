"""Encode text with a checkpoint's tokenizer, and find its special tokens."""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import tokenizers

from unembed.checkpoint.config import read_json
from unembed.checkpoint.locate import Checkpoint
from unembed.checkpoint.resolve import ModelLocation
from unembed.errors import CheckpointError, InputError
from unembed.text.long_texts import encode_in_chunks
from unembed.text.tokenizer_cache import load_cached, load_token_bytes
from unembed.text.tokenizer_files import special_tokens_map


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._own_ids: dict[str, list[int]] = {}  # The tokenizer itself lists these, by fields such as `eos_token_id`.
        if checkpoint.tokenizer.gguf:
            self._load_gguf(checkpoint.tokenizer)
        else:
            folder = checkpoint.tokenizer.folder
            self.config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
            self.token_bytes = load_token_bytes(checkpoint, self.config)
        self.special_tokens_map = special_tokens_map(self.config)
        self.inner = self.token_bytes.inner
        self.size = self.token_bytes.size  # The model's ids from this one up only pad the embedding.
        self.piece = self.token_bytes.piece

    def _load_gguf(self, location: ModelLocation) -> None:
        from unembed.text.gguf_chat import chat_config
        from unembed.text.gguf_tokenizer import GGUFVocabulary

        vocabulary = GGUFVocabulary(location.gguf[0])
        self.token_bytes = load_cached(location.gguf[0], self._checkpoint.spec.vocab, vocabulary.build)
        inner = self.token_bytes.inner
        self.config = vocabulary.special_tokens_map(inner) | chat_config(vocabulary.metadata, location.modelfile)
        self._own_ids = {"eos_token_id": vocabulary.end_ids(inner)}

    def _configured_ids(self, role: str) -> list[int]:
        named: list[Any] = []
        for config in (self._checkpoint.generation_config, self._checkpoint.config, self._own_ids):
            value = config.get(f"{role}_token_id")
            named += value if isinstance(value, list) else [value]
        if name := self.special_tokens_map.get(f"{role}_token"):
            named.append(self.inner.token_to_id(name))
        return list(dict.fromkeys(i for i in named if type(i) is int and 0 <= i < self.size))

    @cached_property
    def bos_ids(self) -> list[int]:
        return self._configured_ids("bos")

    @cached_property
    def eos_ids(self) -> list[int]:
        return self._configured_ids("eos")

    @cached_property
    def special_ids(self) -> set[int]:
        return {token for token, added in self.inner.get_added_tokens_decoder().items() if added.special}

    @cached_property
    def unknown_id(self) -> int | None:
        """Return the id of the unknown token, if there is one."""
        model: Any = self.inner.model
        if isinstance(model, tokenizers.models.Unigram):
            unknown: int | None = json.loads(model.__getstate__())["unk_id"]
            return unknown
        return self.inner.token_to_id(model.unk_token) if model.unk_token else None

    @cached_property
    def sample_word(self) -> str:
        """Return a word that this tokenizer can encode, for probing how it behaves."""
        if self.inner.token_to_id("a") is not None:
            return "a"
        words = (self.piece(token).text.strip() for token in range(self.size) if token not in self.special_ids)
        return next((word for word in words if word.isalnum() and self.token_bytes.normalized(word).endswith(word)), "")

    @cached_property
    def added_bos_ids(self) -> list[int]:
        """Return the BOS ids that go before every text. An EOS that the tokenizer appends is ignored."""
        encoding = self.inner.encode(self.sample_word)
        before = encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]
        if not before and self._checkpoint.spec.needs_bos:
            bos = self.inner.token_to_id(self.special_tokens_map.get("bos_token", "<bos>"))
            return [] if bos is None else [bos]
        return list(before) or (self.bos_ids[:1] if self.config.get("add_bos_token") else [])

    @cached_property
    def adds_space(self) -> bool:
        """Return whether the tokenizer puts a space before a text's first word, as SentencePiece does."""
        return self.token_bytes.bytes_of(self.encode(self.sample_word)).startswith(b" ")

    def encode(self, text: str) -> list[int]:
        """Encode a text without adding special tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid UTF-8 at character {error.start + 1}.") from error
        try:
            ids = encode_in_chunks(self.inner, text)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"This model's tokenizer has no token for {self._first_unknown_word(text)!r}.") from error
        if ids and max(ids) >= self._checkpoint.spec.vocab:
            raise CheckpointError(
                f"The tokenizer gives {self.inner.id_to_token(max(ids))!r} the id {max(ids)}, but the embedding has "
                f"only {self._checkpoint.spec.vocab} rows. Resize the embedding, or use the model's own tokenizer."
            )
        return ids

    def encode_sample(self, text: str) -> list[int]:
        """Encode sample text without failing: drop ids beyond the model's, and use arbitrary ids if all else fails."""
        try:
            ids = self.inner.encode(text).ids
        except Exception:  # The text has unknown words, and there is no unknown token.
            ids = list(range(min(self.size, len(text))))
        return [token for token in ids if token < self.size]

    def _first_unknown_word(self, text: str) -> str:
        for word in text.split():
            try:
                self.inner.encode(word)
            except Exception:
                return word[:40]
        return text[:40]

    def encode_continuation(self, text: str) -> list[int]:
        """Encode a text that follows other text, without the space that the tokenizer would put before it."""
        if self.adds_space and not self.token_bytes.implies_spaces:
            for anchor in ("\0", "\n", "0"):  # These seldom merge with what follows them.
                with suppress(InputError):
                    alone = self.encode(anchor)
                    anchored = self.encode(anchor + text)
                    if anchored[: len(alone)] == alone:
                        return anchored[len(alone) :]
        return self.encode(text)

    def encode_exactly(self, text: str, avoid: Collection[int], previous: int | None = None) -> list[int] | None:
        """Return ids that decode to exactly `text`, even if the tokenizer would normalise it, or else None.

        The ids in `avoid` aren't used. `previous` is the token that the text follows.
        """
        with suppress(InputError):
            ids = self.encode_continuation(text)
            if self.token_bytes.bytes_of(ids, previous) == text.encode() and not any(token in avoid for token in ids):
                return ids
        data = text.encode(errors="surrogatepass")
        searched = self.token_bytes.search(data, avoid)
        return searched if searched is not None and self.token_bytes.bytes_of(searched, previous) == data else None
