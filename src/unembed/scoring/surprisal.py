"""The surprisal of words, from the probabilities of their tokens.

Most tokens start with the space before their word, so a word's own tokens don't yet say that it is over: `vet` may
still become `veteran`. The probability of the space that ends it is therefore moved to it from the word after
(Oh and Schuler 2024; Pimentel and Meister 2024).
"""

import math
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property

import numpy as np

from unembed.arrays import Ints
from unembed.decoding.distribution import Distribution
from unembed.results.scores import ScoredToken, Word
from unembed.scoring.passages import Passage
from unembed.scoring.words import Cut, WordSpan
from unembed.text.tokenizer import Tokenizer


def _starts_with_space(data: bytes) -> bool:
    return data[:4].decode(errors="replace")[:1].isspace()


class TokenSets:
    """The sets of tokens whose total probability a word's surprisal depends on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def boundaries(self) -> Ints:
        """The tokens that end a word: those that start with white space, and those that end a text or a turn."""
        tokenizer = self.tokenizer
        spaced = (token for token, data in enumerate(tokenizer.token_bytes.table) if _starts_with_space(data))
        return np.array(sorted({*spaced, *tokenizer.eos_ids, *tokenizer.special_ids} & {*range(tokenizer.size)}), int)

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((data, token) for token, data in enumerate(self.tokenizer.token_bytes.table))

    def starting_with(self, start: bytes) -> Ints:
        first, last = (bisect_left(self._sorted, (each,)) for each in (start, start + b"\xff" * 4))
        return np.array([token for _, token in self._sorted[first:last]])


class WordScorer:
    """Give `observe` the distribution before each scored token and after the last, and then ask for the `words`."""

    def __init__(self, sets: TokenSets, passage: Passage, spans: list[WordSpan]) -> None:
        self._passage = passage
        self._spans = spans
        # At each cut, the tokens that show the word before it to be over. Their probability goes to that word.
        self._ending: dict[int, dict[Cut, Ints]] = defaultdict(dict)  # by the token's index
        self._moved: dict[Cut, float] = {}  # the log of that probability
        ids = passage.own_ids
        for cut, needs_space in [(Cut(0), True), *((span.last, span.needs_space) for span in spans)]:
            data = sets.tokenizer.piece(ids[cut.token]).bytes if cut.token < len(ids) else b" "
            if cut.offset:  # a token that holds the end of one character and the start of the next is shared out
                self._ending[cut.token][cut] = sets.starting_with(data[: cut.offset])
            elif needs_space and _starts_with_space(data) and not sets.tokenizer.token_bytes.marks_word_ends:
                self._ending[cut.token][cut] = sets.boundaries

    def observe(self, index: int, distribution: Distribution) -> None:
        for cut, tokens in self._ending.get(index + self._passage.unscored, {}).items():
            if len(tokens):
                self._moved[cut] = distribution.total_logprob(tokens)

    def _word(self, span: WordSpan, tokens: list[ScoredToken]) -> Word:
        text, unscored = self._passage.text[span.start : span.end], self._passage.unscored
        if span.first.token < unscored:
            return Word(text, span.start, span.end, logprob=None, surprisal=None, token_surprisal=None)
        own = math.fsum(token.logprob for token in tokens[span.first.token - unscored : span.last.token - unscored])
        moves = (span.last, self._moved.get(span.last, 0.0)), (span.first, -self._moved.get(span.first, 0.0))
        logprob = min(0.0, own + sum(moved for _, moved in moves))
        of_tokens = own + sum(moved for cut, moved in moves if cut.offset)
        return Word(text, span.start, span.end, logprob, abs(logprob) / math.log(2), abs(of_tokens) / math.log(2))

    def words(self, tokens: list[ScoredToken]) -> list[Word]:
        return [self._word(span, tokens) for span in self._spans]
