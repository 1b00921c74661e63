"""The back end that runs a prepared model on the compiled kernels."""

import ctypes
import json
import math
from array import array
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from unembed.arrays import Array, Floats
from unembed.backends import cache
from unembed.backends.base import MAX_ROWS, AllocatedFeed, Backend, MatrixName, VectorName
from unembed.backends.cpu import integrity, layout
from unembed.backends.cpu.runtime import Program, ThreadPool, address, allocate, fields_of
from unembed.backends.edits import BatchedEdit
from unembed.backends.logits import TOP_IDS, Logits
from unembed.backends.pages import PagePool, StatePool
from unembed.checkpoint.adapters import Adapter
from unembed.checkpoint.spec import AttentionSpec, DeltaNet, Mixer, Spec
from unembed.checkpoint.tensors import ProjectionSlot
from unembed.errors import UnembedError
from unembed.systems import system
from unembed.systems.resources import require_memory

_SLAB_BYTES = 32 << 20
_PROGRAMS = ("decoder", "norm", "head", "embed_rows", "positions_rows", "head_rows", "draft", "draft_head")


class _Slabs:
    """Memory for the pages of the KV cache, or for snapshots. A handle is an address."""

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = max(page_bytes, 4096)  # a model with no attention still has pages, for its hidden states
        self._slabs: list[Array] = []

    def grow(self) -> range:
        size = layout.round_up(_SLAB_BYTES, self._page_bytes)
        if len(self._slabs) >= 8:  # asking costs more than it is worth for a small cache
            require_memory(4 * size, "Growing the KV cache further")
        slab = allocate(size, huge_pages=True)
        self._slabs.append(slab)
        return range(address(slab), address(slab) + size, self._page_bytes)

    def copy(self, source: int, target: int) -> None:
        ctypes.memmove(target, source, self._page_bytes)

    def wipe(self, handle: int) -> None:
        """The kernels never use a position that hasn't been written."""


def _scratch_floats(layer: Mixer, queries: int, lanes: int) -> int:
    """That a thread needs for one task."""
    if isinstance(layer, AttentionSpec):
        return (queries + 1) * (3 * layout.head_floats(layer.head_dim, lanes) + layout.SEGMENT + 64)
    return (layer.key_dim + 1) * lanes if isinstance(layer, DeltaNet) else 1


