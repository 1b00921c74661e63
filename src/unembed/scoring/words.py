"""The surprisal of words, from the probabilities of their tokens.

A word is what stands between white space, or one character of a script that is written without spaces. The
punctuation at either end of it can be split off, and then counts as a word of its own.

Most tokens start with the space before their word, so a word's own tokens don't yet say that it is over: `vet` may
still become `veteran`. The probability of the space that ends it is therefore moved to it from the word after
(Oh and Schuler 2024; Pimentel and Meister 2024).
"""

import math
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from unembed.arrays import Ints
from unembed.decoding.distribution import Distribution
from unembed.errors import InputError
from unembed.results.scores import ScoredToken, Word
from unembed.scoring.passages import Passage
from unembed.text.tokenizer import Tokenizer

# Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese, in which a whole sentence would otherwise be one word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3001-\u312f\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f"
_UNSPACED += "\U00020000-\U000323af"
_WORD = re.compile(rf"([{_UNSPACED}])|[^\s{_UNSPACED}]+")


class Boundary(NamedTuple):
    """A point in a text's tokens: `offset` bytes into the token with this index."""

    token: int
    offset: int = 0


class WordSpan(NamedTuple):
    start: int  # in characters
    end: int
    first: Boundary  # where it starts among the tokens
    last: Boundary  # where it ends
    needs_space: bool  # whether it takes white space to show that the word is over


class _WordRange(NamedTuple):
    start: int
    end: int
    needs_space: bool


def _words(text: str) -> list[_WordRange]:
    words: list[_WordRange] = []
    for match in _WORD.finditer(text):
        is_mark = unicodedata.category(match[0][0]).startswith("M")
        if is_mark and words and words[-1].end == match.start():  # a vowel sign or an accent, on the character before
            words[-1] = words[-1]._replace(end=match.end())
        else:
            words.append(_WordRange(match.start(), match.end(), needs_space=not match[1]))
    return words


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def _split_punctuation(text: str, word: _WordRange) -> list[_WordRange]:
    """Split a word into any punctuation before it, itself and any punctuation after it."""
    own = text[word.start : word.end]
    leading, trailing = (len(list(takewhile(_is_punctuation, each))) for each in (own, reversed(own)))
    if leading == len(own):
        return [word]
    start, end = word.start + leading, word.end - trailing
    parts = _WordRange(word.start, start, False), word._replace(start=start, end=end), word._replace(start=end)
    return [part for part in parts if part.start < part.end]


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _spans(words: list[_WordRange], sizes: list[int], pieces: list[bytes], decoded: str) -> Iterator[WordSpan]:
    """Locate each word in `pieces`, whose text is `decoded`. `sizes` count each word's characters in that text."""
    widths = [len(character.encode(errors="surrogateescape")) for character in decoded]
    ends = zip(decoded, widths, accumulate(widths), strict=True)
    byte_ranges = [(end - width, end) for character, width, end in ends if not character.isspace()]
    token_ends = list(accumulate(map(len, pieces)))
    start, first = words[0].start, Boundary(0)
    for word, following, count in zip(words, words[1:], accumulate(sizes), strict=False):
        if not 0 < count < len(byte_ranges):
            continue  # the tokenizer has dropped all that is on one side
        end = byte_ranges[count - 1][1]
        token = bisect_left(token_ends, end)
        last = Boundary(token + 1)
        if byte_ranges[count][0] < token_ends[token]:  # the next word starts in the same token
            if word.needs_space and following.needs_space:
                continue  # so the two come out as one
            last = Boundary(token, end - token_ends[token] + len(pieces[token]))
        yield WordSpan(start, word.end, first, last, word.needs_space)
        start, first = following.start, last
    yield WordSpan(
        start, words[-1].end, first, Boundary(len(pieces)), words[-1].needs_space and not decoded[-1:].isspace()
    )


def word_spans(tokenizer: Tokenizer, text: str, ids: Sequence[int], split_punctuation: bool) -> list[WordSpan]:
    """Match words to tokens by counting characters other than white space, which a tokenizer may change."""

    @cache
    def decoded_size(word: str) -> int:
        return len(_without_spaces(tokenizer.token_bytes.bytes_of(tokenizer.encode(word)).decode(errors="replace")))

    words = _words(text)
    if split_punctuation:
        words = [part for word in words for part in _split_punctuation(text, word)]
    if not words:
        raise InputError("The text has no words.")
    pieces = [tokenizer.piece(token).bytes for token in ids]
    decoded = b"".join(pieces).decode(errors="surrogateescape")
    # A normaliser such as NFKC can change a word's length.
    is_verbatim = _without_spaces(decoded) == _without_spaces(text)
    sizes = [end - start if is_verbatim else decoded_size(text[start:end]) for start, end, _ in words]
    if sum(sizes) != len(_without_spaces(decoded)):
        raise InputError("This text's words can't be matched to tokens, since the tokenizer or template edits it.")
    return list(_spans(words, sizes, pieces, decoded))


