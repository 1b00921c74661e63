"""Keeps a message's text from becoming control tokens, which only the template may write.

Before rendering, a mark goes in front of each control token's name in the messages. Afterwards, the names with no
mark are the template's own.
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
    """Text that no message holds. It is digits, which pass unchanged through filters such as `upper` and `tojson`."""
    return str(10**24 + int.from_bytes(os.urandom(9)))


_MARK = nonce()


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _insert_marks(text: str, offsets: Iterable[int]) -> str:
    return _MARK.join(text[start:end] for start, end in pairwise([0, *offsets, len(text)]))


def marked_like(text: str, marked: str) -> str | None:
    """The text with the marks of another, unless the two differ in more than white space.

    A mark can keep a template from trimming the white space behind it.
    """
    if unmarked(marked) == text:
        return marked
    parts = ["".join(part.split()) for part in marked.split(_MARK)]
    if "".join(parts) != "".join(text.split()):
        return None
    places = [*(i for i, character in enumerate(text) if not character.isspace()), len(text)]
    return _insert_marks(text, (places[count] for count in accumulate(map(len, parts[:-1]))))


class Markup:
    def __init__(self, tokenizer: Tokenizer, control_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._control_ids = set(control_ids)
        self._id_of = {name: token for token in control_ids if (name := tokenizer.inner.id_to_token(token))}
        self._lengths = sorted({len(name) for name in self._id_of}, reverse=True)
        self._first_characters = re.compile("|".join({re.escape(name[0]) for name in self._id_of}) or "(?!)")

    def _names(self, text: str) -> Iterator[tuple[int, str]]:
        """Each place where a control token's name starts, with the longest that does."""
        for match in self._first_characters.finditer(text):
            for length in self._lengths:
                if (name := text[match.start() : match.start() + length]) in self._id_of:
                    yield match.start(), name
                    break

    def mark_names(self, text: str) -> str:
        return _insert_marks(text, (start for start, _ in self._names(text)))

    def mark_beginnings(self, text: str) -> str:
        """Wherever a name could begin, once the template has cut or joined the text."""
        return self._first_characters.sub(lambda match: _MARK + match[0], text)

    def tidied(self, marked: str) -> str:
        """With only the marks that came to stand before a name."""
        parts = marked.split(_MARK)
        text = "".join(parts)
        marks = set(accumulate(map(len, parts[:-1])))
        return _insert_marks(text, (start for start, _ in self._names(text) if start in marks))

    def _written_by_template(self, marked: str) -> list[tuple[int, str]]:
        written = []
        end = 0
        for start, name in self._names(marked):
            if start >= end and not marked.endswith(_MARK, 0, start):
                written.append((start, name))
                end = start + len(name)
        return written

    def encode(self, marked: str) -> list[int]:
        ids = self._tokenizer.encode(unmarked(marked))
        written = self._written_by_template(marked)
        if [token for token in ids if token in self._control_ids] == [self._id_of[name] for _, name in written]:
            return ids
        return self._encode_strictly(marked, written)

    def encode_continuation(self, text: str) -> list[int]:
        """More of a message's text."""
        ids = []
        for token in self._tokenizer.encode_continuation(text):
            ids += self._respelled(token, text) if token in self._control_ids else [token]
        return ids

    @cached_property
    def _strict(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows control tokens only by secret aliases; the aliases; and the real ids for theirs."""
        strict = tokenizers.Tokenizer.from_str(self._tokenizer.inner.to_str())
        added = strict.get_added_tokens_decoder()
        strict.add_special_tokens(list(self._id_of))
        strict.encode_special_tokens = True
        secret = nonce()
        aliases = {name: f"<{secret}:{token}>" for name, token in self._id_of.items()}
        originals = [(aliases[name], added.get(token, AddedToken(name))) for name, token in self._id_of.items()]
        strict.add_tokens(
            [AddedToken(alias, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False) for alias, like in originals]
        )
        real_ids = {strict.encode(aliases[name], add_special_tokens=False).ids[0]: i for name, i in self._id_of.items()}
        return strict, aliases, real_ids

    def _encode_strictly(self, marked: str, written: list[tuple[int, str]]) -> list[int]:
        strict, aliases, real_ids = self._strict
        parts = []
        end = 0
        for start, name in written:
            parts += [marked[end:start], aliases[name]]
            end = start + len(name)
        text = unmarked("".join([*parts, marked[end:]]))
        ids = []
        for token in encode_in_chunks(strict, text):
            ids += self._respelled(token, text) if token in self._control_ids else [real_ids.get(token, token)]
        return ids

    def _respelled(self, token: int, text: str) -> list[int]:
        """A control token's name in other tokens. Even the strict tokenizer gives one that is also a word of its."""
        tokenizer = self._tokenizer
        unknown = [] if tokenizer.unknown_id is None else [tokenizer.unknown_id]
        if [token] == unknown and tokenizer.piece(token).text.strip() not in text:
            return unknown
        return tokenizer.token_bytes.search(tokenizer.piece(token).bytes, self._control_ids) or unknown
