"""Which of a text's tokens make up each of its words.

A word is what stands between white space, or one character of a script that is written without spaces. White space
goes with the word after it, as in most tokenizers' own tokens.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from unembed.errors import InputError
from unembed.text.tokenizer import Tokenizer

# Thai, Lao, Tibetan, Myanmar, Khmer, and then Chinese and Japanese with their punctuation.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3001-\u312f\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f"
_UNSPACED += "\U00020000-\U000323af"
_WORD = re.compile(rf"([{_UNSPACED}])|[^\s{_UNSPACED}]+")


class Cut(NamedTuple):
    """A place among a text's tokens: before this one, or some bytes into it."""

    token: int
    offset: int = 0


class WordSpan(NamedTuple):
    start: int  # in characters
    end: int
    first: Cut
    last: Cut  # where it ends
    needs_space: bool  # whether it takes white space to show that the word is over


class _Word(NamedTuple):
    start: int
    end: int
    needs_space: bool


def _words(text: str) -> list[_Word]:
    words: list[_Word] = []
    for match in _WORD.finditer(text):
        is_mark = unicodedata.category(match[0][0]).startswith("M")
        if is_mark and words and words[-1].end == match.start():  # a vowel sign or an accent, on the character before
            words[-1] = words[-1]._replace(end=match.end())
        else:
            words.append(_Word(match.start(), match.end(), needs_space=not match[1]))
    return words


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _spans(words: list[_Word], sizes: list[int], pieces: list[bytes], read: str) -> Iterator[WordSpan]:
    """`read` is the pieces' text, and `sizes` count each word's characters in it. White space isn't counted."""
    widths = [len(character.encode(errors="surrogateescape")) for character in read]
    places = [
        (end - width, end) for c, width, end in zip(read, widths, accumulate(widths), strict=True) if not c.isspace()
    ]
    token_ends = list(accumulate(map(len, pieces)))
    start, first = words[0].start, Cut(0)
    for word, following, count in zip(words, words[1:], accumulate(sizes), strict=False):
        if not 0 < count < len(places):
            continue  # the tokenizer has dropped all that is on one side
        end = places[count - 1][1]
        token = bisect_left(token_ends, end)
        last = Cut(token + 1)
        if places[count][0] < token_ends[token]:  # the next word starts in the same token
            if word.needs_space and following.needs_space:
                continue  # so the two come out as one
            last = Cut(token, end - token_ends[token] + len(pieces[token]))
        yield WordSpan(start, word.end, first, last, word.needs_space)
        start, first = following.start, last
    yield WordSpan(start, words[-1].end, first, Cut(len(pieces)), words[-1].needs_space and not read[-1:].isspace())


def word_spans(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[WordSpan]:
    """Tokens and words are matched by counting characters, since a tokenizer may change the white space."""

    @cache
    def size_as_read(word: str) -> int:
        return len(_without_spaces(tokenizer.token_bytes.bytes_of(tokenizer.encode(word)).decode(errors="replace")))

    words = _words(text)
    if not words:
        raise InputError("The text has no words.")
    pieces = [tokenizer.piece(token).bytes for token in ids]
    read = b"".join(pieces).decode(errors="surrogateescape")
    is_verbatim = _without_spaces(read) == _without_spaces(text)
    sizes = [end - start if is_verbatim else size_as_read(text[start:end]) for start, end, _ in words]
    if sum(sizes) != len(_without_spaces(read)):
        raise InputError(
            "This text's tokens can't be matched to its words, since the tokenizer or template rewrites it."
        )
    return list(_spans(words, sizes, pieces, read))
