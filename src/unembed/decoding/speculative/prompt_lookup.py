"""Prompt lookup (n-gram speculation): where a text repeats itself, propose the token that followed the last time."""

import sys
from typing import NamedTuple

_NGRAM_SIZES = (4, 3, 2, 1)
_MAX_LOOKBACK_TOKENS = 1 << 16


def _as_character(token: int) -> str:
    return chr(token % sys.maxunicode)


class PromptLookup(NamedTuple):
    """A text whose last `length` tokens also occur just before the position `source`. No match has length 0."""

    text: str  # Each token is one character, since a string is far quicker to search than a list.
    source: int
    length: int

    @classmethod
    def of(cls, tokens: list[int]) -> PromptLookup:
        return cls._search("".join(map(_as_character, tokens)))

    @classmethod
    def _search(cls, text: str) -> PromptLookup:
        for length in _NGRAM_SIZES:
            start = text.rfind(text[-length:], -_MAX_LOOKBACK_TOKENS, -1)
            if start >= 0:
                return cls(text, start + length, length)
        return cls(text, 0, 0)

    @property
    def next_token(self) -> int:
        """The token that would continue the match."""
        return ord(self.text[self.source])

    def after(self, token: int) -> PromptLookup:
        """Return the lookup for the text with `token` appended."""
        text = self.text + _as_character(token)
        if self.length and token == self.next_token:
            return PromptLookup(text, self.source + 1, self.length + 1)
        return self._search(text)
