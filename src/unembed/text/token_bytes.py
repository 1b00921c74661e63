"""The exact bytes that each token stands for, in the middle of a text."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenizers

if TYPE_CHECKING:
    from unembed.text.partial_tokenizer import PartialTokenizer

type Inner = tokenizers.Tokenizer | PartialTokenizer

# Byte-level BPE writes printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_AFTER_BYTE_ALPHABET = chr(256 + len(_BYTE_OF))
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Piece(NamedTuple):
    text: str  # with \xNN for a part of a character
    bytes: bytes


def _steps(component: Any) -> list[dict[str, Any]]:
    """The settings of a decoder or pre-tokenizer, or of each one in a sequence of them."""

    def flattened(state: dict[str, Any]) -> list[dict[str, Any]]:
        inside = state.get("decoders") or state.get("pretokenizers") or []
        return [state, *(step for part in inside for step in flattened(part))]

    return [] if component is None else flattened(json.loads(component.__getstate__()))


class TokenBytes:
    def __init__(self, inner: Inner, rows: int, known_table: Callable[[], list[bytes]] | None = None) -> None:
        self.inner = inner
        self.size = next((count for count in range(rows, 0, -1) if inner.id_to_token(count - 1) is not None), 0)
        self._known_table = known_table
        self._decoder = inner.decoder
        steps = _steps(inner.decoder) + _steps(inner.pre_tokenizer)
        self._byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self._word_end: str | None = next((step["suffix"] for step in steps if step["type"] == "BPEDecoder"), None)
        self._added = set(inner.get_added_tokens_decoder())
        self._pieces: dict[int, Piece] = {}

    def normalized(self, text: str) -> str:
        return text if self.inner.normalizer is None else str(self.inner.normalizer.normalize_str(text))

    @cached_property
    def implies_spaces(self) -> bool:
        """Whether the tokenizer throws spaces away, and its decoder puts them between words."""
        splitter = self.inner.pre_tokenizer
        if splitter is None or "".join(word for word, _ in splitter.pre_tokenize_str(self.normalized("a b"))) != "ab":
            return False
        return self._decoder is None or self.marks_word_ends or " " in self._decoder.decode(["a", "b"])

    @property
    def marks_word_ends(self) -> bool:
        """If so, the space before a token depends on the token before it."""
        return self._word_end is not None

    def _spell(self, token: int, name: str) -> bytes:
        if self._byte_level:
            if token not in self._added and max(name, default="") < _AFTER_BYTE_ALPHABET:
                return name.translate(_BYTE_OF).encode("latin-1")
            return name.encode()
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        if self._decoder is not None:  # it treats the start of a text differently, so give it something first
            return str(self._decoder.decode(["a", name])).removeprefix("a").encode()
        # With no decoder the library puts a space between tokens, which is only right if spaces aren't tokens.
        return f" {name}".encode() if self.implies_spaces else name.replace("▁", " ").encode()

    def piece(self, token: int) -> Piece:
        if token not in self._pieces:
            name = self.inner.id_to_token(token)
            if name is None:
                self._pieces[token] = Piece(f"<unused {token}>", b"")
            else:
                data = self._spell(token, name)
                self._pieces[token] = Piece(data.decode(errors="backslashreplace"), data)
        return self._pieces[token]

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """What a token adds to a text that ends in the previous one."""
        if self._word_end and previous is not None:
            name = self.inner.id_to_token(previous) or ""
            if name.endswith(self._word_end):
                return b" " + self.piece(token).bytes
        return self.piece(token).bytes

    def bytes_of(self, ids: Iterable[int], previous: int | None = None) -> bytes:
        data = bytearray()
        for token in ids:
            data += self.bytes_after(previous, token)
            previous = token
        return bytes(data)

    @cached_property
    def table(self) -> list[bytes]:
        """Every token's bytes."""
        if self._known_table:
            return self._known_table()
        names = map(self.inner.id_to_token, range(self.size))
        return [b"" if name is None else self._spell(token, name) for token, name in enumerate(names)]

    @cached_property
    def space_ids(self) -> list[int]:
        """The tokens that begin with a space."""
        if self._known_table:
            return [token for token, data in enumerate(self.table) if data[:1] == b" "]
        by_start: dict[str, bool] = {}  # the first characters of a name decide it, which saves spelling them all
        ids = []
        for token, name in enumerate(map(self.inner.id_to_token, range(self.size))):
            start = name if name is None or name.startswith("<0x") else name[:2]
            if start and start not in by_start:
                by_start[start] = self._spell(token, name or "").startswith(b" ")
            if start and by_start[start]:
                ids.append(token)
        return ids

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.table) if data}  # byte fallbacks come first, and lose

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.table))

    def search(self, data: bytes, avoid: Collection[int]) -> list[int] | None:
        """Some tokens that spell exactly these bytes, long ones first, if there are any."""
        choice: dict[int, tuple[int, int]] = {}  # from each offset that can reach the end: a token, and where it ends
        for start in reversed(range(len(data))):
            for end in range(min(len(data), start + self._longest), start, -1):
                token = self._ids_by_bytes.get(data[start:end])
                if token is not None and token not in avoid and (end == len(data) or end in choice):
                    choice[start] = token, end
                    break
        ids = []
        offset = 0
        while offset in choice:
            token, offset = choice[offset]
            ids.append(token)
        return ids if offset == len(data) else None
