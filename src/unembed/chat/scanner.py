"""Read a text that arrives in pieces.

A parser is a generator over a Scanner. It yields when it needs more text, so that it reads as if it had all of it, and
its result can't depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator

type Parsing[T] = Generator[None, None, T]


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.is_final = False  # No more text will come.

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def peek(self) -> Parsing[str]:
        """Return the next character without reading it."""
        while not self.unread:
            yield
        return self.unread[0]

    def _could_become(self, start: int, options: Collection[str]) -> bool:
        """Return whether the text from `start` on is an incomplete option, which more text could complete."""
        rest = self.unread[start:]
        return not self.is_final and any(option != rest and option.startswith(rest) for option in options)

    def ahead(self, options: Collection[str], past_space: bool = False) -> Parsing[str | None]:
        """Return the longest option that comes next, if any, without reading it. `past_space` looks past any space."""
        while True:
            start = len(self.unread) - len(self.unread.lstrip()) if past_space else 0
            if not self._could_become(start, options):
                return max((each for each in options if self.unread.startswith(each, start)), key=len, default=None)
            yield

    def skip(self, *options: str) -> Parsing[str | None]:
        """Read and return the longest option that comes next, if any does."""
        found = yield from self.ahead(options)
        self.take(len(found or ""))
        return found

    def run(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Read the characters that come next for as long as they match a pattern of the form `[...]*`."""
        parts = []
        while True:
            match = pattern.match(self.unread)
            parts.append(self.take(match.end() if match else 0))
            if self.unread or self.is_final:
                return "".join(parts)
            yield

    def until(self, options: Collection[str], emit: Callable[[str], object], trim: bool = False) -> Parsing[None]:
        """Pass text to `emit` until an option comes next. `trim` drops any white space just before the option."""
        longest = max(map(len, options), default=0)
        while True:
            found = [start for option in options if (start := self.unread.find(option)) >= 0]
            size = len(self.unread)
            partial = (i for i in range(max(0, size - longest), size) if self._could_become(i, options))
            end = min(found) if found else next(partial, size)
            text = self.unread[:end]
            emit(self.take(len(text.rstrip() if trim and (found or not self.is_final) else text)))
            if found:
                self.unread = self.unread[end - size :]
                return
            yield

    def text_before(self, end: str) -> Parsing[str]:
        """Read up to and including `end`, and return what came before it."""
        parts: list[str] = []
        yield from self.until([end], parts.append)
        self.take(len(end))
        return "".join(parts)
