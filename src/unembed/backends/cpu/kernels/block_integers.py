"""Multiply an unpacked chunk of a GGUF file's weights by sliced rows, with integer dot products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unembed.backends.cpu.kernels.block_prefetching import Ahead, for_row, prefetcher
from unembed.backends.cpu.kernels.block_unpacking import SCALES, SHIFTS, SUMS, codes_of
from unembed.backends.cpu.kernels.matmul import (
    QUADS,
    Kernel,
    Matrix,
    code_reader,
    dispatch_by_height,
    from_row,
    integer_dots,
)
from unembed.backends.cpu.kernels.slicing import STEP, group_words, input_sum
from unembed.backends.cpu.kernels.vector import (
    LANES,
    TARGET,
    Pointer,
    Tile,
    add_words,
    broadcast,
    every_row,
    fma,
    inlined_kernel,
    kernel,
    load,
    load_rows,
    prefetch_reused,
    store,
    store_rows,
    to_float,
    words,
)
from unembed.backends.cpu.layout import EXACT_SLICES, SLICED_HEADER_WORDS

_LINE_WORDS = 16  # in a cache line


class Codes(NamedTuple):
    """How the codes of a chunk are given."""

    bits: int  # at most
    parts: int = 1  # the scales in a group, which are one or two
    are_nibbles: bool = False  # and not bytes

    def dots(self, height: int) -> Kernel:
        return integer_dots(code_reader(4 if self.are_nibbles else 8), self.bits, QUADS // self.parts, height)

    def group_prefetcher(self) -> Kernel:
        is_for_many_rows = self.bits == 4 and not self.are_nibbles  # so each has a small share
        return prefetcher(1 if is_for_many_rows else self.bits // 2 + 1)


def _exact_tile(codes: Codes) -> Kernel:
    """Make the microkernel for one row's three slices."""
    parts = codes.parts
    add_dots, prefetch_bytes = codes.dots(EXACT_SLICES), codes.group_prefetcher()

    @inlined_kernel
    def slice_dots(x: Matrix, scratch: Pointer, group: int, part: int, ahead: Ahead) -> tuple[Tile, Tile]:
        """Return the dot products of the first slice and of the other two, which together wouldn't fit in 32 bits."""
        inputs = x[0] + group * group_words(EXACT_SLICES)
        if part == 0:
            prefetch_bytes(ahead, group * ahead[2], ahead[2])
            prefetch_reused(inputs + x[1])  # the next row
            prefetch_reused(inputs + (x[1] + _LINE_WORDS))
        slices = words(inputs + SLICED_HEADER_WORDS), np.int64(QUADS)
        nothing = broadcast(slices[0], slices[1], EXACT_SLICES) & 0
        dots = add_dots(nothing, codes_of(scratch, group), part * (QUADS // parts), slices)
        rest = add_words(every_row(dots, 1, EXACT_SLICES) << 8, every_row(dots, 2, EXACT_SLICES))
        return every_row(dots, 0, EXACT_SLICES), rest

    @inlined_kernel
    def added(sums: Tile, dots: tuple[Tile, Tile], x: Matrix, scratch: Pointer, group: int, part: int) -> Tile:
        inputs, scales = x[0] + group * group_words(EXACT_SLICES), scratch + (group * parts + part) * LANES
        sums = fma(load(scales + SHIFTS), input_sum(inputs, parts, part)[0], sums)
        return fma(fma(to_float(dots[0]), 1 << 16, to_float(dots[1])), load(scales + SCALES) * inputs[STEP], sums)

    @kernel
    def tile(out: Pointer, x: Matrix, scratch: Pointer, groups: int, ahead: Ahead) -> None:
        # Each product is scaled only after the next has been started, since the CPU would otherwise wait for it.
        first, last = np.int64(0), np.int64(parts - 1)
        sums, dots = load(out), slice_dots(x, scratch, first, first, ahead)
        for group in range(groups):
            if parts > 1:
                following = slice_dots(x, scratch, group, last, ahead)
                sums, dots = added(sums, dots, x, scratch, group, first), following
            if group == groups - 1:
                break
            following = slice_dots(x, scratch, group + 1, first, ahead)
            sums, dots = added(sums, dots, x, scratch, group, last), following
        store(out, added(sums, dots, x, scratch, groups - 1, last))

    return tile


def _rounded_tile(codes: Codes) -> Callable[[int], Kernel]:
    """Return a maker of microkernels for rows of one slice."""
    _, parts, are_nibbles = codes

    def make(height: int) -> Kernel:
        add_dots, prefetch_bytes = codes.dots(height), codes.group_prefetcher()

        @kernel
        def tile(out: Pointer, x: Matrix, scratch: Pointer, groups: int, ahead: Ahead) -> None:
            for group in range(groups):
                inputs = x[0] + group * group_words(1)
                prefetch_bytes(ahead, group * height * ahead[2], height * ahead[2])
                for row in range(0 if are_nibbles else height):
                    prefetch_reused(inputs + (height + row) * x[1])
                slices = words(inputs + SLICED_HEADER_WORDS), x[1]
                for part in range(parts):
                    nothing = broadcast(slices[0], x[1], height) & 0
                    dots = add_dots(nothing, codes_of(scratch, group), part * (QUADS // parts), slices)
                    scales = scratch + (group * parts + part) * LANES
                    steps = broadcast(inputs + STEP, x[1], height)
                    input_sums = broadcast(input_sum(inputs, parts, part), x[1], height)
                    shifted = fma(load(scales + SHIFTS), input_sums, load_rows(out, LANES, height))
                    store_rows(out, LANES, fma(to_float(dots), load(scales + SCALES) * steps, shifted))

        return tile

    return make


def integer_product(codes: Codes, has_exact: bool = True) -> Kernel:
    """Make a kernel that adds a chunk's product with `x` to the sums in the scratch space."""
    run_exact, run_rounded = _exact_tile(codes), dispatch_by_height(_rounded_tile(codes), TARGET.slice_heights)

    @kernel
    def product(rows: int, x: Matrix, scratch: Pointer, groups: int, slices: int, ahead: Ahead) -> None:
        row = 0
        while row < rows:
            operands = scratch + (SUMS + row * LANES), from_row(x, row), scratch, groups, for_row(ahead, row, groups)
            if has_exact and slices > 1:
                run_exact(*operands)
                row += 1
            else:
                row += run_rounded(rows - row, operands)

    return product
