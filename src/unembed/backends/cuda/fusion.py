"""Turns the decoder into a function that launches kernels, each of which does the work of a few layers.

Layers without a kernel of their own, such as embeddings and LayerNorm, run on torch. Sites are left out.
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
    """fx's own tracer would patch nn.Module for every thread, so trace by recording a weightless copy's calls."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def record(name: str, module: LeafModule, *arguments: Any) -> Any:
        if isinstance(module, Site) or (isinstance(module, Scale) and module.factor == 1 and not module.cap):
            return arguments[0]
        return tracer.create_proxy("call_module", name, arguments, {})

    twin = Decoder(decoder.spec)
    for name, module in twin.named_modules():
        if isinstance(module, LeafModule):
            module.forward = partial(record, name, module)
    graph.output(twin(*(fx.Proxy(graph.placeholder(name), tracer) for name in ("tokens", "positions", "batch"))).node)
    return graph


def _adapted_linear(module: Linear, x: Tensor, norm: Norm | None = None) -> Tensor:
    assert module.lora
    down, up = module.lora
    return linear(linear(x, down, norm=norm), up, residual=linear(x, module.weight, module.bias, norm))


def _linear(module: Linear, x: Tensor, **fused: Any) -> Tensor:
    return linear(x, module.weight, module.bias, **fused)


class FusedDecoder:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._graph = _trace(decoder)
        for node in list(self._graph.nodes):
            match self._module(node):
                case Linear() as module:
                    self._fuse_linear(node, module)
                case Attend() as module:
                    self._fuse_attention(node, module)
                case Convolve() as module:
                    self._replace(node, partial(convolve, module), *node.args)
                case DeltaRule() as module:
                    self._replace(node, partial(delta_rule, module), *node.args)
        self._graph.eliminate_dead_code(is_impure_node=lambda node: node.op in ("placeholder", "output"))
        self._interpreter = fx.Interpreter(decoder, graph=self._graph)
        self._interpreter.extra_traceback = False  # errors stay as they are raised

    def __call__(self, batch: Batch) -> Tensor:
        """Return the final hidden state of each row."""
        hidden: Tensor = self._interpreter.run(batch.tokens, batch.positions, batch)
        return hidden

    def _module(self, node: fx.Node | None) -> nn.Module | None:
        return self._decoder.get_submodule(str(node.target)) if node and node.op == "call_module" else None

    def _replace(self, node: fx.Node, function: partial[Tensor], *arguments: Any, **keywords: Any) -> None:
        with self._graph.inserting_after(node):
            fused = self._graph.create_node("call_function", function, arguments, keywords, function.func.__name__)
        node.replace_all_uses_with(fused)

    def _fuse_linear(self, node: fx.Node, module: Linear) -> None:
        [x] = node.all_input_nodes
        norm = self._module(x)
        if isinstance(norm, Norm) and norm.bias is None and len(norm.weight) == module.weight.shape[1]:
            [x] = x.all_input_nodes
        else:
            norm = None
        if module.lora:
            self._replace(node, partial(_adapted_linear, module, norm=norm), x)
            return
        user = next(iter(node.users)) if len(node.users) == 1 else None
        if user and isinstance(activation := self._module(user), Activation):
            self._replace(user, partial(_linear, module, norm=norm, activation=activation), x)
        elif user and user.target is operator.add and user.args[1] is node:
            self._replace(user, partial(_linear, module, norm=norm), x, residual=user.args[0])
        else:
            self._replace(node, partial(_linear, module, norm=norm), x)

    def _fuse_attention(self, node: fx.Node, module: Attend) -> None:
        arguments: tuple[Any, ...] = node.args
        q, k, v, _, batch = arguments
        rotary = self._module(q)
        if isinstance(rotary, Rotary) and not rotary.rope.query_beta:  # the kernel rotates queries and keys alike
            q, k = q.args[0], k and k.args[0]
        else:
            rotary = None
        self._replace(node, partial(attend, module, rotary), q, k, v, batch)
