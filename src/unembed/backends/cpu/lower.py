"""Trace the decoder into a flat list of operations for the kernels.

In the result, weights are offsets into the prepared file and activations are offsets into a workspace.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx, nn

from unembed.backends.base import MAX_ROWS
from unembed.backends.cpu import layout, pack
from unembed.backends.cpu.quantize import Quantized
from unembed.checkpoint.spec import Rope
from unembed.model import leaves

_ACTIVATIONS = {"silu": layout.SILU, "gelu": layout.GELU, "gelu_tanh": layout.GELU_TANH, "relu": layout.RELU}
Quantizer = Callable[[leaves.Linear], Quantized]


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


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m).__module__ == leaves.__name__ or isinstance(m, nn.Identity)


class Lowering:
    """Lowers modules that share weights and a workspace. `write` stores bytes and returns their offset."""

    def __init__(self, write: Callable[[memoryview], int], lanes: int) -> None:
        self._write, self._lanes = write, lanes
        self._stored: dict[Tensor, int] = {}
        write(pack.pack_vector(torch.zeros(0)))  # so that no real weight has offset 0
        self._zeros: dict[int, Tensor] = {}
        self._buffers: list[Value] = []
        self.workspace_bytes = 0
        self.ropes: dict[Rope, tuple[int, list[float]]] = {}  # the column of its table, and its frequencies
        self._ops: list[dict[str, Any]] = []
        self._live: dict[Any, Value] = {}
        self._quantizer: Quantizer | None = None

    def program(self, module: nn.Module, width: int, quantizer: Quantizer | None = None) -> memoryview:
        """The first operation reads the module's input, of this width, and the last writes its result."""
        self._ops, self._live, self._quantizer = [], {}, quantizer
        graph = _Tracer().trace(module)
        last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
        for node in graph.nodes:
            if node.op == "placeholder" and node.name not in ("positions", "step"):
                self._live[node] = self._buffer(width)
            elif node.op in ("call_module", "call_function"):
                self._live[node] = self._node(module, node)
            self._live = {key: value for key, value in self._live.items() if last_use.get(key, node) is not node}
        records = np.zeros(len(self._ops), layout.OP)
        for record, fields in zip(records, self._ops, strict=True):
            for name, value in fields.items():
                record[name] = value.operand if isinstance(value, Value) else value
        return records.view(np.uint8).data

    def _buffer(self, width: int) -> Value:
        # Room to overrun by a vector, and an odd number of cache lines, so that rows don't evict each other.
        stride = layout.round_up(width, 32) + 48
        busy = {value.buffer for value in self._live.values()}
        for value in self._buffers:
            if value.stride == stride and value.buffer not in busy:
                return replace(value, width=width)
        self._buffers.append(Value(self.workspace_bytes, stride, width))
        self.workspace_bytes += 4 * stride * MAX_ROWS
        return self._buffers[-1]

    def _weights(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        if tensor not in self._stored:
            packed = pack.pack_vector(tensor) if tensor.dim() == 1 else pack.pack_floats(tensor, self._lanes)
            self._stored[tensor] = self._write(packed)
        return self._stored[tensor]

    def _emit(self, kind: int, x: Value, outputs: int, **fields: Any) -> Value:
        out = self._buffer(outputs)
        self._ops.append({"kind": kind, "x": x, "inputs": x.width, "out": out, "outputs": outputs, **fields})
        return out

    def _node(self, root: nn.Module, node: fx.Node) -> Value:
        args = [self._live[arg] for arg in node.args if isinstance(arg, fx.Node) and arg in self._live]
        if node.target is operator.add:
            return self._emit(layout.ADD, args[0], args[0].width, y=args[1])
        if node.target is operator.getitem:
            _, columns = cast(tuple[slice, slice], node.args[1])
            start, stop, _ = columns.indices(args[0].width)
            return replace(args[0], column=args[0].column + start, width=stop - start)
        leaf = root.get_submodule(str(node.target))
        if isinstance(leaf, leaves.Embedding):
            return self._embedding(leaf, by_position=not args)
        return self._leaf(leaf, *args)

    def _embedding(self, leaf: leaves.Embedding, by_position: bool) -> Value:
        width, table = leaf.weight.shape[1], self._weights(leaf.weight)
        fields = {"weight": table, "format": pack.FORMATS[leaf.weight.dtype], "scale": leaf.scale}
        return self._emit(layout.EMBED, Value(0, 0, width), width, index=int(by_position), **fields)

    def _leaf(self, leaf: nn.Module, x: Value, *more: Value) -> Value:
        match leaf:
            case nn.Identity():
                return x
            case leaves.Linear():
                return self._linear(leaf, x)
            case leaves.Norm():
                weights = {"weight": self._weights(leaf.weight), "bias": self._weights(leaf.bias)}
                return self._emit(layout.NORM, x, x.width, size=len(leaf.weight), scale=leaf.eps, **weights)
            case leaves.Activation():
                return self._emit(layout.ACTIVATE, x, x.width // (1 + leaf.gated), index=_ACTIVATIONS[leaf.name])
            case leaves.Rotary():
                used = sum(rope.dims for rope in self.ropes)
                column, _ = self.ropes.setdefault(leaf.rope, (used, leaf.frequencies.tolist()))
                return self._emit(layout.ROTATE, x, x.width, size=leaf.head_dim, span=leaf.rope.dims // 2, index=column)
            case leaves.Attention():
                k, v = more
                shared = {"inputs": k.width, "size": leaf.head_dim, "index": leaf.index}
                self._ops.append({"kind": layout.STORE, "x": k, "y": v, **shared})
                return self._emit(layout.ATTEND, x, x.width, span=leaf.layer.window, scale=leaf.layer.scale, **shared)
            case leaves.Tap():
                index = sum(op["kind"] == layout.TAP for op in self._ops)
                self._ops.append({"kind": layout.TAP, "x": x, "inputs": x.width, "index": index})
                return x
        raise NotImplementedError(f"No kernel for {type(leaf).__name__}")

    def _linear(self, leaf: leaves.Linear, x: Value) -> Value:
        outputs, inputs = leaf.weight.shape
        if self._quantizer is None:
            bias = self._zeros.setdefault(outputs, torch.zeros(outputs)) if leaf.bias is None else leaf.bias
            weights = {"bias": self._weights(bias), "weight": self._weights(leaf.weight)}
            return self._emit(layout.LINEAR, x, outputs, format=pack.FORMATS[leaf.weight.dtype], **weights)
        made = self._quantizer(leaf)
        shaping = {"weight": self._weights(made.gains), "bias": self._weights(made.means)}
        words = made.scales.shape[1] * layout.GROUP_WORDS
        rounded = self._live["rounded"] = self._emit(layout.QUANTIZE, x, words, format=made.bits, **shaping)
        weights = {
            "bias": self._weights(made.bias),
            "weight": self._write(pack.pack_integers(made.codes, made.scales, made.bits, self._lanes)),
        }
        return self._emit(layout.LINEAR, rounded, outputs, inputs=inputs, format=made.bits, **weights)
