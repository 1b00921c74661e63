"""The records and constants that Python and the compiled kernels agree on. Addresses are plain integers."""

from enum import IntEnum, auto

import numpy as np

from unembed.backends.logits import TOP_IDS


class OpCode(IntEnum):
    """Of an operation. Those before LINEAR work on each row alone."""

    EMBED = auto()
    NORM = auto()
    QUANTIZE = auto()
    ACTIVATE = auto()
    ADD = auto()
    MULTIPLY = auto()
    SCALE = auto()
    ROTATE = auto()
    STORE = auto()
    SITE = auto()
    LINEAR = auto()
    ATTEND = auto()
    CONVOLVE = auto()
    DELTA = auto()
    REFINE = auto()
    SUMMARISE = auto()


class ActivationCode(IntEnum):
    """Of an activation."""

    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()
    SIGMOID = auto()


class WeightFormat(IntEnum):
    """Of packed weights."""

    FLOAT32 = auto()
    FLOAT16 = auto()
    BFLOAT16 = auto()
    INTEGER = auto()


ENTRY = "unembed_run"
GROUP = 32  # inputs that share a scale in the integer format
GROUP_WORDS = GROUP // 4 + 2  # quantised activations: the bytes, their offset sum and their scale
QUERIES = 48  # query vectors in one attention task, or one token's if that is more
SEGMENT = 256  # positions whose attention scores are held at once
BLOCK = 1024  # tokens whose estimated logits a thread refines at once
LINE = 16  # words between counters that different threads write, to keep them on separate cache lines
# A row's summary is the peak, the total and the weighted sum of `Logits`, then its best values and their 64-bit ids.
SUMMARY_VALUES = 4
SUMMARY_IDS = SUMMARY_VALUES + TOP_IDS
SUMMARY_WORDS = SUMMARY_IDS + 2 * TOP_IDS

MATRIX = np.dtype([("address", "i8"), ("stride", "i8")], align=True)  # float32 rows, `stride` floats apart
OP = np.dtype(
    [
        ("kind", "i8"),
        ("x", MATRIX),
        ("y", MATRIX),  # ADD's and MULTIPLY's other operand, STORE's values, DELTA's keys or REFINE's estimates
        ("z", MATRIX),  # DELTA's values, after its queries and keys
        ("rates", MATRIX),  # DELTA's
        ("out", MATRIX),
        ("inputs", "i8"),  # the width of x
        ("outputs", "i8"),  # the width of out
        # EMBED, NORM, LINEAR, CONVOLVE, DELTA and REFINE
        ("weight", "i8"),
        ("bias", "i8"),
        ("format", "i4"),
        ("bits", "i4"),  # of a weight in the integer format, which QUANTIZE must know too
        # LINEAR with an adapter, which adds y · side_weight
        ("side_weight", "i8"),
        ("side_spans", "i8"),  # for each panel, the first of y's columns that it uses, and their count
        ("side_rank", "i4"),  # the width of y
        ("side_format", "i4"),
        # QUANTIZE and REFINE
        ("means", "i8"),
        ("gains", "i8"),
        # EMBED
        ("by_position", "i4"),
        # EMBED, SCALE and ATTEND
        ("factor", "f4"),
        ("cap", "f4"),  # or 0
        # NORM
        ("norm_size", "i4"),
        ("epsilon", "f4"),
        # ROTATE, STORE, ATTEND and DELTA
        ("head_dim", "i8"),
        ("rope_column", "i4"),  # where its table starts in a row of `turns`
        ("rope_pairs", "i4"),
        ("kv_heads", "i4"),
        ("window", "i4"),  # or 0
        # STORE, ATTEND, CONVOLVE and DELTA
        ("memory", "i8"),  # the floats before its own part of a page or a snapshot
        ("taps", "i4"),
        # ACTIVATE
        ("function", "i4"),
        # SUMMARISE
        ("with_softmax", "i4"),
        # SITE
        ("site", "i4"),
    ],
    align=True,
)
WORKSPACE_FIELDS = ("x", "y", "z", "rates", "out")
WEIGHT_FIELDS = ("weight", "bias", "means", "gains")

# The token behind a row of activations. `first_page` is where its sequence starts in the page table.
TOKEN = np.dtype([("id", "i8"), ("position", "i8"), ("first_page", "i8")], align=True)
# For a model that carries a state: a row's sequence's first row, the snapshot before that, and one for after it or 0.
CARRY = np.dtype([("top", "i8"), ("source", "i8"), ("target", "i8")], align=True)
# What to do at a site. Each is the address of a matrix with a row a token, or 0.
VISIT = np.dtype([("scale", "i8"), ("shift", "i8"), ("copy", "i8")], align=True)
CALL = np.dtype(
    [
        ("ops", "i8"),
        ("op_count", "i8"),
        ("tokens", "i8"),
        ("row_count", "i8"),
        ("bands", "i8"),  # the first row of each band of rows that attend together, then the row count
        ("band_count", "i8"),
        ("splits", "i8"),  # 1, or the most segments that a band sees, if each is to be a task
        ("partials", MATRIX),  # for each such task, its segment's states
        ("finished", "i8"),  # for each band and KV head, how many of those tasks are done
        ("page_table", "i8"),
        ("carries", "i8"),
        ("feed_tops", "i8"),  # the first row of each sequence, then the row count
        ("feed_count", "i8"),
        ("visits", "i8"),  # one a site, or 0 if none is read or edited
        ("turns", MATRIX),  # for each position and RoPE table, its cosines and then its sines
        ("scratch", MATRIX),  # a row for each thread
        ("threads", "i8"),
        ("counters", "i8"),
        ("give_way", "i8"),  # the system's function that offers the core to another thread
    ],
    align=True,
)
# Where the counters are, in words.
DONE = 0  # tasks done
BUSY = LINE  # whether a call is under way
SHARES = 2 * LINE  # each thread's share of the tasks


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def head_floats(head_dim: int, lanes: int) -> int:
    """Floats that one position of one head takes in a page: its key, and its value padded to whole panels."""
    return head_dim + -(-head_dim // lanes) * lanes
