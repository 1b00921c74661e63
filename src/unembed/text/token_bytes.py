"""Map each token to the exact bytes that it adds in the middle of a text."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenizers

if TYPE_CHECKING:
    from unembed.text.partial_tokenizer import PartialTokenizer

type InnerTokenizer = tokenizers.Tokenizer | PartialTokenizer

# Byte-level BPE writes printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_AFTER_BYTE_ALPHABET = chr(256 + len(_BYTE_OF))
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Piece(NamedTuple):
    text: str  # An incomplete character is shown as \xNN.
    bytes: bytes


def _steps(component: Any) -> list[dict[str, Any]]:
    """Return the settings of a decoder or pre-tokenizer, and of each step if it is a Sequence."""

    def flattened(state: dict[str, Any]) -> list[dict[str, Any]]:
        inside = state.get("decoders") or state.get("pretokenizers") or []
        return [state, *(step for part in inside for step in flattened(part))]

    return [] if component is None else flattened(json.loads(component.__getstate__()))


class TokenBytes:
    """This class decodes single tokens to bytes, which the library can't do for a part of a character.

    `rows` is the embedding's height, and `size` excludes any rows at the end that only pad it. `load_table` returns a
    cached copy of `table`.
    """

    def __init__(self, inner: InnerTokenizer, rows: int, load_table: Callable[[], list[bytes]] | None = None) -> None:
        self.inner = inner
        self.size = next((count for count in range(rows, 0, -1) if inner.id_to_token(count - 1) is not None), 0)
        self._load_table = load_table
        self._decoder = inner.decoder
        steps = _steps(inner.decoder) + _steps(inner.pre_tokenizer)
        self._byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self._word_suffix: str | None = next((step["suffix"] for step in steps if step["type"] == "BPEDecoder"), None)
        self._added = set(inner.get_added_tokens_decoder())
        self._pieces: dict[int, Piece] = {}

    def normalized(self, text: str) -> str:
        return text if self.inner.normalizer is None else str(self.inner.normalizer.normalize_str(text))

    @cached_property
    def implies_spaces(self) -> bool:
        """Return whether the tokenizer discards spaces, and its decoder puts them back between words."""
        pre_tokenizer = self.inner.pre_tokenizer
        if (
            pre_tokenizer is None
            or "".join(word for word, _ in pre_tokenizer.pre_tokenize_str(self.normalized("a b"))) != "ab"
        ):
            return False
        return self._decoder is None or self.marks_word_ends or " " in self._decoder.decode(["a", "b"])

    @property
    def marks_word_ends(self) -> bool:
        """Return whether tokens carry a suffix such as `</w>`, so that a space depends on the previous token."""
        return self._word_suffix is not None

    def _decode_token(self, token: int, name: str) -> bytes:
        if self._byte_level:
            if token not in self._added and max(name, default="") < _AFTER_BYTE_ALPHABET:
                return name.translate(_BYTE_OF).encode("latin-1")
            return name.encode()
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        if self._decoder is not None:  # A decoder treats the first token differently, so put another before it.
            return str(self._decoder.decode(["a", name])).removeprefix("a").encode()
        # With no decoder the library puts a space between tokens, which is only right if spaces aren't tokens.
        return f" {name}".encode() if self.implies_spaces else name.replace("▁", " ").encode()

    def piece(self, token: int) -> Piece:
        if token not in self._pieces:
            name = self.inner.id_to_token(token)
            if name is None:
                self._pieces[token] = Piece(f"<unused {token}>", b"")
            else:
                data = self._decode_token(token, name)
                self._pieces[token] = Piece(data.decode(errors="backslashreplace"), data)
        return self._pieces[token]

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """Return the bytes that `token` adds to a text that ends in the token `previous`."""
        if self._word_suffix and previous is not None:
            name = self.inner.id_to_token(previous) or ""
            if name.endswith(self._word_suffix):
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
        """Return every token's bytes, indexed by id."""
        if self._load_table:
            return self._load_table()
        names = map(self.inner.id_to_token, range(self.size))
        return [b"" if name is None else self._decode_token(token, name) for token, name in enumerate(names)]

    @cached_property
    def space_ids(self) -> list[int]:
        """Return the ids of the tokens that begin with a space."""
        if self._load_table:
            return [token for token, data in enumerate(self.table) if data[:1] == b" "]
        by_start: dict[str, bool] = {}  # A name's first characters decide it. This takes half the table's time.
        ids = []
        for token, name in enumerate(map(self.inner.id_to_token, range(self.size))):
            start = name if name is None or name.startswith("<0x") else name[:2]
            if start and start not in by_start:
                by_start[start] = self._decode_token(token, name or "").startswith(b" ")
            if start and by_start[start]:
                ids.append(token)
        return ids

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        # Byte-fallback tokens have the lower ids, so an ordinary token with the same bytes wins.
        return {data: token for token, data in enumerate(self.table) if data}

    @cached_property
    def _max_length(self) -> int:
        return max(map(len, self.table))

    def search(self, data: bytes, avoid: Collection[int]) -> list[int] | None:
        """Find tokens outside `avoid` that decode to exactly `data`, preferring long ones, or return None."""
        # This maps each offset from which the end can be reached to a token, and the offset after that token.
        next_token: dict[int, tuple[int, int]] = {}
        for start in reversed(range(len(data))):
            for end in range(min(len(data), start + self._max_length), start, -1):
                token = self._ids_by_bytes.get(data[start:end])
                if token is not None and token not in avoid and (end == len(data) or end in next_token):
                    next_token[start] = token, end
                    break
        ids = []
        offset = 0
        while offset in next_token:
            token, offset = next_token[offset]
            ids.append(token)
        return ids if offset == len(data) else None
