"""Runs a head's program, so that its logits and their summaries go straight into a new array."""

import ctypes

import numpy as np

from unembed.arrays import Array, Floats
from unembed.backends.cpu import layout
from unembed.backends.cpu.runtime import Program, ThreadPool, fields_of
from unembed.backends.logits import TOP_IDS, Logits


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
