"""Where a text is repeating itself, so that what followed the last time may follow again."""

import sys
from typing import NamedTuple

_LENGTHS = (4, 3, 2, 1)  # of the endings that are looked for
_REACH = 1 << 16  # tokens back


def _letter(token: int) -> str:
    return chr(token % sys.maxunicode)


class PromptLookup(NamedTuple):
    """Tokens, whose last `length` also come just before the place `source`."""

    letters: str  # one a token, since strings are quick to search
    source: int
    length: int

    @classmethod
    def of(cls, tokens: list[int]) -> PromptLookup:
        return cls._found_in("".join(map(_letter, tokens)))

    @classmethod
    def _found_in(cls, letters: str) -> PromptLookup:
        for length in _LENGTHS:
            start = letters.rfind(letters[-length:], -_REACH, -1)
            if start >= 0:
                return cls(letters, start + length, length)
        return cls(letters, 0, 0)

    @property
    def next_token(self) -> int:
        """If the repeat goes on."""
        return ord(self.letters[self.source])

    def after(self, token: int) -> PromptLookup:
        letters = self.letters + _letter(token)
        if self.length and token == self.next_token:
            return PromptLookup(letters, self.source + 1, self.length + 1)
        return self._found_in(letters)
