"""A checkpoint's tokenizer, with the exact bytes of each token."""

import re
from typing import Any

import tokenizers

from unembed.checkpoint.config import check_not_lfs_pointer, read_json
from unembed.checkpoint.locate import Checkpoint
from unembed.errors import CheckpointError, InputError
from unembed.lazy import lazy

# Byte-level BPE writes printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_MERGE_FILES = ("vocab.json", "merges.txt")


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, folder = checkpoint, checkpoint.folder
        self.settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        path = folder / "tokenizer.json"
        path = path if path.is_file() else folder / "vocab.json"
        check_not_lfs_pointer(path)
        try:
            self.inner = self._from_merges() if path.name == "vocab.json" else self._from_json()
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} can't be read as a tokenizer ({error}). Fetch or save it again.") from error
        # A tokenizer saved after training often still cuts and pads its input.
        self.inner.no_truncation()
        self.inner.no_padding()
        self._pieces: dict[int, tuple[str, bytes]] = {}

    def _from_json(self) -> tokenizers.Tokenizer:
        inner = tokenizers.Tokenizer.from_str((self._checkpoint.folder / "tokenizer.json").read_text("utf-8-sig"))
        # Llama 2's file puts a space after every special token. Transformers follows the settings beside it instead.
        is_llama = self._checkpoint.spec.family == "llama" and "Llama" in str(self.settings.get("tokenizer_class"))
        if is_llama and inner.normalizer is not None and b'"Prepend"' in inner.normalizer.__getstate__():
            scheme = "always" if self.settings.get("legacy") else "first"
            scheme = "never" if self.settings.get("add_prefix_space") is False else scheme
            inner.normalizer = None
            inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        return inner

    def _from_merges(self) -> tokenizers.Tokenizer:
        folder = self._checkpoint.folder
        if self._checkpoint.spec.family not in ("gpt2", "gpt_neo", "gpt_neox"):
            raise ValueError("without tokenizer.json, only the GPT families' way of splitting text is known")
        inner = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*(str(folder / n) for n in _MERGE_FILES)))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(bool(self.settings.get("add_prefix_space")))
        inner.decoder = tokenizers.decoders.ByteLevel()
        added = {int(i): _content(token) or "" for i, token in self.settings.get("added_tokens_decoder", {}).items()}
        added |= {i: token for token, i in read_json(folder / "added_tokens.json").items()}
        for i, token in sorted(added.items()):
            inner.add_tokens([token])
            if inner.token_to_id(token) != i:
                raise ValueError(f"the added token {token!r} doesn't follow the vocabulary")
        names = ["<|endoftext|>", *self.special_names.values()]
        inner.add_special_tokens([name for name in names if inner.token_to_id(name) is not None])
        return inner

    @lazy
    def special_names(self) -> dict[str, str]:
        """bos_token, eos_token and the like."""
        return {
            key: name for key, value in self.settings.items() if key.endswith("_token") and (name := _content(value))
        }

    @lazy
    def size(self) -> int:
        """How many of the model's ids are real tokens. Any above only pad the embedding."""
        return next(
            (i for i in range(self._checkpoint.spec.vocab, 0, -1) if self.inner.id_to_token(i - 1) is not None), 0
        )

    def _special_ids(self, role: str) -> list[int]:
        found: list[Any] = []
        for config in (self._checkpoint.generation_config, self._checkpoint.config):
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        if name := self.special_names.get(f"{role}_token"):
            found.append(self.inner.token_to_id(name))
        return list(dict.fromkeys(i for i in found if type(i) is int and 0 <= i < self.size))

    @lazy
    def eos_ids(self) -> list[int]:
        return self._special_ids("eos")

    @lazy
    def start_id(self) -> int:
        """The token that stands for the start of a text: BOS, or else EOS."""
        if ids := self._opening or self._special_ids("bos") or self.eos_ids:
            return ids[0]
        raise InputError("This model has no BOS or EOS token to start from. Give it some text, or a --context.")

    @lazy
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after would end the prompt, so that is left out."""
        whole = self.inner.encode("a")
        before = whole.ids[: [*whole.special_tokens_mask, 0].index(0)]
        return list(before) or (self._special_ids("bos")[:1] if self.settings.get("add_bos_token") else [])

    def encode(self, text: str) -> list[int]:
        """The tokens of the text alone."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid UTF-8 at character {error.start + 1}.") from error
        ids: list[int] = self.inner.encode(text, add_special_tokens=False).ids
        if ids and max(ids) >= self._checkpoint.spec.vocab:
            raise CheckpointError(
                f"The tokenizer gives {self.inner.id_to_token(max(ids))!r} the id {max(ids)}, but the embedding has "
                f"only {self._checkpoint.spec.vocab} rows. Resize the embedding, or use the model's own tokenizer."
            )
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens of a text that starts a sequence. There is at least one."""
        ids = self.encode(text)
        if ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        return ids or [self.start_id]

    def encode_continuation(self, text: str) -> list[int]:
        """The tokens of a text that follows other text, so without the space SentencePiece puts in front."""
        if self._adds_space:
            anchor, anchored = self.encode("\0"), self.encode(f"\0{text}")
            if anchored[: len(anchor)] == anchor:
                return anchored[len(anchor) :]
        return self.encode(text)

    @lazy
    def _adds_space(self) -> bool:
        return b"".join(map(self.bytes_of, self.encode("a"))).startswith(b" ")

    @lazy
    def _byte_level(self) -> bool:
        steps = [step for step in (self.inner.decoder, self.inner.pre_tokenizer) if step is not None]
        return any(b'"ByteLevel"' in step.__getstate__() for step in steps)

    @lazy
    def _added(self) -> set[int]:
        return set(self.inner.get_added_tokens_decoder())

    def piece(self, token: int) -> tuple[str, bytes]:
        """A token's text, with \\xNN for a part of a character, and its bytes."""
        if token not in self._pieces:
            name = self.inner.id_to_token(token)
            data = self._bytes(token, name or "")
            self._pieces[token] = f"<unused {token}>" if name is None else data.decode(errors="backslashreplace"), data
        return self._pieces[token]

    def bytes_of(self, token: int) -> bytes:
        return self.piece(token)[1]

    def _bytes(self, token: int, name: str) -> bytes:
        if self._byte_level:
            if token not in self._added and max(name, default="") < chr(256 + len(_BYTE_OF)):
                return name.translate(_BYTE_OF).encode("latin-1")
            return name.encode()
        match = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(match[1]) if match else name.replace("▁", " ").encode()

    @lazy
    def space_ids(self) -> list[int]:
        """The tokens that begin with a space."""
        marks = (" ", "Ġ") if self._byte_level else (" ", "▁", "<0x20>")
        names = map(self.inner.id_to_token, range(self.size))
        return [token for token, name in enumerate(names) if name and name.startswith(marks)]
