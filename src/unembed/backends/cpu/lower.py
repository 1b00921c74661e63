"""Trace the decoder into a flat list of operations for the kernels, rejecting anything that they can't do exactly.

In the result, weights are offsets into the prepared file and activations are offsets into a workspace.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, fx, nn

from unembed.arrays import Ints
from unembed.backends.base import MAX_ROWS
from unembed.backends.cpu import layout
from unembed.backends.cpu.draft_head import Refine
from unembed.backends.cpu.layout import ActivationCode, OpCode, WeightFormat
from unembed.backends.cpu.quantize import Quantized
from unembed.backends.cpu.storing import FORMATS, WeightWriter
from unembed.backends.pages import PAGE_TOKENS
from unembed.checkpoint.spec import Rope
from unembed.errors import KernelsUnavailable
from unembed.model import experts, layers
from unembed.model.cached_layers import Attend, Convolve, DeltaRule

type Quantizer = Callable[[layers.Linear | experts.ExpertLinear], list[Quantized]]  # one for each matrix
# The kernels find these arguments in the call's own records, rather than in the workspace.
_IMPLICIT = ("tokens", "positions", "state")


@dataclass(frozen=True)
class Value:
    """A traced activation, which is some columns of a buffer in the workspace."""

    buffer: int
    stride: int
    width: int
    column: int = 0
    fan_out: int = 1  # the rows for each token

    @property
    def operand(self) -> tuple[int, int]:
        return self.buffer + 4 * self.column, self.stride

    def overlaps(self, other: Value) -> bool:
        begin = max(self.column, other.column)
        end = min(self.column + self.width, other.column + other.width)
        return self.buffer == other.buffer and begin < end


@dataclass(frozen=True, kw_only=True)
class Route(Value):
    """Each token's `chosen` experts, with the table that groups them by expert (see kernels/experts.py)."""

    chosen: int
    groups: Value


class _CacheLayout:
    """The offset of each layer's part within a page or a recurrent state."""

    def __init__(self) -> None:
        self.floats = 0
        self._offsets: dict[str, int] = {}

    def offset_of(self, key: str, floats: int) -> int:
        if key not in self._offsets:
            self._offsets[key] = self.floats
            self.floats += floats
        return self._offsets[key]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, layers.LeafModule | nn.Identity)


def _reject(node: fx.Node) -> NoReturn:
    name = getattr(node.target, "__name__", node.target)
    raise KernelsUnavailable(f"The kernels have no operation for `{name}` with the arguments {node.args}.")


