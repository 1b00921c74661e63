"""The KV cache as pages: it grows with the tokens used, and sequences share their common start."""

from collections.abc import Callable
from dataclasses import dataclass, field

PAGE = 32  # positions
WORTH_SHARING = 4  # tokens; a shorter common start is cheaper to compute again


class Page:
    """Room for the keys and values of PAGE positions. It returns to the pool when no sequence holds it."""

    __slots__ = ("_free", "shared", "slot")

    def __init__(self, free: list[int]) -> None:
        self.slot, self.shared, self._free = free.pop(), False, free

    def __del__(self) -> None:
        self._free.append(self.slot)


@dataclass(eq=False)
class Sequence:
    """The tokens that a back end has run so far, and where their keys and values are."""

    tokens: list[int] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        del self.pages[-(-length // PAGE) :]

    def fork(self, length: int) -> "Sequence":
        """A new sequence that starts with the first `length` tokens of this one, at no cost."""
        branch = Sequence(self.tokens[:length], self.pages[: -(-length // PAGE)])
        for page in branch.pages:
            page.shared = True
        return branch


def common_length(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the usual case, at the speed of C
        return shorter
    pairs = enumerate(zip(first, second, strict=False))
    return next(i for i, (a, b) in pairs if a != b)


class PagePool:
    """Hands out pages. The back end says what a slot is: `grow` makes more and `copy` copies one to another."""

    def __init__(self, grow: Callable[[], range], copy: Callable[[int, int], None]) -> None:
        self._grow, self._copy = grow, copy
        self._free: list[int] = []

    def _page(self) -> Page:
        if not self._free:
            self._free.extend(reversed(self._grow()))
        return Page(self._free)

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        """Append tokens, with pages of the sequence's own to write their keys and values in."""
        pages = sequence.pages
        if len(sequence) % PAGE and pages[-1].shared:
            own = self._page()
            self._copy(pages[-1].slot, own.slot)
            pages[-1] = own
        while len(pages) * PAGE < len(sequence) + len(tokens):
            pages.append(self._page())
        sequence.tokens += tokens
