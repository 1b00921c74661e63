"""Decoding with `quantize` int8, beside our own exact path."""

from functools import partial

from common import GPT2, MEDIUM, SMOL, alternate, report
from texts import OPENINGS

import unembed

TOKENS = 128


def _tokens_per_second(model):
    results = [model.generate(text, seed=1, max_tokens=TOKENS + 1, ignore_eos=True) for text in OPENINGS]
    return TOKENS * len(results) / sum(result.timings.decode_seconds for result in results)


def int8_beside_exact():
    for name in (SMOL, MEDIUM, GPT2):
        models = {quantize: unembed.load(name, quantize=quantize) for quantize in ("int8", "none")}
        rates = alternate(3, **{quantize: partial(_tokens_per_second, model) for quantize, model in models.items()})
        report("Decode, int8", name, rates["int8"], rates["none"], "tok/s", "≥ 1", "exact")
