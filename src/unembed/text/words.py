"""Which of a text's tokens make up each of its words. A word is what stands between white space.

White space goes with the word after it, as in most tokenizers' own tokens.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from unembed.errors import InputError
from unembed.text.stream import TextStream
from unembed.text.tokenizer import Tokenizer


class WordSpan(NamedTuple):
    start: int  # in characters
    end: int
    tokens: slice


def _ink(text: str) -> int:
    """The characters that aren't white space."""
    return sum(map(len, text.split()))


def _spans(words: list[re.Match[str]], sizes: list[int], token_sizes: list[int]) -> Iterator[WordSpan]:
    """Words that share a token come out as one."""
    first_word = 0
    first_token = 0
    tokens_used = 0
    owed = 0  # characters of the words so far that no token has covered yet
    for index, (word, size) in enumerate(zip(words, sizes, strict=True)):
        owed += size
        while owed > 0:
            owed -= token_sizes[tokens_used]
            tokens_used += 1
        if not owed:
            end = len(token_sizes) if index == len(words) - 1 else tokens_used
            yield WordSpan(words[first_word].start(), word.end(), slice(first_token, end))
            first_word = index + 1
            first_token = tokens_used


def word_spans(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[WordSpan]:
    """Tokens and words are matched by counting characters, since a tokenizer may change the white space."""

    @cache
    def ink_as_read(word: str) -> int:
        return _ink(tokenizer.spelling.bytes_of(tokenizer.encode(word)).decode(errors="replace"))

    stream = TextStream()
    pieces = [stream.push(tokenizer.piece(token).bytes, final=i == len(ids) - 1) for i, token in enumerate(ids)]
    token_sizes = [_ink(piece) for piece in pieces]
    words = list(re.finditer(r"\S+", text))
    is_verbatim = "".join("".join(pieces).split()) == "".join(text.split())
    sizes = [len(word[0]) if is_verbatim else ink_as_read(word[0]) for word in words]
    if sum(sizes) != sum(token_sizes):
        raise InputError(
            "This text's tokens can't be matched to its words, since the tokenizer or template rewrites it."
        )
    return list(_spans(words, sizes, token_sizes))
