"""The records and constants that Python and the compiled kernels agree on. Addresses are plain integers.

A program is an array of OP records. A CALL record holds the arguments of one run of a program.
"""

from enum import IntEnum, auto

import numpy as np

from unembed.backends.base import MAX_ROWS
from unembed.backends.logits import TOP_IDS


class OpCode(IntEnum):
    """The kernel that an operation runs. The kernels before LINEAR work on each row independently."""

    EMBED = auto()
    NORM = auto()
    QUANTIZE = auto()
    SLICE = auto()
    ACTIVATE = auto()
    ADD = auto()
    MULTIPLY = auto()
    SCALE = auto()
    ROPE = auto()
    STORE_KV = auto()
    SITE = auto()
    GATE = auto()
    TOP_K = auto()
    DISPATCH = auto()
    COMBINE = auto()
    LINEAR = auto()
    ATTENTION = auto()
    CONVOLVE = auto()
    DELTA_RULE = auto()
    REFINE = auto()
    SUMMARIZE = auto()
    GROUP = auto()


class ActivationCode(IntEnum):
    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()
    SIGMOID = auto()


class WeightFormat(IntEnum):
    FLOAT32 = auto()
    FLOAT16 = auto()
    BFLOAT16 = auto()
    INTEGER = auto()
    BLOCKS = auto()  # a GGUF file's quantised weights (see kernels/blocks.py)


ENTRY_POINT = "unembed_run"  # the symbol that the machine code exports
GROUP_SIZE = 32  # the inputs in a quantization group, which share a scale
GROUP_WORDS = GROUP_SIZE // 4 + 2  # the 32-bit words in a group of activations: its bytes, offset sum and scale
EXACT_SLICES = 3  # the int8 rows that add up to a row of activations, to float32's precision
SLICED_HEADER_WORDS = 4  # see kernels/slicing.py
SLICED_GROUP_WORDS = SLICED_HEADER_WORDS + EXACT_SLICES * GROUP_SIZE // 4
CHUNK = 512  # the inputs of a panel of BLOCKS that a thread unpacks at once, which make an even number of blocks
# The 16 values that a code of ggml's IQ4 types stands for.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
TILE_QUERIES = 48  # the query vectors in one attention tile, unless a single token has more
SEGMENT_TOKENS = 256  # the positions in one step of attention's online softmax
REFINE_TOKENS = 1024  # the vocabulary entries that a thread refines at once
# A row's summary is the peak, total and weighted sum of `Logits`, then its top values and their 64-bit ids.
SUMMARY_VALUES = 4  # these three are offsets in 32-bit words
SUMMARY_IDS = SUMMARY_VALUES + TOP_IDS
SUMMARY_WORDS = SUMMARY_IDS + 2 * TOP_IDS

MATRIX = np.dtype([("address", "i8"), ("stride", "i8")], align=True)  # float32 rows, `stride` floats apart
OP = np.dtype(
    [
        ("opcode", "i8"),
        ("x", MATRIX),
        ("y", MATRIX),  # ADD's and MULTIPLY's operand, STORE_KV's values, DELTA_RULE's keys or REFINE's estimates
        ("z", MATRIX),  # DELTA_RULE's values, after its queries and keys
        ("rates", MATRIX),  # DELTA_RULE's raw betas and decays
        ("out", MATRIX),
        ("inputs", "i8"),  # the width of x
        ("outputs", "i8"),  # the width of out
        ("fan_out", "i8"),  # the rows of x for each token, if that is not 1, as between DISPATCH and COMBINE
        # EMBED, NORM, LINEAR, CONVOLVE, DELTA_RULE and REFINE
        ("weight", "i8"),
        ("bias", "i8"),
        ("format", "i4"),
        ("bits", "i4"),  # the bits in a quantized weight, which QUANTIZE must know too
        # SLICE, and LINEAR with BLOCKS
        ("slices", "i8"),
        ("group_order", "i8"),  # if not 0, a table of the group of x that each group of the weights multiplies
        # LINEAR with LoRA, which adds y · lora_weight
        ("lora_weight", "i8"),
        ("lora_spans", "i8"),  # for each panel, the first of y's columns that it uses, and their count
        ("lora_rank", "i4"),  # the width of y
        ("lora_format", "i4"),
        # QUANTIZE and REFINE
        ("means", "i8"),
        ("smoothing", "i8"),
        # EMBED
        ("by_position", "i4"),
        # EMBED, SCALE and ATTENTION
        ("factor", "f4"),
        ("cap", "f4"),  # the soft cap, or 0 for none
        # NORM
        ("norm_size", "i4"),
        ("epsilon", "f4"),
        # ROPE, STORE_KV, ATTENTION and DELTA_RULE
        ("head_dim", "i8"),
        ("rope_column", "i4"),  # where its table starts in a row of `rope_table`
        ("rope_pairs", "i4"),
        ("kv_heads", "i4"),
        ("window", "i4"),  # the sliding window, or 0 for none
        # STORE_KV, ATTENTION, CONVOLVE and DELTA_RULE
        ("cache_offset", "i8"),  # the floats before its own part of a page or a recurrent state
        ("taps", "i4"),
        # ACTIVATE, and GATE, which has SIGMOID or else 0 for the softmax
        ("function", "i4"),
        # SUMMARIZE
        ("with_softmax", "i4"),
        # The operations of kernels/experts.py, and LINEAR with a matrix for each expert
        ("groups", MATRIX),  # the table that GROUP writes
        ("expert_bytes", "i8"),  # from one expert's weight to the next's, or 0 in an ordinary LINEAR
        ("expert_bias_bytes", "i8"),
        ("chosen", "i4"),  # the experts for each token
        ("normalized", "i4"),
        # SITE
        ("site", "i4"),
    ],
    align=True,
)
OP_FLOATS = 256  # the room for a copy of an OP at the start of a thread's scratch space
WORKSPACE_FIELDS = ("x", "y", "z", "rates", "out", "groups")
WEIGHT_FIELDS = ("weight", "bias", "means", "smoothing", "group_order")

