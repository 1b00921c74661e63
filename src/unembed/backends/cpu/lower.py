"""Trace the decoder into a flat list of operations for the kernels, refusing anything that they can't do exactly.

In the result, weights are offsets into the prepared file and activations are offsets into a workspace.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from torch import fx, nn

from unembed.backends.base import MAX_ROWS
from unembed.backends.cpu import layout
from unembed.backends.cpu.draft_head import Refine
from unembed.backends.cpu.layout import ActivationCode, OpCode, WeightFormat
from unembed.backends.cpu.quantize import Quantized
from unembed.backends.cpu.storing import FORMATS, Store
from unembed.backends.pages import PAGE_TOKENS
from unembed.checkpoint.spec import Rope
from unembed.errors import KernelsUnavailable
from unembed.model import cached_layers, layers

type Quantizer = Callable[[layers.Linear], Quantized]
# Arguments that the kernels find in the call's own records, rather than in the workspace.
_IMPLICIT = ("tokens", "positions", "state")


@dataclass(frozen=True)
class Value:
    """Some columns of a buffer in the workspace."""

    buffer: int
    stride: int
    width: int
    column: int = 0

    @property
    def operand(self) -> tuple[int, int]:
        return self.buffer + 4 * self.column, self.stride

    def overlaps(self, other: Value) -> bool:
        begin = max(self.column, other.column)
        end = min(self.column + self.width, other.column + other.width)
        return self.buffer == other.buffer and begin < end


class _Parts:
    """Shares a page or a snapshot out among the leaves that remember."""

    def __init__(self) -> None:
        self.floats = 0
        self._starts: dict[str, int] = {}

    def start_of(self, key: str, floats: int) -> int:
        if key not in self._starts:
            self._starts[key] = self.floats
            self.floats += floats
        return self._starts[key]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, layers.LeafModule | nn.Identity)


def _refuse(node: fx.Node) -> NoReturn:
    name = getattr(node.target, "__name__", node.target)
    raise KernelsUnavailable(f"The kernels have no operation for `{name}` with the arguments {node.args}.")


class Lowering:
    """Lowers modules that share weights and a workspace."""

    def __init__(self, store: Store) -> None:
        self.workspace_bytes = 0
        self.ropes: dict[Rope, tuple[int, list[float]]] = {}  # the column of its table, and its frequencies
        self.sites: dict[str, int] = {}  # each with its width; its number is its place here
        self.page = _Parts()
        self.snapshot = _Parts()
        self._store = store
        self._buffers: list[Value] = []
        # Of the program being made:
        self.linears: dict[str, int] = {}  # each layer's operation
        self._ops: list[dict[str, Any]] = []
        self._live: dict[fx.Node, Value] = {}  # the values that a later operation still reads
        self._quantizer: Quantizer | None = None

    def program(self, module: nn.Module, width: int, quantizer: Quantizer | None = None) -> memoryview:
        """The first operation reads the module's input, of this width, and the last writes its result."""
        self.linears = {}
        self._ops = []
        self._live = {}
        self._quantizer = quantizer
        graph = _Tracer().trace(module)
        last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
        for node in graph.nodes:
            if node.op == "placeholder":
                if node.name not in _IMPLICIT:
                    self._live[node] = self._buffer(width)
            elif node.op == "output":
                if not self._ops or self._arguments(node) != [self._ops[-1].get("out")]:
                    _refuse(node)
            else:
                self._live[node] = self._lower(module, node)
            self._live = {key: value for key, value in self._live.items() if last_use.get(key, node) is not node}
        records = np.zeros(len(self._ops), layout.OP)
        for record, fields in zip(records, self._ops, strict=True):
            for name, value in fields.items():
                record[name] = value.operand if isinstance(value, Value) else value
        return records.view(np.uint8).data

    def _arguments(self, node: fx.Node) -> list[Any]:
        """Each is a Value, the name of an implicit argument, or a constant."""
        if node.kwargs:
            _refuse(node)
        return [self._live.get(arg, arg.name) if isinstance(arg, fx.Node) else arg for arg in node.args]

    def _lower(self, root: nn.Module, node: fx.Node) -> Value:
        target = root.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        match target, self._arguments(node):
            case operator.add, [Value() as x, Value() as y] if x.width == y.width:
                return self._emit(OpCode.ADD, x, x.width, y=y)
            case operator.mul, [Value() as x, Value() as y] if x.width == y.width:
                return self._emit(OpCode.MULTIPLY, x, x.width, y=y)
            case operator.getitem, [Value() as x, (slice(start=None, stop=None, step=None), slice(step=None) as part)]:
                start, stop, _ = part.indices(x.width)
                return replace(x, column=x.column + start, width=stop - start)
            case nn.Identity() | layers.Scale(factor=1, cap=0), [Value() as x]:
                return x
            case layers.Scale() as leaf, [Value() as x]:
                return self._emit(OpCode.SCALE, x, x.width, factor=leaf.factor, cap=leaf.cap)
            case layers.Gain() as leaf, [Value() as x]:
                return self._emit(OpCode.SCALE, x, x.width, factor=leaf.weight.item())
            case layers.Embedding() as leaf, ["tokens" | "positions" as index]:
                return self._embedding(leaf, by_position=index == "positions")
            case layers.Linear() as leaf, [Value() as x]:
                result = self._linear(leaf, x)
                self.linears[str(node.target)] = len(self._ops) - 1
                return result
            case Refine() as leaf, [Value() as estimates, Value() as x]:
                return self._refinement(leaf.head, estimates, x)
            case layers.Norm() as leaf, [Value() as x]:
                weights = {"weight": self._store.vector(leaf.weight), "bias": self._store.vector(leaf.bias)}
                return self._emit(OpCode.NORM, x, x.width, norm_size=len(leaf.weight), epsilon=leaf.eps, **weights)
            case layers.Activation() as leaf, [Value() as x]:
                outputs = x.width // 2 if leaf.gated else x.width
                return self._emit(OpCode.ACTIVATE, x, outputs, function=ActivationCode[leaf.name.upper()])
            case layers.Rotary() as leaf, [Value() as x, "positions"]:
                return self._rotary(leaf, x)
            case cached_layers.Attend() as leaf, [Value() as q, Value() as k, Value() as v, "positions", "state"]:
                self._ops.append({"kind": OpCode.STORE, "x": k, "y": v, **self._place_in_page(leaf)})
                return self._attention(leaf, q)
            case cached_layers.Attend() as leaf, [Value() as q, None, None, "positions", "state"]:
                return self._attention(leaf, q)
            case cached_layers.Convolve() as leaf, [Value() as x, "state"]:
                return self._convolution(leaf, x)
            case cached_layers.DeltaRule() as leaf, [
                Value() as q,
                Value() as k,
                Value() as v,
                Value() as rates,
                "state",
            ]:
                return self._delta_rule(leaf, q, k, v, rates)
            case layers.Site() as leaf, [Value() as x, "state"] if self._is_only_reader(node, x):  # it edits in place
                self.sites[leaf.name] = x.width
                site = list(self.sites).index(leaf.name)
                self._ops.append({"kind": OpCode.SITE, "x": x, "inputs": x.width, "site": site})
                return x
        _refuse(node)

    def _is_only_reader(self, node: fx.Node, x: Value) -> bool:
        holders = [holder for holder, value in self._live.items() if value.overlaps(x)]
        return all(list(holder.users) == [node] for holder in holders)

    def _buffer(self, width: int, avoid: Value | None = None) -> Value:
        # Room to overrun by a vector, and an odd number of cache lines, so that rows don't evict each other.
        stride = layout.round_up(width, 32) + 48
        busy = {value.buffer for value in (*self._live.values(), avoid) if value}
        for value in self._buffers:
            if value.stride == stride and value.buffer not in busy:
                return replace(value, width=width)
        self._buffers.append(Value(self.workspace_bytes, stride, width))
        self.workspace_bytes += 4 * stride * MAX_ROWS
        return self._buffers[-1]

    def _emit(self, kind: OpCode, x: Value, outputs: int, **fields: Any) -> Value:
        out = self._buffer(outputs, avoid=x)
        self._ops.append({"kind": kind, "x": x, "inputs": x.width, "out": out, "outputs": outputs, **fields})
        return out

    def _embedding(self, leaf: layers.Embedding, by_position: bool) -> Value:
        width = leaf.weight.shape[1]
        table = {"weight": self._store.matrix(leaf.weight), "format": FORMATS[leaf.weight.dtype]}
        no_input = Value(buffer=-1, stride=0, width=width)
        return self._emit(OpCode.EMBED, no_input, width, by_position=by_position, factor=leaf.scale, **table)

    def _rotary(self, leaf: layers.Rotary, x: Value) -> Value:
        columns_used = sum(rope.dims for rope in self.ropes)
        column, _ = self.ropes.setdefault(leaf.rope, (columns_used, leaf.frequencies.tolist()))
        pairs = leaf.rope.dims // 2
        return self._emit(OpCode.ROTATE, x, x.width, head_dim=leaf.head_dim, rope_pairs=pairs, rope_column=column)

    def _place_in_page(self, leaf: cached_layers.Attend) -> dict[str, int]:
        layer = leaf.layer
        floats = PAGE_TOKENS * layer.kv_heads * layout.head_floats(layer.head_dim, self._store.lanes)
        return {"memory": self.page.start_of(leaf.key, floats), "kv_heads": layer.kv_heads, "head_dim": layer.head_dim}

    def _attention(self, leaf: cached_layers.Attend, q: Value) -> Value:
        layer = leaf.layer
        settings = {"window": layer.window, "factor": layer.scale, "cap": layer.cap}
        return self._emit(OpCode.ATTEND, q, q.width, **settings, **self._place_in_page(leaf))

    def _convolution(self, leaf: cached_layers.Convolve, x: Value) -> Value:
        taps = leaf.weight.shape[2]
        memory = self.snapshot.start_of(leaf.key, (taps - 1) * layout.round_up(x.width, self._store.lanes))
        weights = {"weight": self._store.vector(leaf.weight[:, 0].t()), "bias": self._store.bias(leaf.bias, x.width)}
        return self._emit(OpCode.CONVOLVE, x, x.width, taps=taps, memory=memory, **weights)

    def _delta_rule(self, leaf: cached_layers.DeltaRule, q: Value, k: Value, v: Value, rates: Value) -> Value:
        layer = leaf.layer
        floats = layer.heads * layer.key_dim * layout.round_up(layer.head_dim, self._store.lanes)
        place = {
            "memory": self.snapshot.start_of(leaf.key, floats),
            "kv_heads": layer.key_heads,
            "head_dim": layer.head_dim,
        }
        weights = {"weight": self._store.vector(-leaf.log_rate.exp()), "bias": self._store.vector(leaf.step_bias)}
        return self._emit(OpCode.DELTA, q, v.width, y=k, z=v, rates=rates, **place, **weights)

    def _refinement(self, head: layers.Linear, estimates: Value, x: Value) -> Value:
        assert self._quantizer
        quantized = self._quantizer(head)
        shaping = {"gains": self._store.vector(quantized.gains), "means": self._store.vector(quantized.means)}
        weight, bias = self._store.integers(quantized, head.bias, in_panels=False)
        return self._emit(OpCode.REFINE, x, estimates.width, y=estimates, weight=weight, bias=bias, **shaping)

    def _linear(self, leaf: layers.Linear, x: Value) -> Value:
        outputs, inputs = leaf.weight.shape
        store = self._store
        if self._quantizer is None:
            weights = {"bias": store.bias(leaf.bias, outputs), "weight": store.matrix(leaf.weight)}
            return self._emit(OpCode.LINEAR, x, outputs, format=FORMATS[leaf.weight.dtype], **weights)
        quantized = self._quantizer(leaf)
        bits = quantized.bits
        shaping = {"gains": store.vector(quantized.gains), "means": store.vector(quantized.means)}
        words = math.ceil(inputs / layout.GROUP) * layout.GROUP_WORDS
        rounded = self._emit(OpCode.QUANTIZE, x, words, bits=bits, **shaping)
        weight, bias = store.integers(quantized, leaf.bias)
        return self._emit(
            OpCode.LINEAR,
            rounded,
            outputs,
            inputs=inputs,
            format=WeightFormat.INTEGER,
            bits=bits,
            weight=weight,
            bias=bias,
        )
