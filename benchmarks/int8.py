"""Decoding with `quantize` int8, beside our own exact path."""

from collections import Counter
from functools import partial

from common import GPT2, MEDIUM, SMOL, alternate, report
from texts import OPENINGS

import unembed

TOKENS = 128


def _decode_seconds(model, text):
    return model.generate(text, seed=1, max_tokens=TOKENS + 1, ignore_eos=True).timings.decode_seconds


def int8_beside_exact():
    for name in (SMOL, MEDIUM, GPT2):
        models = {quantize: unembed.load(name, quantize=quantize) for quantize in ("int8", "none")}
        totals = Counter()
        for index, text in enumerate(OPENINGS):
            turns = {quantize: partial(_decode_seconds, model, text) for quantize, model in models.items()}
            totals.update(alternate(1, warm_up=index == 0, **turns))
        rates = {quantize: TOKENS * len(OPENINGS) / spent for quantize, spent in totals.items()}
        report("Decode, int8", name, rates["int8"], rates["none"], "tok/s", "≥ 1", "exact")
