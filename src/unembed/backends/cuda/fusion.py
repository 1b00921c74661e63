"""Turns the decoder into a function that launches kernels, each of which does the work of a few leaves.

Leaves without a kernel of their own, such as embeddings and LayerNorm, run on torch. Sites are left out.
"""

import operator
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from unembed.backends.cuda.batch import Batch
from unembed.backends.cuda.kernels.attention import attend
from unembed.backends.cuda.kernels.linear import linear
from unembed.backends.cuda.kernels.recurrence import convolve, delta_rule
from unembed.model.cached_layers import Attend, Convolve, DeltaRule
from unembed.model.decoder import Decoder
from unembed.model.layers import Activation, LeafModule, Linear, Norm, Rotary, Scale, Site


def _trace(decoder: Decoder) -> fx.Graph:
    """fx's own tracer would patch nn.Module for every thread, so a weightless twin records its leaves' calls."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def record(name: str, leaf: LeafModule, *arguments: Any) -> Any:
        if isinstance(leaf, Site) or (isinstance(leaf, Scale) and leaf.factor == 1 and not leaf.cap):
            return arguments[0]
        return tracer.create_proxy("call_module", name, arguments, {})

    twin = Decoder(decoder.spec)
    for name, leaf in twin.named_modules():
        if isinstance(leaf, LeafModule):
            leaf.forward = partial(record, name, leaf)
    graph.output(twin(*(fx.Proxy(graph.placeholder(name), tracer) for name in ("tokens", "positions", "batch"))).node)
    return graph


def _adapted_linear(leaf: Linear, x: Tensor, norm: Norm | None = None) -> Tensor:
    assert leaf.lora
    down, up = leaf.lora
    return linear(linear(x, down, norm=norm), up, residual=linear(x, leaf.weight, leaf.bias, norm))


def _linear(leaf: Linear, x: Tensor, **fused: Any) -> Tensor:
    return linear(x, leaf.weight, leaf.bias, **fused)


class FusedDecoder:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._graph = _trace(decoder)
        for node in list(self._graph.nodes):
            match self._leaf(node):
                case Linear() as leaf:
                    self._fuse_linear(node, leaf)
                case Attend() as leaf:
                    self._fuse_attention(node, leaf)
                case Convolve() as leaf:
                    self._replace(node, partial(convolve, leaf), *node.args)
                case DeltaRule() as leaf:
                    self._replace(node, partial(delta_rule, leaf), *node.args)
        self._graph.eliminate_dead_code(is_impure_node=lambda node: node.op in ("placeholder", "output"))
        self._interpreter = fx.Interpreter(decoder, graph=self._graph)
        self._interpreter.extra_traceback = False  # errors stay as they are raised

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden state of each row."""
        hidden: Tensor = self._interpreter.run(batch.tokens, batch.positions, batch)
        return hidden

    def _leaf(self, node: fx.Node | None) -> nn.Module | None:
        return self._decoder.get_submodule(str(node.target)) if node and node.op == "call_module" else None

    def _replace(self, node: fx.Node, function: partial[Tensor], *arguments: Any, **keywords: Any) -> None:
        with self._graph.inserting_after(node):
            fused = self._graph.create_node("call_function", function, arguments, keywords, function.func.__name__)
        node.replace_all_uses_with(fused)

    def _fuse_linear(self, node: fx.Node, leaf: Linear) -> None:
        [x] = node.all_input_nodes
        norm = self._leaf(x)
        if isinstance(norm, Norm) and norm.bias is None and len(norm.weight) == leaf.weight.shape[1]:
            [x] = x.all_input_nodes
        else:
            norm = None
        if leaf.lora:
            self._replace(node, partial(_adapted_linear, leaf, norm=norm), x)
            return
        user = next(iter(node.users)) if len(node.users) == 1 else None
        if user and isinstance(activation := self._leaf(user), Activation):
            self._replace(user, partial(_linear, leaf, norm=norm, activation=activation), x)
        elif user and user.target is operator.add and user.args[1] is node:
            self._replace(user, partial(_linear, leaf, norm=norm), x, residual=user.args[0])
        else:
            self._replace(node, partial(_linear, leaf, norm=norm), x)

    def _fuse_attention(self, node: fx.Node, leaf: Attend) -> None:
        arguments: tuple[Any, ...] = node.args
        q, k, v, _, batch = arguments
        rotary = self._leaf(q)
        if isinstance(rotary, Rotary):
            q, k = q.args[0], k and k.args[0]
        else:
            rotary = None
        self._replace(node, partial(attend, leaf, rotary), q, k, v, batch)
