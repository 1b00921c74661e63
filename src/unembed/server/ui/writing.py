"""The calls of the Writing view. The page keeps the tree of branches, and sends the ids of the one that it means."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate
from typing import Any

from unembed.api.model import Model
from unembed.chat.markup import nonce
from unembed.chat.messages import Message
from unembed.decoding.stream import Step
from unembed.errors import InputError
from unembed.prompts import EncodedPrompt
from unembed.results.generation import Generation
from unembed.server.ui.calls import Call
from unembed.server.ui.commands import can_be_typed, command_after, command_line, options_for
from unembed.server.ui.sampling import CONTROLS, generating_keywords, settings_of
from unembed.settings.call import Settings

_CANDIDATES = 10  # as many as an inspection has


def controls(call: Call) -> object:
    """Say what the controls start with, and whether there can be a chat."""
    settings = settings_of(call)
    sampling = {name: getattr(settings, name) for name in CONTROLS}
    return {"sampling": sampling, "can_chat": call.model.prompts.has_chat_template}


def ids_of(call: Call) -> list[int]:
    ids = call.get("ids", list)
    if not ids or any(type(token) is not int for token in ids):
        raise InputError("`ids` must be a list of token ids.")
    call.model.prompts.parse(ids, Settings())  # This rejects an id that the model doesn't have.
    return ids


def end_ids(call: Call) -> set[int]:
    """Return the tokens that end a text or, if the body's `chat` is true, an answer."""
    model = call.model
    return {*model.tokenizer.eos_ids, *(model.prompts.chat.template.end_ids if call.get("chat", bool, False) else ())}


def _record(model: Model, previous: int | None, token: int, logprob: float | None, ends: set[int]) -> dict[str, Any]:
    data = model.tokenizer.token_bytes.bytes_after(previous, token)
    name = model.tokenizer.piece(token).text
    return {"id": token, "token": name, "bytes": data, "logprob": logprob, "is_end": token in ends}


def _scored(call: Call, ids: list[int], start: int) -> list[dict[str, Any]]:
    """Describe the tokens from `start` on, each with its probability. Nothing predicts a text's very first."""
    model, ends, first = call.model, end_ids(call), max(start, 1)
    if len(ids) > model.max_positions:
        raise InputError(f"The model's context of {model.max_positions:,} tokens is full.")
    logprobs: list[float | None] = [None] * (first - start)
    if first < len(ids):
        score = model.score(ids[first:], context=ids[:first], window=model.max_positions, top=0, progress=call.progress)
        logprobs += [each.logprob for each in score.tokens]
    pairs = enumerate(logprobs, start)
    return [_record(model, ids[i - 1] if i else None, ids[i], logprob, ends) for i, logprob in pairs]


def score(call: Call) -> object:
    """Describe the body's `ids` from `start` on, for a branch of which a link has only the ids."""
    return {"tokens": _scored(call, ids_of(call), max(call.get("start", int), 0))}


def append(call: Call) -> object:
    """Describe the tokens of the body's `text`, when it follows its `ids`."""
    ids = ids_of(call)
    added = call.model.prompts.encode_continuation(EncodedPrompt("", ids, []), call.get("text", str))
    if not added:
        raise InputError("The text to add is empty.")
    return {"tokens": _scored(call, ids + added, len(ids))}


def _mark_markup(model: Model, tokens: list[dict[str, Any]], messages: Sequence[Message]) -> None:
    """Mark the tokens that the chat template wrote, which are what it also writes around any other messages."""
    slot = nonce()
    template = model.prompts.encode_for_generation([each | {"content": slot} for each in messages], Settings()).text
    data = b"".join(token["bytes"] for token in tokens)
    is_markup, end = bytearray(len(data)), 0
    for part in map(str.encode, template.removesuffix(" ").split(slot)):
        if (start := data.find(part, end)) >= 0:
            end = start + len(part)
            is_markup[start:end] = b"\1" * len(part)
    for token, end in zip(tokens, accumulate(len(token["bytes"]) for token in tokens), strict=True):
        token["is_markup"] = all(is_markup[end - len(token["bytes"]) : end])


def encode(call: Call) -> object:
    """Describe the tokens that the model reads for the body's `prompt`, which is a text or a list of messages."""
    prompt = call.model.prompts.encode_for_generation(call.body.get("prompt"), Settings())
    tokens = _scored(call, prompt.ids, 0)
    if prompt.is_chat:
        _mark_markup(call.model, tokens, prompt.messages)
    if prompt.added_bos or not prompt.text.strip(" "):
        tokens[0]["is_markup"] = True
    return {"tokens": tokens}


def _candidates(step: Step, ends: set[int]) -> list[dict[str, Any]]:
    """Describe a token's likeliest rivals and itself, so that a click can show them without waiting for the model."""
    sampling, records = step.drawn_from, []
    top = step.token.top_logprobs
    for each in top if any(each.id == step.token.id for each in top) else [*top, step.token]:
        record = {"id": each.id, "token": each.token, "bytes": each.bytes, "logprob": each.logprob}
        drawing = {"sample_prob": math.exp(sampling.logprob(each.id)), "cut_by": sampling.cut_by(each.id)}
        records.append(record | drawing | {"is_end": each.id in ends})
    return records


def write(call: Call) -> object:
    """Emit up to `count` tokens that follow the body's `ids`, and say why they ended."""
    model, ids, ends = call.model, ids_of(call), end_ids(call)
    keywords: dict[str, Any] = generating_keywords(call) | {"max_tokens": call.get("count", int), "top": _CANDIDATES}
    with closing(model.stream(ids, **keywords)) as stream:
        previous = ids[-1]
        while not isinstance(step := next(stream), Generation):
            record = _record(model, previous, step.token.id, step.token.logprob, ends)
            call.emit(record | {"candidates": _candidates(step, ends)})
            if (previous := step.token.id) in ends:
                return {"finish_reason": "eos"}
    return {"finish_reason": step.finish_reason}


def write_command(call: Call) -> object:
    """Give the command that writes what `write` does. `messages` is the conversation, if the ids are just that."""
    served, ids = call.served, ids_of(call)
    options = options_for(generating_keywords(call) | {"max_tokens": call.get("count", int)})
    if messages := call.get("messages", list, []):
        prompt = served.model.prompts.encode_for_generation(messages, Settings())
        texts = {each["role"]: each["content"] for each in prompt.messages}
        is_one_turn = [each["role"] for each in prompt.messages] in (["user"], ["system", "user"])
        if is_one_turn and prompt.ids == ids and not prompt.requires_space and all(map(can_be_typed, texts.values())):
            chat = ["--system", texts["system"]] if "system" in texts else ["--chat"]
            return {"command": command_line("generate", [served], *chat, *options, text=texts["user"])}
    return {"command": command_after("generate", served, ids, *options)}
