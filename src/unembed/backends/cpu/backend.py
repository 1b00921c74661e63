"""The backend that runs a prepared model on the compiled kernels."""

import ctypes
import json
import math
import weakref
from array import array
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from unembed.arrays import Array, Floats
from unembed.backends import cache
from unembed.backends.base import MAX_ROWS, AllocatedFeed, Backend, MatrixName, Shortcut, VectorName
from unembed.backends.cpu import integrity, layout
from unembed.backends.cpu.runtime import Program, ThreadPool, address, allocate, fields_of
from unembed.backends.cpu.shortcut import shorten
from unembed.backends.edits import BatchedEdit
from unembed.backends.logits import TOP_IDS, Logits
from unembed.checkpoint.adapters import Adapter
from unembed.checkpoint.spec import AttentionSpec, DeltaNet, Mixer, Spec
from unembed.checkpoint.tensors import ProjectionSlot
from unembed.errors import UnembedError
from unembed.systems import system
from unembed.systems.resources import require_memory

_SLAB_BYTES = 32 << 20
_FIRST_ROPE_POSITIONS = 256
# In a long text the KV cache outweighs the self-draft, which attends to the first segment and only this many more.
_DRAFT_SEGMENTS = 3
_PROGRAMS = ("decoder", "norm", "head", "embed_rows", "positions_rows", "head_rows", "draft", "draft_head")


class _Slabs:
    """Memory for pages of the KV cache or for recurrent states, allocated in slabs. A handle is an address."""

    def __init__(self, bytes_each: int) -> None:
        self.bytes_each = bytes_each
        self._stride = max(bytes_each, 4096)  # a model with no attention still has pages, for its hidden states
        self._slabs: list[Array] = []

    def grow(self) -> range:
        size = layout.round_up(_SLAB_BYTES, self._stride)
        if len(self._slabs) >= 8:  # a small cache isn't worth the time that the check takes
            require_memory(4 * size, "Growing the KV cache further")
        slab = allocate(size, huge_pages=True)
        self._slabs.append(slab)
        return range(address(slab), address(slab) + size, self._stride)

    def copy(self, source: int, target: int) -> None:
        ctypes.memmove(target, source, self._stride)

    def wipe(self, handle: int) -> None:
        """Do nothing, since the kernels never read a position that hasn't been written."""


def _scratch_floats(layer: Mixer, queries: int, lanes: int) -> int:
    """Return the scratch space that a thread needs for one task of this layer."""
    if isinstance(layer, AttentionSpec):
        return (queries + 1) * (3 * layout.head_floats(layer.head_dim, lanes) + layout.SEGMENT_TOKENS + 64)
    return (layer.key_dim + 1) * lanes if isinstance(layer, DeltaNet) else 1


class _Head:
    """A head's program, extended to write logits and their summaries straight into a new array.

    `inputs` is where the program reads its hidden states.
    """

    def __init__(self, ops: Array, inputs: Floats, lanes: int, with_softmax: bool) -> None:
        self._inputs = inputs
        self._vocab = int(ops[-1]["outputs"])
        self._summary_column = layout.round_up(self._vocab, lanes)
        self._stride = layout.round_up(self._summary_column + layout.SUMMARY_WORDS, lanes)
        first_id = (self._summary_column + layout.SUMMARY_IDS) // 2
        self._best = slice(first_id, first_id + min(TOP_IDS, self._vocab))
        self.program = Program(np.concatenate([ops, np.zeros(1, layout.OP)], dtype=layout.OP))
        last, summary = fields_of(self.program.ops)[-2:]
        summary.opcode = layout.OpCode.SUMMARIZE
        summary.inputs = self._vocab
        summary.with_softmax = with_softmax
        self._operands = last.out, summary.x, summary.out
        for operand in self._operands:
            operand.stride = self._stride

    def project(self, threads: ThreadPool, hidden: Floats) -> list[Logits]:
        self._inputs[: len(hidden)] = hidden
        result = np.empty((len(hidden), self._stride), np.float32)
        logits_out, logits_in, summary_out = self._operands
        logits_out.address = logits_in.address = ctypes.addressof(ctypes.c_char.from_buffer(result.data))
        summary_out.address = logits_out.address + 4 * self._summary_column
        threads.run(self.program, len(hidden))
        sums = result[:, self._summary_column : self._summary_column + 3].tolist()
        best = result.view(np.int64)[:, self._best]
        values = result[:, : self._vocab]
        return [Logits(values[i], peak, total, weighted, best[i]) for i, (peak, total, weighted) in enumerate(sums)]