class KernelBackend(Backend):
    name = "kernels"
    is_batch_invariant = True

    def __init__(self, spec: Spec, code: bytes, prepared: cache.Entry, threads: int) -> None:
        manifest = prepared.manifest
        self._prepared = prepared
        self._lanes = manifest["lanes"]
        pool = PagePool(_Slabs(manifest["page_bytes"]), spec.width)
        snapshots = StatePool(_Slabs(manifest["snapshot_bytes"]).grow, manifest["snapshot_bytes"])
        super().__init__(replace(spec, tied=manifest["tied"]), manifest["sites"], pool, snapshots)
        self._blank_state = allocate(max(1, self.state_bytes))

        system.prefer_huge_pages(prepared.data)
        self._weights = np.frombuffer(prepared.data, np.uint8)
        self._workspace = allocate(manifest["workspace_bytes"])
        self._programs = {
            name: self._link(prepared.checked_part(name)) for name in _PROGRAMS if name in manifest["checked"]
        }
        self.has_draft = "draft" in self._programs
        self.is_quantized = not self.has_draft  # an int8 copy has no draft
        self._outputs = {
            name: self._view(program.ops[-1]["out"])
            for name, program in self._programs.items()
            if name in ("decoder", "draft")
        }
        heads = {name: self._programs[name].ops for name in ("head", "draft_head") if name in self._programs}
        self._heads = [Head(ops, self._view(ops[0]["x"]), self._lanes, name == "head") for name, ops in heads.items()]
        self._turns = RopeTables(manifest["ropes"], self._lanes)

        group = max((layer.heads // layer.kv_heads for layer in spec.attentions.values()), default=1)
        kv_heads = [layer.kv_heads for layer in spec.attentions.values()] or [1]
        self._fewest_kv_heads, self._most_kv_heads = min(kv_heads), max(kv_heads)
        head_dim = max((layer.head_dim for layer in spec.attentions.values()), default=0)
        self._state_floats = group * (layout.round_up(head_dim, self._lanes) + 16)  # of a row's queries for one KV head
        self._band_rows = max(1, layout.QUERIES // group)
        scratch_floats = max(_scratch_floats(layer, max(layout.QUERIES, group), self._lanes) for layer in spec.layers)
        self._new_team = partial(ThreadPool, code, threads, max(scratch_floats, layout.BLOCK))
        self._team = self._new_team()

    def adapt(self, adapter: Adapter) -> None:
        from unembed.backends.cpu.lora import LoraProgram
        from unembed.backends.lora import lora_matrices

        about = json.loads(self._prepared.checked_part("for_adapters"))
        paths = lora_matrices(adapter, {name: ProjectionSlot(*place) for name, place in about["projections"].items()})
        self._adapted = {
            name: LoraProgram(self._programs[name].ops, places, paths, self._lanes, is_draft=name == "draft")
            for name, places in about["linears"].items()
        }
        self._programs |= {name: Program(program.ops) for name, program in self._adapted.items()}

    def _link(self, program: bytes) -> Program:
        """Turn a program's offsets into addresses."""
        ops = np.frombuffer(bytearray(program), layout.OP)
        for field in layout.WORKSPACE_FIELDS:
            ops[field]["address"] += address(self._workspace)
        for field in layout.WEIGHT_FIELDS:
            ops[field] += np.where(ops[field], address(self._weights), 0)
        return Program(ops)

    def _view(self, operand: np.void) -> Floats:
        start = int(operand["address"]) - address(self._workspace)
        strides = 4 * int(operand["stride"]), 4
        return np.ndarray((MAX_ROWS, self.spec.width), np.float32, self._workspace, start, strides)

    def _forward(
        self, feeds: list[AllocatedFeed], sites: Collection[str], rewrites: dict[str, BatchedEdit], draft: bool
    ) -> tuple[Floats, dict[str, Floats]]:
        # The call holds bare addresses, so each array needs a name that keeps it alive until the call ends.
        tokens, page_table, bands = array("q"), array("q"), array("q")
        count = positions = 0
        for feed in feeds:
            bands.extend(range(count, count + len(feed.tokens), self._band_rows))
            for position, token in enumerate(feed.tokens, feed.start):
                tokens.extend((token, position, len(page_table)))  # as in layout.TOKEN
            page_table.extend(feed.handles)
            count += len(feed.tokens)
            positions = max(positions, feed.start + len(feed.tokens))
        bands.append(count)
        values: dict[str, Floats] = {site: np.empty((count, self.sites[site]), np.float32) for site in sites}
        visits = self._visits(values, rewrites) if values or rewrites else None

        call = self._team.call
        call.tokens = tokens.buffer_info()[0]
        call.page_table = page_table.buffer_info()[0]
        call.bands = bands.buffer_info()[0]
        call.band_count = len(bands) - 1
        _kept = self._share_out_segments(len(bands) - 1, min(count, self._band_rows), positions)
        call.turns = self._turns.covering(positions)
        call.visits = 0 if visits is None else address(visits)
        if self.state_bytes:
            carries, feed_tops = self._carries(feeds)
            call.carries = address(carries)
            call.feed_tops = address(feed_tops)
            call.feed_count = len(feeds)
        name = "draft" if draft else "decoder"
        self._team.run(self._programs[name], count)
        return self._outputs[name][:count], values

    def _share_out_segments(self, bands: int, band_rows: int, positions: int) -> tuple[Array, ...]:
        """Where a task for each band and KV head would leave threads idle. It returns the arrays that the call uses."""
        call = self._team.call
        if positions <= layout.SEGMENT or bands * self._fewest_kv_heads >= 2 * call.threads or call.threads == 1:
            call.splits = 1
            return ()
        call.splits = math.ceil(positions / layout.SEGMENT)
        finished = np.zeros(bands * self._most_kv_heads, np.int64)
        partials = np.empty((len(finished) * call.splits, band_rows * self._state_floats), np.float32)
        call.finished = address(finished)
        call.partials = address(partials), partials.shape[1]
        return finished, partials

    def _carries(self, feeds: list[AllocatedFeed]) -> tuple[Array, Array]:
        records: list[tuple[int, int, int]] = []
        tops = []
        for feed in feeds:
            tops.append(len(records))
            source = feed.snapshot or address(self._blank_state)
            records += [(tops[-1], source, feed.new_states.get(token, 0)) for token in range(len(feed.tokens))]
        return np.array(records, layout.CARRY), np.array([*tops, len(records)], np.int64)

    def _visits(self, copies: dict[str, Floats], rewrites: dict[str, BatchedEdit]) -> Array:
        visits = np.zeros(len(self.sites), layout.VISIT)
        for visit, site in zip(visits, self.sites, strict=True):
            if site in copies:
                visit["copy"] = address(copies[site])
            if site in rewrites:
                visit["scale"], visit["shift"] = map(address, rewrites[site])
        return visits

    def _result(self, program: Program, count: int) -> Floats:
        """Run a program, with its last operation writing straight into a new array."""
        width = int(program.ops[-1]["outputs"])
        result = np.empty((count, layout.round_up(width, self._lanes)), np.float32)
        program.ops[-1]["out"] = address(result), result.shape[1]
        self._team.run(program, count)
        return result[:, :width]

    def _normalize(self, residual: Floats) -> Floats:
        program = self._programs["norm"]
        self._view(program.ops[0]["x"])[: len(residual)] = residual
        return self._result(program, len(residual))

    def _project(self, hidden: Floats, draft: bool) -> list[Logits]:
        return self._heads[draft].project(self._team, hidden)

    def rows(self, matrix: MatrixName, ids: list[int]) -> Floats:
        tokens = np.zeros(len(ids), layout.TOKEN)
        tokens["id"] = ids
        self._team.call.tokens = address(tokens)
        return self._result(self._programs[f"{matrix}_rows"], len(ids))

    def vector(self, name: VectorName) -> Floats:
        return np.frombuffer(self._prepared.checked_part(name), np.float32)

    def check_weights(self) -> None:
        if not integrity.check(self._prepared):
            raise UnembedError("The model's prepared copy was damaged, and has been deleted. Run again to rebuild it.")

    def after_fork(self) -> None:
        self._team = self._new_team()


class Head:
    """`inputs` is where the linked program reads its hidden states."""

    def __init__(self, ops: Array, inputs: Floats, lanes: int, with_softmax: bool) -> None:
        self._inputs = inputs
        self._vocab = int(ops[-1]["outputs"])
        self._summary_column = layout.round_up(self._vocab, lanes)
        self._stride = layout.round_up(self._summary_column + layout.SUMMARY_WORDS, lanes)
        first_id = (self._summary_column + layout.SUMMARY_IDS) // 2
        self._best = slice(first_id, first_id + min(TOP_IDS, self._vocab))
        self._program = Program(np.concatenate([ops, np.zeros(1, layout.OP)], dtype=layout.OP))
        last, summary = fields_of(self._program.ops)[-2:]
        summary.kind = layout.OpCode.SUMMARISE
        summary.inputs = self._vocab
        summary.with_softmax = with_softmax
        self._operands = last.out, summary.x, summary.out
        for operand in self._operands:
            operand.stride = self._stride

    def project(self, team: ThreadPool, hidden: Floats) -> list[Logits]:
        self._inputs[: len(hidden)] = hidden
        result = np.empty((len(hidden), self._stride), np.float32)
        logits_out, logits_in, summary_out = self._operands
        logits_out.address = logits_in.address = ctypes.addressof(ctypes.c_char.from_buffer(result.data))
        summary_out.address = logits_out.address + 4 * self._summary_column
        team.run(self._program, len(hidden))
        sums = result[:, self._summary_column : self._summary_column + 3].tolist()
        best = result.view(np.int64)[:, self._best]
        values = result[:, : self._vocab]
        return [Logits(values[i], peak, total, weighted, best[i]) for i, (peak, total, weighted) in enumerate(sums)]


_FIRST_POSITIONS = 256


class RopeTables:
    """`ropes` has each table's frequencies and amplitude. A row is padded by a vector of this many `lanes`."""

    def __init__(self, ropes: list[tuple[list[float], float]], lanes: int) -> None:
        self._ropes = ropes
        self._lanes = lanes
        self._make(_FIRST_POSITIONS)

    def _make(self, count: int) -> None:
        tables = []
        for frequencies, amplitude in self._ropes:
            angles = (np.arange(count, dtype=np.float32)[:, None] * np.array(frequencies, np.float32)).astype(float)
            tables += [np.cos(angles) * amplitude, np.sin(angles) * amplitude]
        table = np.concatenate([*tables, np.zeros((count, self._lanes))], axis=1, dtype=np.float32)
        self._table, self._operand = table, (address(table), table.shape[1])

    def covering(self, positions: int) -> tuple[int, int]:
        """As an operand of the kernels."""
        if positions > len(self._table):
            self._make(2 * positions)
        return self._operand
