"""Pick the operations of the decoder's program that a pass with a `Shortcut` still has to run."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from unembed.arrays import Array
from unembed.backends.base import Shortcut
from unembed.backends.cpu.layout import OpCode


class ShortProgram(NamedTuple):
    """The operations for every row, and then those for only the last row of each feed."""

    all_rows: Array
    last_rows: Array
    carried: Array  # the operations of the sites whose values `last_rows` reads


def shorten(ops: Array, all_sites: Collection[str], shortcut: Shortcut, read: Collection[str]) -> ShortProgram:
    """Shorten a program that reaches `all_sites` in that order, for a pass that reads the sites in `read`."""
    at = dict(zip(all_sites, np.flatnonzero(ops["opcode"] == OpCode.SITE).tolist(), strict=True))
    streams = [index for site, index in at.items() if "." not in site]  # Item i is what block i reads.
    read_at = [at[site] for site in read]
    is_needed = np.arange(len(ops)) >= streams[shortcut.first_block]
    for site in shortcut.overwritten:
        before = max(index for index in streams + read_at if index <= at[site])
        is_needed[before + 1 : at[site]] = False

    stop, end, carried = len(ops), len(ops), []
    last = len(streams) - 2
    if read:
        stop = end = max(read_at) + 1
    elif shortcut.first_block <= last:  # After the last mixer, no position affects another.
        mixed = at.get(f"{last}.heads", at[f"{last}.out"])
        stop, carried = mixed + 1, [streams[last], mixed]
    return ShortProgram(ops[:stop][is_needed[:stop]], ops[stop:end][is_needed[stop:end]], ops[carried])