class KernelBackend(Backend):
    """Run a `prepared` copy of a model with the kernels' machine `code`."""

    name = "kernels"
    is_batch_invariant = True

    def __init__(self, spec: Spec, code: bytes, prepared: cache.Entry, threads: int) -> None:
        manifest = prepared.manifest
        self._prepared = prepared
        self._lanes = manifest["lanes"]
        pages, states = _Slabs(manifest["page_bytes"]), _Slabs(manifest["state_bytes"])
        super().__init__(replace(spec, tied=manifest["tied"]), manifest["sites"], pages, states)
        self._zero_state = allocate(max(1, self.state_bytes))

        system.prefer_huge_pages(prepared.data)
        self._weights = np.frombuffer(prepared.data, np.uint8)
        self._workspace = allocate(manifest["workspace_bytes"])
        self._programs = {
            name: self._link(prepared.checked_part(name)) for name in _PROGRAMS if name in manifest["checked"]
        }
        self.has_draft = "draft" in self._programs
        self.is_quantized = manifest["int8"]
        decoders = self._programs.keys() & {"decoder", "draft"}
        self._outputs = {name: self._view(self._programs[name].ops[-1]["out"]) for name in decoders}
        heads = {name: self._programs[name].ops for name in ("head", "draft_head") if name in self._programs}
        self._heads = [_Head(ops, self._view(ops[0]["x"]), self._lanes, key == "head") for key, ops in heads.items()]
        self._make_rope_table(_FIRST_ROPE_POSITIONS)

        group = max((layer.heads // layer.kv_heads for layer in spec.attentions.values()), default=1)
        kv_heads = [layer.kv_heads for layer in spec.attentions.values()] or [1]
        self._fewest_kv_heads, self._most_kv_heads = min(kv_heads), max(kv_heads)
        head_dim = max((layer.head_dim for layer in spec.attentions.values()), default=0)
        self._accumulator_floats = group * (layout.round_up(head_dim, self._lanes) + 16)  # for one row and KV head
        self._q_tile_rows = max(1, layout.TILE_QUERIES // group)
        queries = max(layout.TILE_QUERIES, group)
        scratch_floats = max(_scratch_floats(layer, queries, self._lanes) for layer in spec.layers)
        self._threads = ThreadPool(
            code, threads, max(scratch_floats, layout.REFINE_TOKENS, layout.block_scratch_floats(self._lanes))
        )
        weakref.finalize(self, self._threads.close)

    def share_threads(self, other: Backend) -> None:
        assert isinstance(other, KernelBackend)
        self._threads.close()  # two pools would spin on each other's cores
        other._threads.reserve_scratch(self._threads.call.scratch.stride)
        self._threads = other._threads

    def _make_rope_table(self, positions: int) -> None:
        columns = []
        for frequencies, amplitude, query_beta, trained_positions in self._prepared.manifest["ropes"]:
            angles = (np.arange(positions, dtype=np.float32)[:, None] * np.array(frequencies, np.float32)).astype(float)
            if query_beta:
                amplitude *= 1 + query_beta * np.log1p(np.arange(positions)[:, None] // trained_positions)
            columns += [np.cos(angles) * amplitude, np.sin(angles) * amplitude]
        padding = np.zeros((positions, self._lanes))
        self._rope_table = np.concatenate([*columns, padding], axis=1, dtype=np.float32)
        self._rope_operand = address(self._rope_table), self._rope_table.shape[1]

    def round_activations(self) -> None:
        """Multiply a GGUF file's quantised weights by one int8 slice of each row, from now on."""
        self.is_quantized = True
        for program in (*self._programs.values(), *(head.program for head in self._heads)):
            program.ops["slices"] = 1

    def add_lora(self, adapter: Adapter) -> None:
        from unembed.backends.cpu.lora import LoraProgram
        from unembed.backends.lora import lora_matrices

        about = json.loads(self._prepared.checked_part("lora"))
        slots = {name: ProjectionSlot(*slot) for name, slot in about["projections"].items()}
        matrices = lora_matrices(adapter, slots)
        self._lora_programs = {
            name: LoraProgram(self._programs[name].ops, indexes, matrices, self._lanes, is_draft=name == "draft")
            for name, indexes in about["linears"].items()
        }
        self._programs |= {name: Program(program.ops) for name, program in self._lora_programs.items()}

    def _link(self, program: bytes) -> Program:
        """Turn a program's offsets into addresses."""
        ops = np.frombuffer(bytearray(program), layout.OP)
        for field in layout.WORKSPACE_FIELDS:
            ops[field]["address"] += address(self._workspace)
        for field in layout.WEIGHT_FIELDS:
            ops[field] += np.where(ops[field], address(self._weights), 0)
        return Program(ops)

    def _view(self, operand: np.void, width: int | None = None) -> Floats:
        start = int(operand["address"]) - address(self._workspace)
        strides = 4 * int(operand["stride"]), 4
        return np.ndarray((MAX_ROWS, width or self.spec.width), np.float32, self._workspace, start, strides)

    def _forward(
        self, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit], draft: bool
    ) -> tuple[Floats, dict[str, Floats]]:
        name = "draft" if draft else "decoder"
        return self._run(self._programs[name], self._outputs[name], feeds, sites, edits)

    def _forward_short(
        self, feeds: list[AllocatedFeed], sites: Collection[str], edits: dict[str, BatchedEdit], shortcut: Shortcut
    ) -> tuple[Floats, dict[str, Floats]]:
        short = shorten(self._programs["decoder"].ops, self.sites, shortcut, sites)
        hidden, values = self._run(Program(short.all_rows), self._outputs["decoder"], feeds, sites, edits)
        if len(short.last_rows):
            rows = np.cumsum([len(feed.tokens) for feed in feeds]) - 1
            for op in short.carried:
                matrix = self._view(op["x"], int(op["inputs"]))
                matrix[: len(rows)] = matrix[rows]
            ends = [feed._replace(tokens=feed.tokens[-1:], start=feed.start + len(feed.tokens) - 1) for feed in feeds]
            end_edits = {site: BatchedEdit(scale[rows], shift[rows]) for site, (scale, shift) in edits.items()}
            hidden[rows] = self._run(Program(short.last_rows), hidden, ends, (), end_edits)[0].copy()
        return hidden, values

    def _run(
        self,
        program: Program,
        output: Floats,
        feeds: list[AllocatedFeed],
        sites: Collection[str],
        edits: dict[str, BatchedEdit],
    ) -> tuple[Floats, dict[str, Floats]]:
        # The call holds bare addresses, so each array needs a name that keeps it alive until the call ends.
        tokens, page_table, q_tile_starts = array("q"), array("q"), array("q")
        count = positions = 0
        for feed in feeds:
            rows = [*enumerate(feed.tokens, feed.start), *feed.branches.items()]
            q_tile_starts.extend(range(count, count + len(rows), self._q_tile_rows))
            for slot, (position, token) in enumerate(rows, feed.start):
                tokens.extend((token, position, slot, len(page_table)))  # as in layout.TOKEN
            page_table.extend(feed.handles)
            count += len(rows)
            positions = max(positions, feed.start + len(feed.tokens))
        q_tile_starts.append(count)
        values: dict[str, Floats] = {site: np.empty((count, self.sites[site]), np.float32) for site in sites}
        hooks = self._hooks(values, edits) if values or edits else None

        call = self._threads.call
        call.tokens = tokens.buffer_info()[0]
        call.page_table = page_table.buffer_info()[0]
        call.q_tile_starts = q_tile_starts.buffer_info()[0]
        call.q_tile_count = len(q_tile_starts) - 1
        call.recent_segments = _DRAFT_SEGMENTS if program is self._programs.get("draft") else 0
        _split_buffers = self._plan_split_kv(len(q_tile_starts) - 1, min(count, self._q_tile_rows), positions)
        if positions > len(self._rope_table):
            self._make_rope_table(2 * positions)
        call.rope_table = self._rope_operand
        call.hooks = 0 if hooks is None else address(hooks)
        if self.state_bytes:
            row_states, feed_starts = self._row_states(feeds)
            call.row_states = address(row_states)
            call.feed_starts = address(feed_starts)
            call.feed_count = len(feeds)
        self._threads.run(program, count)
        return output[:count], values

    def _plan_split_kv(self, q_tiles: int, q_tile_rows: int, positions: int) -> tuple[Array, ...]:
        """Split attention by segment if threads would otherwise be idle, and return the arrays that this needs."""
        call = self._threads.call
        has_enough_tasks = q_tiles * self._fewest_kv_heads >= 2 * call.threads or call.threads == 1
        if positions <= layout.SEGMENT_TOKENS or has_enough_tasks or call.recent_segments:
            call.splits = 1
            return ()
        call.splits = math.ceil(positions / layout.SEGMENT_TOKENS)
        splits_done = np.zeros(q_tiles * self._most_kv_heads, np.int64)
        partials = np.empty((len(splits_done) * call.splits, q_tile_rows * self._accumulator_floats), np.float32)
        call.splits_done = address(splits_done)
        call.partials = address(partials), partials.shape[1]
        return splits_done, partials

    def _row_states(self, feeds: list[AllocatedFeed]) -> tuple[Array, Array]:
        records: list[tuple[int, int, int]] = []
        starts = []
        for feed in feeds:
            starts.append(len(records))
            source = feed.initial_state or address(self._zero_state)
            records += [(starts[-1], source, feed.new_states.get(token, 0)) for token in range(len(feed.tokens))]
        return np.array(records, layout.ROW_STATE), np.array([*starts, len(records)], np.int64)

    def _hooks(self, copies: dict[str, Floats], edits: dict[str, BatchedEdit]) -> Array:
        hooks = np.zeros(len(self.sites), layout.HOOK)
        for hook, site in zip(hooks, self.sites, strict=True):
            if site in copies:
                hook["copy"] = address(copies[site])
            if site in edits:
                hook["scale"], hook["shift"] = map(address, edits[site])
        return hooks

    def _run_into_new_array(self, program: Program, count: int) -> Floats:
        """Run a program, with its last operation writing straight into a new array."""
        width = int(program.ops[-1]["outputs"])
        result = np.empty((count, layout.round_up(width, self._lanes)), np.float32)
        program.ops[-1]["out"] = address(result), result.shape[1]
        self._threads.run(program, count)
        return result[:, :width]

    def _normalize(self, residual: Floats) -> Floats:
        program = self._programs["norm"]
        self._view(program.ops[0]["x"])[: len(residual)] = residual
        return self._run_into_new_array(program, len(residual))

    def _project(self, hidden: Floats, draft: bool) -> list[Logits]:
        return self._heads[draft].project(self._threads, hidden)

    def rows(self, matrix: MatrixName, ids: list[int]) -> Floats:
        tokens = np.zeros(len(ids), layout.TOKEN)
        tokens["id"] = ids
        self._threads.call.tokens = address(tokens)
        return self._run_into_new_array(self._programs[f"{matrix}_rows"], len(ids))

    def vector(self, name: VectorName) -> Floats:
        return np.frombuffer(self._prepared.checked_part(name), np.float32)

    def check_weights(self) -> None:
        if not integrity.verify(self._prepared):
            raise UnembedError("The model's prepared copy was damaged, and has been deleted. Run again to rebuild it.")

    def after_fork(self) -> None:
        # A forked child, such as a multiprocessing or DataLoader worker, inherits the weights but no threads.
        self._threads.start()
