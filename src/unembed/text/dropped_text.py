"""Finds what a tokenizer leaves out of a text, or turns into its unknown token.

What its normaliser rewrites, such as a capital letter or a composed accent, is changed and not lost. Nor is white
space that still parts two words.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from unembed.text.long_texts import PART
from unembed.text.tokenizer import Tokenizer

_MOST_NAMED = 6


def _parts(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + PART
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end


def _parts_words(tokenizer: Tokenizer, white_space: str) -> bool:
    word = tokenizer.sample_word
    ids = [token for token in tokenizer.encode(word + white_space + word) if token != tokenizer.unknown_id]
    return len(tokenizer.token_bytes.bytes_of(ids).decode(errors="replace").split()) == 2


def _lost_in(tokenizer: Tokenizer, text: str) -> Iterator[str]:
    encoding = tokenizer.inner.encode(text, add_special_tokens=False)
    spelling = tokenizer.token_bytes
    unknown = tokenizer.unknown_id
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if token == unknown and text[start:end].strip() != tokenizer.inner.id_to_token(token):
            yield text[start:end]
            return

    spelled = spelling.bytes_of(encoding.ids).decode(errors="ignore")
    # Added tokens are never normalised, so a character has to be missing with and without the normaliser.
    missing = Counter(spelling.normalized(text)) - Counter(spelled)
    missing_as_written = Counter(text) - Counter(spelled)
    around = spelling.normalized("aa")
    for character in missing_as_written:
        if character.isspace():
            if not _parts_words(tokenizer, character):
                yield character
        elif (
            spelling.normalized(f"a{character}a") == around
            or character in missing
            or any(part in missing for part in spelling.normalized(character).lstrip("▁ "))
        ):
            yield character


def lost(tokenizer: Tokenizer, text: str, ids: list[int]) -> str | None:
    """The first few pieces of the text that its ids don't hold, in words."""
    data = text.encode()
    if tokenizer.token_bytes.bytes_of(ids) in (data, b" " + data):
        return None
    pieces: dict[str, None] = {}
    for part in _parts(text):
        pieces |= dict.fromkeys(_lost_in(tokenizer, part))
        if len(pieces) >= _MOST_NAMED:
            break
    return ", ".join(repr(piece[:40]) for piece in islice(pieces, _MOST_NAMED)) or None
