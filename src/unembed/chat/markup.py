"""Keep the text of a message from becoming control tokens, which only the chat template may write.

Before rendering, a secret mark is put before each control token's name in the messages. In the rendered text, a name
with no mark is therefore the template's own, and one with a mark is encoded as ordinary text.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise

import tokenizers
from tokenizers import AddedToken

from unembed.text.long_texts import encode_in_chunks
from unembed.text.tokenizer import Tokenizer


def nonce() -> str:
    """Return a random string that no message holds. Its digits survive filters such as `upper` and `tojson`."""
    return str(10**24 + int.from_bytes(os.urandom(9)))


_MARK = nonce()
# Before rendering, the mark of a whole name also has its token's id, which shows if the template removes the name.
_NAME_MARK = nonce()
_ID_DIGITS = 9
_NAME_MARKS = re.compile(rf"{_NAME_MARK}(\d{{{_ID_DIGITS}}})")


def strip_marks(text: str) -> str:
    return text.replace(_MARK, "")


def _insert_marks(text: str, offsets: Iterable[int]) -> str:
    return _MARK.join(text[start:end] for start, end in pairwise([0, *offsets, len(text)]))


def copy_marks(text: str, marked: str) -> str | None:
    """Return `text` with the marks of `marked`, or None if the two differ in more than whitespace.

    Whitespace may differ because a mark can keep a template from trimming it.
    """
    if strip_marks(marked) == text:
        return marked
    parts = ["".join(part.split()) for part in marked.split(_MARK)]
    if "".join(parts) != "".join(text.split()):
        return None
    offsets = [*(i for i, character in enumerate(text) if not character.isspace()), len(text)]
    return _insert_marks(text, (offsets[count] for count in accumulate(map(len, parts[:-1]))))


class ControlTokenEncoder:
    """This class marks the names of `control_ids` in messages, and encodes marked text."""

    def __init__(self, tokenizer: Tokenizer, control_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.control_ids = set(control_ids)
        self._id_of = {name: token for token in control_ids if (name := tokenizer.inner.id_to_token(token))}
        self._lengths = sorted({len(name) for name in self._id_of}, reverse=True)
        self._first_characters = re.compile("|".join({re.escape(name[0]) for name in self._id_of}) or "(?!)")

    def _find_names(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each offset at which a control token's name starts, with the longest name that does."""
        for match in self._first_characters.finditer(text):
            for length in self._lengths:
                if (name := text[match.start() : match.start() + length]) in self._id_of:
                    yield match.start(), name
                    break

    def _marked(self, text: str, other_mark: str) -> str:
        marks = {start: f"{_NAME_MARK}{self._id_of[name]:0{_ID_DIGITS}}" for start, name in self._find_names(text)}
        return self._first_characters.sub(lambda match: marks.get(match.start(), other_mark) + match[0], text)

    def mark_names(self, text: str) -> str:
        return self._marked(text, other_mark="")

    def mark_first_characters(self, text: str) -> str:
        """Mark every character that could begin a name, since a template may cut or join text to form one."""
        return self._marked(text, other_mark=_MARK)

    def settle_marks(self, rendered: str) -> str:
        """Drop the mark of each name that the template removed, which would turn its own next token into text."""
        pieces = _NAME_MARKS.split(rendered)
        texts = [strip_marks(piece) for piece in pieces[::2]]
        text = "".join(texts)
        starts = accumulate(map(len, texts))
        names = (self._tokenizer.inner.id_to_token(int(token)) or "" for token in pieces[1::2])
        pieces[1::2] = [
            _MARK if text.startswith(name, start) else "" for name, start in zip(names, starts, strict=False)
        ]
        return "".join(pieces)

    def prune_marks(self, marked: str) -> str:
        """Remove every mark that doesn't stand before a control token's name."""
        parts = marked.split(_MARK)
        text = "".join(parts)
        marks = set(accumulate(map(len, parts[:-1])))
        return _insert_marks(text, (start for start, _ in self._find_names(text) if start in marks))

    def _unmarked_names(self, marked: str) -> list[tuple[int, str]]:
        found = []
        end = 0
        for start, name in self._find_names(marked):
            if start >= end and not marked.endswith(_MARK, 0, start):
                found.append((start, name))
                end = start + len(name)
        return found

    def encode(self, marked: str) -> list[int]:
        """Encode rendered text, so that only the names without a mark become control tokens."""
        ids = self._tokenizer.encode(strip_marks(marked))
        names = self._unmarked_names(marked)
        if [token for token in ids if token in self.control_ids] == [self._id_of[name] for _, name in names]:
            return ids
        return self._encode_strictly(marked, names)

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that continues a message, without any control token."""
        ids = []
        for token in self._tokenizer.encode_continuation(text):
            ids += self._encode_as_text(token, text) if token in self.control_ids else [token]
        return ids

    @cached_property
    def _strict(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """Build a tokenizer that recognises control tokens only by secret aliases.

        Return it, the alias of each name, and the real id for each alias's id.
        """
        strict = tokenizers.Tokenizer.from_str(self._tokenizer.inner.to_str())
        added = strict.get_added_tokens_decoder()
        strict.add_special_tokens(list(self._id_of))
        strict.encode_special_tokens = True
        secret = nonce()
        aliases = {name: f"<{secret}:{token}>" for name, token in self._id_of.items()}
        real = {aliases[name]: added.get(token, AddedToken(name)) for name, token in self._id_of.items()}
        strict.add_tokens([AddedToken(k, lstrip=v.lstrip, rstrip=v.rstrip, normalized=False) for k, v in real.items()])
        real_ids = {strict.encode(aliases[name], add_special_tokens=False).ids[0]: i for name, i in self._id_of.items()}
        return strict, aliases, real_ids

    def _encode_strictly(self, marked: str, control_names: list[tuple[int, str]]) -> list[int]:
        strict, aliases, real_ids = self._strict
        parts = []
        end = 0
        for start, name in control_names:
            parts += [marked[end:start], aliases[name]]
            end = start + len(name)
        text = strip_marks("".join([*parts, marked[end:]]))
        ids = []
        for token in encode_in_chunks(strict, text):
            ids += self._encode_as_text(token, text) if token in self.control_ids else [real_ids.get(token, token)]
        return ids

    def _encode_as_text(self, token: int, text: str) -> list[int]:
        """Encode a control token's name with other tokens. The strict tokenizer needs this if the name is a word."""
        tokenizer = self._tokenizer
        unknown = [] if tokenizer.unknown_id is None else [tokenizer.unknown_id]
        if [token] == unknown and tokenizer.piece(token).text.strip() not in text:
            return unknown
        return tokenizer.token_bytes.search(tokenizer.piece(token).bytes, self.control_ids) or unknown