class Lowering:
    """Lower modules to programs that share their weights and a workspace."""

    def __init__(self, writer: WeightWriter) -> None:
        self.workspace_bytes = 0
        self.ropes: dict[Rope, tuple[int, list[float]]] = {}  # each one's column in the table, and frequencies
        self.sites: dict[str, int] = {}  # each site's width, in the order that the kernels number them
        self.page = _CacheLayout()
        self.state = _CacheLayout()
        self._writer = writer
        self._buffers: list[Value] = []
        self._expert_scratch: Value | None = None
        # The rest describe the program that is being made.
        self.linears: dict[str, int] = {}  # the index of each linear layer's operation
        self._ops: list[dict[str, Any]] = []
        self._live: dict[fx.Node, Value] = {}  # the values that a later operation still reads
        self._quantizer: Quantizer | None = None

    def program(self, module: nn.Module, width: int, quantizer: Quantizer | None = None) -> memoryview:
        """Lower a module. The first operation reads its input, of this `width`, and the last writes its result."""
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
                    _reject(node)
            else:
                self._live[node] = self._lower(module, node)
            self._live = {key: value for key, value in self._live.items() if last_use.get(key, node) is not node}
        return self._records()

    def lookup(self, weight: Tensor) -> memoryview:
        """Make a program that looks up each token's row of a matrix."""
        self._ops = []
        self._embedding(weight, scale=1.0, by_position=False)
        return self._records()

    def _records(self) -> memoryview:
        records = np.zeros(len(self._ops), layout.OP)
        for record, fields in zip(records, self._ops, strict=True):
            for name, value in fields.items():
                record[name] = value.operand if isinstance(value, Value) else value
        return records.view(np.uint8).data

    def _arguments(self, node: fx.Node) -> list[Any]:
        """Return a node's arguments, each as a Value, the name of an implicit argument, or a constant."""
        if node.kwargs:
            _reject(node)
        return [self._live.get(arg, arg.name) if isinstance(arg, fx.Node) else arg for arg in node.args]

    def _lower(self, root: nn.Module, node: fx.Node) -> Value:
        target = root.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        match target, self._arguments(node):
            case operator.add, [Value() as x, Value() as y] if x.width == y.width:
                return self._emit(OpCode.ADD, x, x.width, y=y)
            case operator.mul, [Value() as x, Value() as y] if y.width in (x.width, 1):
                return self._emit(OpCode.MULTIPLY, x, x.width, y=y, inputs=y.width)
            case operator.getitem, [Value() as x, (slice(start=None, stop=None, step=None), slice(step=None) as part)]:
                start, stop, _ = part.indices(x.width)
                return replace(x, column=x.column + start, width=stop - start)
            case operator.getitem, [Route() as route, 0 | 1]:  # the ids and the weights are both in the route
                return route
            case nn.Identity() | layers.Scale(factor=1, cap=0), [Value() as x]:
                return x
            case layers.Scale() as layer, [Value() as x]:
                return self._emit(OpCode.SCALE, x, x.width, factor=layer.factor, cap=layer.cap)
            case layers.Gain() as layer, [Value() as x]:
                return self._emit(OpCode.SCALE, x, x.width, factor=layer.weight.item())
            case layers.Embedding() as layer, ["tokens" | "positions" as index]:
                return self._embedding(layer.weight, layer.scale, by_position=index == "positions")
            case layers.Linear() as layer, [Value() as x]:
                result = self._linear(layer, x)
                self.linears[str(node.target)] = len(self._ops) - 1
                return result
            case Refine() as layer, [Value() as estimates, Value() as x]:
                return self._refinement(layer.head, estimates, x)
            case layers.Norm() as layer, [Value() as x]:
                weights = self._vectors(weight=layer.weight, bias=layer.bias)
                return self._emit(OpCode.NORM, x, x.width, norm_size=len(layer.weight), epsilon=layer.eps, **weights)
            case layers.Activation() as layer, [Value() as x]:
                return self._activation(layer, x)
            case layers.Rotary() as layer, [Value() as x, "positions"]:
                return self._rotary(layer, x)
            case Attend() as layer, [Value() as q, Value() as k, Value() as v, "positions", "state"]:
                self._ops.append({"opcode": OpCode.STORE_KV, "x": k, "y": v, **self._kv_fields(layer)})
                return self._attention(layer, q)
            case Attend() as layer, [Value() as q, None, None, "positions", "state"]:
                return self._attention(layer, q)
            case Convolve() as layer, [Value() as x, "state"]:
                return self._convolution(layer, x)
            case DeltaRule() as layer, [Value() as q, Value() as k, Value() as v, Value() as rates, "state"]:
                return self._delta_rule(layer, q, k, v, rates)
            case experts.Gating() as layer, [Value() as logits]:
                return self._gating(layer, logits)
            case experts.TopKRouting() as layer, [Value() as weights]:
                return self._route(weights, layer.count)
            case experts.Experts() as layer, [Value() as x, Route() as route, weights] if weights == route:
                up = self._linear(layer.experts_up, x, route, dispatch=True)
                down = self._linear(layer.experts_down, self._activation(layer.activation, up), route)
                return self._emit(OpCode.COMBINE, replace(down, fan_out=1), down.width, y=route, chosen=route.chosen)
            case layers.Site() as layer, [Value() as x, "state"] if self._is_only_reader(node, x):  # it edits x
                self.sites[layer.name] = x.width
                site = list(self.sites).index(layer.name)
                self._ops.append({"opcode": OpCode.SITE, "x": x, "inputs": x.width, "site": site})
                return x
        _reject(node)

    def _is_only_reader(self, node: fx.Node, x: Value) -> bool:
        holders = [holder for holder, value in self._live.items() if value.overlaps(x)]
        return all(list(holder.users) == [node] for holder in holders)

    def _buffer(self, width: int, avoid: Value | None = None, fan_out: int = 1) -> Value:
        # A row has room to overrun by a vector, and an odd number of cache lines, so that rows don't evict each other.
        stride = layout.round_up(width, 32) + 48
        busy = {value.buffer for value in (*self._live.values(), avoid) if value}
        for value in self._buffers:
            if (value.stride, value.fan_out) == (stride, fan_out) and value.buffer not in busy:
                return replace(value, width=width)
        self._buffers.append(Value(self.workspace_bytes, stride, width, fan_out=fan_out))
        self.workspace_bytes += 4 * stride * MAX_ROWS * fan_out
        return self._buffers[-1]

    def _emit(self, opcode: OpCode, x: Value, outputs: int, **fields: Any) -> Value:
        out = self._buffer(outputs, avoid=x, fan_out=x.fan_out)
        shape = {"inputs": x.width, "outputs": outputs, "fan_out": x.fan_out}
        self._ops.append({"opcode": opcode, "x": x, "out": out, **shape, **fields})
        return out

    def _activation(self, layer: layers.Activation, x: Value) -> Value:
        outputs = x.width // 2 if layer.gated else x.width
        return self._emit(OpCode.ACTIVATE, x, outputs, function=ActivationCode[layer.name.upper()])

    def _scratch_for(self, count: int) -> Value:
        """Return a buffer that only the routing of `count` experts uses, and that ends up as its table of groups."""
        if not self._expert_scratch:
            stride = 2 * layout.round_up(count, 32)
            self._expert_scratch = Value(self.workspace_bytes, stride, stride)
            self.workspace_bytes += 4 * stride * MAX_ROWS
        return self._expert_scratch

    def _gating(self, layer: experts.Gating, logits: Value) -> Value:
        spec = layer.experts
        gains = spec.scale * (torch.ones(spec.count) if layer.gains is None else layer.gains)
        function = ActivationCode.SIGMOID if spec.sigmoid else 0
        fields = {"function": function, "chosen": spec.chosen, "normalized": spec.normalized, "epsilon": spec.eps}
        weights = self._vectors(weight=gains, bias=layer.bias)
        return self._emit(OpCode.GATE, logits, spec.count, y=self._scratch_for(spec.count), **fields, **weights)

    def _route(self, weights: Value, chosen: int) -> Route:
        scratch = self._scratch_for(weights.width)
        rows = self._emit(OpCode.TOP_K, weights, 3 * chosen, y=scratch, chosen=chosen)
        fields = {"x": rows, "inputs": weights.width, "chosen": chosen, "groups": scratch}
        self._ops.append({"opcode": OpCode.GROUP, **fields})
        return Route(rows.buffer, rows.stride, rows.width, chosen=chosen, groups=scratch)

    def _embedding(self, weight: Tensor, scale: float, by_position: bool) -> Value:
        width = weight.shape[1]
        if blocks := self._writer.block_matrix(weight):
            table = {"weight": self._writer.blocks(weight, blocks), "format": WeightFormat.BLOCKS}
        else:
            table = {"weight": self._writer.matrix(weight), "format": FORMATS[weight.dtype]}
        no_input = Value(buffer=-1, stride=0, width=width)
        return self._emit(OpCode.EMBED, no_input, width, by_position=by_position, factor=scale, **table)

    def _rotary(self, layer: layers.Rotary, x: Value) -> Value:
        columns_used = sum(rope.dims for rope in self.ropes)
        column, _ = self.ropes.setdefault(layer.rope, (columns_used, layer.frequencies.tolist()))
        pairs = layer.rope.dims // 2
        return self._emit(OpCode.ROPE, x, x.width, head_dim=layer.head_dim, rope_pairs=pairs, rope_column=column)

    def _kv_fields(self, attend: Attend) -> dict[str, int]:
        kv_heads, head_dim = attend.layer.kv_heads, attend.layer.head_dim
        floats = PAGE_TOKENS * kv_heads * layout.head_floats(head_dim, self._writer.lanes)
        return {"cache_offset": self.page.offset_of(attend.key, floats), "kv_heads": kv_heads, "head_dim": head_dim}

    def _attention(self, attend: Attend, q: Value) -> Value:
        settings = {"window": attend.layer.window, "factor": attend.layer.scale, "cap": attend.layer.cap}
        return self._emit(OpCode.ATTENTION, q, q.width, **settings, **self._kv_fields(attend))

    def _convolution(self, layer: Convolve, x: Value) -> Value:
        taps = layer.weight.shape[2]
        offset = self.state.offset_of(layer.key, (taps - 1) * layout.round_up(x.width, self._writer.lanes))
        weight, bias = self._writer.vector(layer.weight[:, 0].t()), self._writer.bias(layer.bias, x.width)
        return self._emit(OpCode.CONVOLVE, x, x.width, taps=taps, cache_offset=offset, weight=weight, bias=bias)

    def _delta_rule(self, delta: DeltaRule, q: Value, k: Value, v: Value, rates: Value) -> Value:
        heads, key_dim, head_dim = delta.shape
        offset = self.state.offset_of(delta.key, heads * key_dim * layout.round_up(head_dim, self._writer.lanes))
        shape = {"cache_offset": offset, "kv_heads": delta.layer.key_heads, "head_dim": head_dim}
        weights = self._vectors(weight=-delta.log_rate.exp(), bias=delta.step_bias)
        return self._emit(OpCode.DELTA_RULE, q, v.width, y=k, z=v, rates=rates, **shape, **weights)

    def _refinement(self, head: layers.Linear, estimates: Value, x: Value) -> Value:
        assert self._quantizer
        [quantized] = self._quantizer(head)
        vectors = self._vectors(smoothing=quantized.smoothing, means=quantized.means)
        weight, bias = self._writer.quantized(quantized, head.bias, in_panels=False)
        return self._emit(OpCode.REFINE, x, estimates.width, y=estimates, weight=weight, bias=bias, **vectors)

    def _linear(
        self, layer: layers.Linear | experts.ExpertLinear, x: Value, route: Route | None = None, dispatch: bool = False
    ) -> Value:
        """Lower a linear layer. With a `route`, each expert multiplies its group of rows, which `dispatch` makes."""
        outputs, inputs = layer.weight.shape[-2:]
        fields: dict[str, Any]
        stored = self._writer.reader.matrices(layer.weight)
        packable = {each: blocks for each in stored if (blocks := self._writer.block_matrix(each))}
        is_router = isinstance(layer, experts.Router)
        if len(packable) == len(stored) and not (self._quantizer or is_router):
            x = self._slice(x, packable[stored[0]].group_order)
            bias = self._writer.bias(layer.bias, outputs)
            offsets = [(self._writer.blocks(*each), bias) for each in packable.items()]
            fields = {"format": WeightFormat.BLOCKS, "slices": layout.EXACT_SLICES}
        elif self._quantizer is None or is_router:
            bias = self._writer.bias(layer.bias, outputs)
            offsets = [(self._writer.matrix(each), bias) for each in stored]
            fields = {"format": FORMATS[layer.weight.dtype]}
        else:
            matrices = self._quantizer(layer)
            vectors = self._vectors(smoothing=matrices[0].smoothing, means=matrices[0].means)
            words = math.ceil(inputs / layout.GROUP_SIZE) * layout.GROUP_WORDS
            x = self._emit(OpCode.QUANTIZE, x, words, bits=matrices[0].bits, **vectors)
            offsets = [self._writer.quantized(each, layer.bias) for each in matrices]
            fields = {"format": WeightFormat.INTEGER, "bits": matrices[0].bits}
        if route:
            x = self._dispatch(x, route) if dispatch else x
            [(weight_step, bias_step)] = np.unique(np.diff(offsets, axis=0), axis=0)
            fields |= {"groups": route.groups, "expert_bytes": weight_step, "expert_bias_bytes": bias_step}
        return self._emit(OpCode.LINEAR, x, outputs, inputs=inputs, weight=offsets[0][0], bias=offsets[0][1], **fields)

    def _slice(self, x: Value, group_order: Ints | None) -> Value:
        width = x.width // layout.GROUP_SIZE * layout.SLICED_GROUP_WORDS + x.width  # with room for the row as floats
        return self._emit(
            OpCode.SLICE, x, width, slices=layout.EXACT_SLICES, group_order=self._writer.table(group_order)
        )

    def _dispatch(self, x: Value, route: Route) -> Value:
        out = self._buffer(x.width, avoid=x, fan_out=route.chosen)
        fields = {"x": x, "y": route, "out": out, "inputs": x.width, "chosen": route.chosen}
        self._ops.append({"opcode": OpCode.DISPATCH, **fields})
        return out

    def _vectors(self, **tensors: Tensor | None) -> dict[str, int]:
        return {field: self._writer.vector(tensor) for field, tensor in tensors.items()}
