"""Tokenising a long text a part at a time, to the ids that it would have whole.

The library needs some 150 bytes a token while it works. Parts overlap, and one hands over to the next only in a
stretch where both cut the text alike.
"""

from bisect import bisect_left

from unembed.text.token_bytes import Inner

PART = 1 << 16  # characters
_OVERLAP = 1 << 10


class _Part:
    def __init__(self, inner: Inner, text: str, start: int, size: int) -> None:
        self.start = start
        self.end = min(len(text), start + size)
        self._encoding = inner.encode(text[start : self.end], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def offset(self, index: int) -> int:
        """Where in the whole text a token starts."""
        start, _ = self._encoding.token_to_chars(index) or (0, 0)
        return self.start + start

    def index(self, offset: int) -> int:
        """The first token that starts there or later."""
        return bisect_left(range(len(self.ids)), offset, key=self.offset)

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        return [(self.offset(i), self.ids[i]) for i in range(self.index(start), self.index(end))]


def encode_in_parts(inner: Inner, text: str) -> list[int]:
    part = _Part(inner, text, 0, PART)
    if part.end == len(text):
        return part.ids
    ids: list[int] = []
    one_of_each: dict[int, int] = {}  # millions of separate int objects would take five times the list's own memory
    taken = 0  # of this part's tokens
    while part.end < len(text):
        restart = part.index(part.end - _OVERLAP)
        if restart < len(part.ids):
            following = _Part(inner, text, part.offset(restart), PART)
            stretch = following.start + _OVERLAP // 4, part.end - _OVERLAP // 4
            if (tokens := part.between(*stretch)) and tokens == following.between(*stretch):
                ids += [one_of_each.setdefault(token, token) for token in part.ids[taken : part.index(stretch[0])]]
                part = following
                taken = following.index(stretch[0])
                continue
        part = _Part(inner, text, part.start, 2 * (part.end - part.start))
    return ids + part.ids[taken:]
