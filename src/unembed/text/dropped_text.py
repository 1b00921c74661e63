"""Find the text that a tokenizer drops or turns into its unknown token.

The library drops such text silently, so a score would be for a text other than the one given. SmolLM2's tokenizer, for
one, drops some control characters. Text that the normaliser edits, such as a capital letter, doesn't count as
dropped, and nor does whitespace that still separates two words.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from unembed.text.long_texts import CHUNK_CHARACTERS
from unembed.text.tokenizer import Tokenizer

_MAX_PIECES_REPORTED = 6


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + CHUNK_CHARACTERS
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end


def _separates_words(tokenizer: Tokenizer, whitespace: str) -> bool:
    word = tokenizer.sample_word
    ids = [token for token in tokenizer.encode(word + whitespace + word) if token != tokenizer.unknown_id]
    return len(tokenizer.token_bytes.bytes_of(ids).decode(errors="replace").split()) == 2


def _dropped_pieces(tokenizer: Tokenizer, text: str) -> Iterator[str]:
    encoding = tokenizer.inner.encode(text, add_special_tokens=False)
    token_bytes = tokenizer.token_bytes
    unknown = tokenizer.unknown_id
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if token == unknown and text[start:end].strip() != tokenizer.inner.id_to_token(token):
            yield text[start:end]
            return

    decoded = token_bytes.bytes_of(encoding.ids).decode(errors="ignore")
    # Added tokens are never normalised, so a character has to be missing with and without the normaliser.
    missing = Counter(token_bytes.normalized(text)) - Counter(decoded)
    missing_as_written = Counter(text) - Counter(decoded)
    without_character = token_bytes.normalized("aa")
    for character in missing_as_written:
        if character.isspace():
            if not _separates_words(tokenizer, character):
                yield character
        elif (
            token_bytes.normalized(f"a{character}a") == without_character
            or character in missing
            or any(part in missing for part in token_bytes.normalized(character).lstrip("▁ "))
        ):
            yield character


def find_dropped_text(tokenizer: Tokenizer, text: str, ids: list[int]) -> str | None:
    """Return the first few pieces of `text` that its `ids` don't encode, quoted for a message, or else None."""
    data = text.encode()
    if tokenizer.token_bytes.bytes_of(ids) in (data, b" " + data):
        return None
    pieces: dict[str, None] = {}
    for chunk in _chunks(text):
        pieces |= dict.fromkeys(_dropped_pieces(tokenizer, chunk))
        if len(pieces) >= _MAX_PIECES_REPORTED:
            break
    return ", ".join(repr(piece[:40]) for piece in islice(pieces, _MAX_PIECES_REPORTED)) or None