# A matrix of BLOCKS starts with one of these for each panel, since its queries, keys and values may differ in type.
# A weight is (code - offset) × scale + minimum, where `start` counts bytes from the first record.
_BLOCK_FIELDS = "bits", "offset", "block", "groups", "has_minimum", "is_iq4"
PANEL = np.dtype([("start", "i8"), ("block_bytes", "i4"), *((name, "i2") for name in _BLOCK_FIELDS)])
# The token behind a row of activations. `first_page` is where its sequence starts in the page table. `slot` is
# where its key and value go in that sequence, which is its position unless it is a branch.
TOKEN = np.dtype([("id", "i8"), ("position", "i8"), ("slot", "i8"), ("first_page", "i8")], align=True)
# A recurrent model has one of these for each row: the first row of its sequence, the state before that row, and
# where to save the state after this row, or 0.
ROW_STATE = np.dtype([("row_start", "i8"), ("initial_state", "i8"), ("new_state", "i8")], align=True)
# How to edit a site's activation, and where to copy it. Each is the address of a matrix with a row a token, or 0.
HOOK = np.dtype([("scale", "i8"), ("shift", "i8"), ("copy", "i8")], align=True)
CALL = np.dtype(
    [
        ("ops", "i8"),
        ("op_count", "i8"),
        ("tokens", "i8"),
        ("row_count", "i8"),
        ("q_tile_starts", "i8"),  # the first row of each query tile, then the row count
        ("q_tile_count", "i8"),
        ("recent_segments", "i8"),  # if not 0, attention sees only the first segment and this many at the end
        ("splits", "i8"),  # for split-KV attention, the most segments that a query tile sees, and otherwise 1
        ("partials", MATRIX),  # each split's softmax accumulators
        ("splits_done", "i8"),  # a counter for each query tile and KV head
        ("page_table", "i8"),
        ("row_states", "i8"),
        ("feed_starts", "i8"),  # the first row of each sequence, then the row count
        ("feed_count", "i8"),
        ("hooks", "i8"),  # a HOOK for each site, or 0 if no site is read or edited
        ("rope_table", MATRIX),  # a row for each position, with each RoPE's cosines and then its sines
        ("scratch", MATRIX),  # a row for each thread
        ("threads", "i8"),
        ("counters", "i8"),
        ("os_yield", "i8"),  # the system's function that offers the core to another thread
    ],
    align=True,
)
# These are offsets into `counters` in 64-bit words, spaced so that no two share a cache line.
COUNTER_STRIDE = 16
TASKS_DONE = 0
IS_RUNNING = COUNTER_STRIDE  # whether a call is under way
TASK_QUEUES = 2 * COUNTER_STRIDE  # one for each thread


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def low_bits(bits: int) -> int:
    """Return how many of a code's bits are stored together. Its other bits follow those of its whole group."""
    return 1 << (bits.bit_length() - 1)


def head_floats(head_dim: int, lanes: int) -> int:
    """Return the floats that one head keeps for one position: its key, and its value padded to whole panels."""
    return head_dim + -(-head_dim // lanes) * lanes  # a kernel too, so it can't call round_up


def block_scratch_floats(lanes: int) -> int:
    """Return the scratch space for a product with BLOCKS: a copy of its OP, an unpacked chunk, and sums."""
    return OP_FLOATS + (CHUNK // 4 + CHUNK // 8 + MAX_ROWS) * lanes + 64
