"""The records and constants that Python and the compiled kernels agree on. Addresses are plain integers."""

import numpy as np

# Kinds of operation.
EMBED, NORM, LINEAR, QUANTIZE, ACTIVATE, ADD, ROTATE, STORE, ATTEND, TAP = range(10)
SILU, GELU, GELU_TANH, RELU = range(4)
# Formats of packed weights. An integer format is its number of bits.
FLOAT32, FLOAT16, BFLOAT16 = 32, 17, 16

GROUP = 32  # inputs that share a scale in the integer formats
GROUP_WORDS = GROUP // 4 + 2  # quantised activations: the bytes, their offset sum and their scale
QUERIES = 48  # query vectors in one attention task, or one token's if that is more
SEGMENT = 256  # positions whose attention scores are held at once
LINE = 16  # words between counters that different threads write, to keep them on separate cache lines

MATRIX = np.dtype([("address", "i8"), ("stride", "i8")], align=True)  # float32 rows, `stride` floats apart
OP = np.dtype(
    [
        ("kind", "i8"),
        ("x", MATRIX),
        ("y", MATRIX),
        ("out", MATRIX),
        ("weight", "i8"),
        ("bias", "i8"),
        ("format", "i8"),
        ("inputs", "i8"),
        ("outputs", "i8"),
        ("size", "i8"),  # columns in a head, or in a run that is normalised
        ("index", "i8"),  # which layer, tap, activation or RoPE table; for an embedding, 1 to look up positions
        ("span", "i8"),  # an attention window, or half of the rotated dimensions
        ("scale", "f4"),  # or a norm's epsilon
    ],
    align=True,
)
ROW = np.dtype([("token", "i8"), ("position", "i8"), ("pages", "i8")], align=True)  # pages: index into the table
CALL = np.dtype(
    [
        ("ops", "i8"),
        ("op_count", "i8"),
        ("rows", "i8"),
        ("row_count", "i8"),
        ("blocks", "i8"),  # the first row of each run of rows that attend together, then the row count
        ("block_count", "i8"),
        ("page_table", "i8"),
        ("taps", "i8"),  # or 0
        ("tap_count", "i8"),
        ("turns", MATRIX),  # for each row and RoPE table, its cosines and then its sines
        ("scratch", MATRIX),  # a row for each thread
        ("threads", "i8"),
        ("counters", "i8"),
        ("give_way", "i8"),  # the C library's sched_yield
    ],
    align=True,
)
# Lines of the counters: tasks done, whether a call is under way, then each thread's share of the tasks.
DONE, BUSY, SHARES = 0, LINE, 2 * LINE


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def head_floats(head_dim: int, lanes: int) -> int:
    """Floats that one position of one head takes in a page: its key, and its value padded to whole panels."""
    return head_dim + -(-head_dim // lanes) * lanes
