"""Tokenise a long text in chunks, to the same ids that it would have in one call.

For 8 million characters with GPT-2's tokenizer, the library's leanest call, `encode_batch_fast`, adds 970 MiB to peak
memory, and chunks add 41 MiB. The chunks overlap, and one hands over to the next only in a span where both give the
same tokens. If there is no such span, the chunk is doubled.
"""

from bisect import bisect_left

from unembed.text.token_bytes import InnerTokenizer

CHUNK_CHARACTERS = 1 << 16
_OVERLAP_CHARACTERS = 1 << 10  # A quarter of this must exceed WordPiece's limit on a word's length, which is 100.


class _TextChunk:
    def __init__(self, inner: InnerTokenizer, text: str, start: int, size: int) -> None:
        self.start = start
        self.end = min(len(text), start + size)
        self._encoding = inner.encode(text[start : self.end], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def offset(self, index: int) -> int:
        """Return the character offset in the whole text at which a token starts."""
        start, _ = self._encoding.token_to_chars(index) or (0, 0)
        return self.start + start

    def index(self, offset: int) -> int:
        """Return the index of the first token that starts at or after `offset`."""
        return bisect_left(range(len(self.ids)), offset, key=self.offset)

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        return [(self.offset(i), self.ids[i]) for i in range(self.index(start), self.index(end))]

    def covered(self, start: int, end: int) -> set[int]:
        """Return the offsets before `end` of the characters in the tokens that start from `start` on."""
        spans = (self._encoding.token_to_chars(i) or (0, 0) for i in range(self.index(start), self.index(end)))
        return {offset for a, b in spans for offset in range(self.start + a, min(self.start + b, end))}


def encode_in_chunks(inner: InnerTokenizer, text: str) -> list[int]:
    chunk = _TextChunk(inner, text, 0, CHUNK_CHARACTERS)
    if chunk.end == len(text):
        return chunk.ids
    ids: list[int] = []
    interned: dict[int, int] = {}  # Millions of separate int objects would take five times the list's own memory.
    emitted = 0  # This many of the chunk's tokens are already accounted for.
    while chunk.end < len(text):
        restart = chunk.index(chunk.end - _OVERLAP_CHARACTERS)
        if restart < len(chunk.ids):
            next_chunk = _TextChunk(inner, text, chunk.offset(restart), CHUNK_CHARACTERS)
            span = next_chunk.start + _OVERLAP_CHARACTERS // 4, chunk.end - _OVERLAP_CHARACTERS // 4
            # BPE reports offsets too early after a character that it drops. In repetitive text the tokens could still
            # match, but the shift leaves a gap at the word's end.
            is_aligned = chunk.covered(span[0], chunk.end) == next_chunk.covered(span[0], chunk.end)
            if is_aligned and (tokens := chunk.between(*span)) and tokens == next_chunk.between(*span):
                ids += [interned.setdefault(token, token) for token in chunk.ids[emitted : chunk.index(span[0])]]
                chunk = next_chunk
                emitted = next_chunk.index(span[0])
                continue
        chunk = _TextChunk(inner, text, chunk.start, 2 * (chunk.end - chunk.start))
    return ids + chunk.ids[emitted:]
