"""Cuts a passage that is too long for one sequence into sliding windows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from unembed.errors import SettingError
from unembed.scoring.passages import Passage

log = logging.getLogger(__name__)
DEFAULT_WINDOW = 4096  # tokens; attention's cost is quadratic in it, and perplexity hardly improves beyond


class Window(NamedTuple):
    """One sequence of tokens, of which those from `first_scored` on are scored."""

    ids: list[int]
    first_scored: int


def _is_between(value: object, least: int, most: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most


@dataclass(frozen=True)
class Windowing:
    size: int
    stride: int

    @classmethod
    def choose(
        cls, size: int | None, stride: int | None, max_positions: int, passages: Sequence[Passage] = ()
    ) -> Windowing:
        """Check a window's size and stride, or pick defaults. The default window grows to hold a whole context."""
        if size is None:
            needed = [len(each.context) + min(len(each.ids), DEFAULT_WINDOW // 2) for each in passages]
            size = min(max_positions, max([DEFAULT_WINDOW, *needed]))
        repeated = max([1, *(len(each.window_start) for each in passages)])
        if not _is_between(size, repeated + 1, max_positions):
            raise SettingError(f"`window` must be from {repeated + 1} to {max_positions} tokens, the model's context.")
        if stride is None:
            stride = size // 2
        if not _is_between(stride, 1, size):
            raise SettingError(f"`stride` must be from 1 to the window of {size} tokens.")
        if passages and len(passages[0].context) >= size:
            log.warning("A context is longer than the window of %d tokens, so only its end is read.", size)
        return cls(int(size), min(int(stride), int(size) - repeated))  # every token needs one before it

    def holds(self, passage: Passage) -> bool:
        return len(passage.context) + len(passage.ids) <= self.size

    def windows(self, passage: Passage) -> Iterator[Window]:
        ids = passage.context + passage.ids
        done = len(passage.context)
        for begin in range(0, len(ids), self.stride):
            end = min(begin + self.size, len(ids))
            if end > done:
                start = passage.window_start
                yield Window(start + ids[begin + len(start) : end], done - begin)
                done = end
