"""Measures how likely an answer is to start with a tool call, and with a call of each tool."""

import math
from itertools import batched

import numpy as np

from unembed.decoding.constraints.markers import TokenText, spell
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import MAX_LOGIT_ROWS, ForwardRequest, Work, forward, project
from unembed.errors import InputError
from unembed.loaded_model import LoadedModel
from unembed.prompts import EncodedPrompt
from unembed.results.tool_calls import CallChance, ToolChance
from unembed.settings.call import Settings


def _start_logprob(model: LoadedModel, prompt: EncodedPrompt, start: str, whole: str) -> Work[float]:
    """Return the log-probability of as many of the tokens of `whole` as it takes to cover its `start`."""
    tokenizer = model.tokenizer
    ids, text = spell(tokenizer, whole.encode()), TokenText(tokenizer)
    text.update(ids)
    ids = ids[: text.count(len(start.encode()))]
    if len(prompt.ids) + len(ids) - 1 > model.max_positions:
        raise InputError(f"The prompt and the start of a call exceed the context of {model.max_positions} tokens.")
    states = yield from forward(ForwardRequest(prompt.ids + ids[:-1], wanted=len(ids)))
    logprob = 0.0
    for rows in batched(range(len(ids)), MAX_LOGIT_ROWS, strict=False):
        logits = yield from project(states.hidden[list(rows)])
        logprob += sum(Distribution(each, tokenizer).logprob(ids[row]) for row, each in zip(rows, logits, strict=True))
    return logprob


def call_chance(model: LoadedModel, prompt: EncodedPrompt, settings: Settings) -> Work[CallChance | None]:
    """Return the model's own probabilities, or None if there are no tools or the prompt ends within the thinking."""
    syntax = prompt.answer_format.calls
    if syntax is None or prompt.answer_format.starts_in_thinking:
        return None
    names = [function["name"] for function in settings.call_rules.functions]
    tools = []
    for name in names:
        # The character after a name tells it from a longer one.
        texts = [
            (opening + name + syntax.after_name[:1], opening + name + syntax.after_name) for opening in syntax.openings
        ]
        logprob = yield from _any_start_logprob(model, prompt, texts)
        tools.append(ToolChance(name, logprob, math.exp(logprob)))
    triggers = syntax.triggers(names, is_constrained=False)
    logprob = yield from _any_start_logprob(model, prompt, list(triggers.items()))
    return CallChance(logprob, math.exp(logprob), sorted(tools, key=lambda tool: -tool.logprob))


def _any_start_logprob(model: LoadedModel, prompt: EncodedPrompt, texts: list[tuple[str, str]]) -> Work[float]:
    logprobs = []
    for start, whole in texts:
        logprobs.append((yield from _start_logprob(model, prompt, start, whole)))
    return float(np.logaddexp.reduce(logprobs))
