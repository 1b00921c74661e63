"""Prefetch a later chunk of a GGUF file's weights while one is multiplied, so that memory is never idle.

A panel is two streams, its even blocks and its odd ones. Each row prefetches an equal share of both.
"""

from functools import cache

from unembed.backends.cpu.kernels.matmul import Kernel
from unembed.backends.cpu.kernels.vector import kernel, prefetch, words
from unembed.backends.cpu.layout import CHUNK, GROUP_SIZE

# An address in the first stream, the bytes to the same place in the second, and the bytes for one row and one group.
type Ahead = tuple[int, int, int]
_LEAD_CHUNKS = 2  # with one, the last weights would arrive after the unpacking that needs them


@kernel
def ahead_of(panel: int, gap: int, done: int, run: int, rows: int) -> Ahead:
    """Plan for a chunk that takes a `run` of bytes from each stream, after those that are `done`."""
    lead = done + _LEAD_CHUNKS * run
    return panel + lead + lead // gap * gap, gap, -(-run // (CHUNK // GROUP_SIZE * rows))


@kernel
def for_row(ahead: Ahead, row: int, groups: int) -> Ahead:
    return ahead[0] + row * groups * ahead[2], ahead[1], ahead[2]


@cache
def prefetcher(vectors: int) -> Kernel:
    """Make a kernel that prefetches `count` bytes of each stream, which are at most this many `vectors`."""

    @kernel
    def prefetch_bytes(ahead: Ahead, first: int, count: int) -> None:
        for index in range(vectors):
            address = ahead[0] + first + index * (count // vectors)
            prefetch(words(address))
            prefetch(words(address + ahead[1]))

    return prefetch_bytes
