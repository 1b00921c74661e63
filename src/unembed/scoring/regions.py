"""Regions of a stimulus, as reading studies mark them: `The old | man | the boats.` Each sums its words' surprisal."""

import math
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from unembed.errors import InputError
from unembed.results.scores import Region, Word
from unembed.scoring.words import WordSpan


class MarkedText(NamedTuple):
    """A text without its marks, and the offsets in it where they stood."""

    text: str
    cuts: list[int]

    @classmethod
    def parse(cls, text: object, mark: str, has_context: bool) -> MarkedText:
        """Remove each `mark`. Spaces that only set a mark off go with it, so the model reads the plain sentence."""
        if not isinstance(text, str):
            raise InputError("Regions can only be marked in plain text.")
        first, *others = text.split(mark)
        pieces = [first]
        ends_in_space = first.endswith(" ") or not (first or has_context)
        for piece in others:
            pieces.append(piece.lstrip(" ") if ends_in_space else piece)
            ends_in_space = pieces[-1].endswith(" ") if pieces[-1] else ends_in_space
        plain = "".join(pieces)
        if others and not others[-1].strip(" "):
            plain = plain.rstrip(" ")
        return cls(plain, [min(cut, len(plain)) for cut in accumulate(map(len, pieces[:-1]))])

    def check(self, spans: list[WordSpan]) -> None:
        for span in spans:
            if bisect_right(self.cuts, span.start) != bisect_right(self.cuts, span.end - 1):
                raise InputError(
                    f"A region's mark is inside the word {self.text[span.start : span.end][:60]!r}. "
                    "Put a space beside it, or if it stands next to punctuation, split that off."
                )

    def regions(self, words: list[Word]) -> list[Region]:
        """Sum the words of each region, and tell each word its region. An empty region has a surprisal of 0."""
        members: list[list[Word]] = [[] for _ in range(len(self.cuts) + 1)]
        for word in words:
            word.region = bisect_right(self.cuts, word.start)
            members[word.region].append(word)
        regions = []
        for cut, own in zip([0, *self.cuts], members, strict=True):
            start, end = (own[0].start, own[-1].end) if own else (cut, cut)
            sums = (
                _total([getattr(word, name) for word in own]) for name in ("logprob", "surprisal", "token_surprisal")
            )
            regions.append(Region(self.text[start:end], start, end, len(own), *sums))
        return regions


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) if len(known) == len(values) else None