def _starts_with_space(data: bytes) -> bool:
    return data[:4].decode(errors="replace")[:1].isspace()


def _is_closing_punctuation(data: bytes) -> bool:
    """Return whether a token is punctuation that can follow a word, as `,` is and `'s` isn't."""
    if data == b"\xe2\x80":  # which starts a curly quote or a dash, in a vocabulary that has no whole one
        return True
    start = data.decode(errors="replace").split(maxsplit=1)[:1]
    return bool(start) and all(map(_is_punctuation, start[0]))


class TokenSets:
    """Finds the sets of tokens whose total probability a word's surprisal depends on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def word_endings(self) -> Ints:
        """The tokens that end a word: those that start with white space, and those that end a text or a turn."""
        tokenizer = self.tokenizer
        spaced = (token for token, data in enumerate(tokenizer.token_bytes.table) if _starts_with_space(data))
        return np.array(sorted({*spaced, *tokenizer.eos_ids, *tokenizer.special_ids} & {*range(tokenizer.size)}), int)

    @cached_property
    def word_endings_and_punctuation(self) -> Ints:
        table = self.tokenizer.token_bytes.table
        return np.union1d(self.word_endings, np.flatnonzero([_is_closing_punctuation(data) for data in table]))

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((data, token) for token, data in enumerate(self.tokenizer.token_bytes.table))

    def starting_with(self, start: bytes) -> Ints:
        first, last = (bisect_left(self._sorted, (each,)) for each in (start, start + b"\xff" * 4))
        return np.array([token for _, token in self._sorted[first:last]])


class WordScorer:
    """Computes `words`, once `observe` has seen the distribution before each scored token and after the last."""

    def __init__(self, sets: TokenSets, passage: Passage, spans: list[WordSpan], split_punctuation: bool) -> None:
        self._passage = passage
        self._spans = spans
        # The tokens that would end the word before a boundary. Their total probability goes to that word.
        self._closing_tokens: dict[int, dict[Boundary, Ints]] = defaultdict(dict)  # by the token's index
        self._closing_logprobs: dict[Boundary, float] = {}
        ids = passage.own_ids
        context = sets.tokenizer.token_bytes.bytes_of(passage.context[-4:]).decode(errors="replace")
        ends = ((span.last, span.needs_space, passage.text[span.end - 1]) for span in spans)
        for boundary, needs_space, last_character in [(Boundary(0), True, context[-1:] or "."), *ends]:
            data = sets.tokenizer.piece(ids[boundary.token]).bytes if boundary.token < len(ids) else b" "
            if boundary.offset:  # CJK tokens often hold parts of two characters, and must be split between them
                self._closing_tokens[boundary.token][boundary] = sets.starting_with(data[: boundary.offset])
            elif needs_space and not sets.tokenizer.token_bytes.marks_word_ends:
                # Punctuation that is split off ends a word as a space does, but more of it only makes itself longer.
                ends_at_punctuation = split_punctuation and not _is_punctuation(last_character)
                if _starts_with_space(data) or (ends_at_punctuation and _is_closing_punctuation(data)):
                    endings = sets.word_endings_and_punctuation if ends_at_punctuation else sets.word_endings
                    self._closing_tokens[boundary.token][boundary] = endings

    def observe(self, index: int, distribution: Distribution) -> None:
        for boundary, tokens in self._closing_tokens.get(index + self._passage.unscored, {}).items():
            if len(tokens):
                self._closing_logprobs[boundary] = distribution.total_logprob(tokens)

    def _word(self, span: WordSpan, tokens: list[ScoredToken]) -> Word:
        text, unscored = self._passage.text[span.start : span.end], self._passage.unscored
        if span.first.token < unscored:
            return Word(text, span.start, span.end, logprob=None, surprisal=None, token_surprisal=None)
        own = math.fsum(token.logprob for token in tokens[span.first.token - unscored : span.last.token - unscored])
        gained, lost = (self._closing_logprobs.get(each, 0.0) for each in (span.last, span.first))
        logprob = min(0.0, own + (gained - lost))
        of_tokens = own + ((gained if span.last.offset else 0) - (lost if span.first.offset else 0))
        return Word(text, span.start, span.end, logprob, abs(logprob) / math.log(2), abs(of_tokens) / math.log(2))

    def words(self, tokens: list[ScoredToken]) -> list[Word]:
        return [self._word(span, tokens) for span in self._spans]
