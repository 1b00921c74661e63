"""Validates a request's body, and translates its parameters into settings."""

import math
import sys
from dataclasses import dataclass
from typing import Any

from unembed.errors import InputError
from unembed.server.errors import ApiError
from unembed.settings.call import SEED_COUNT, SETTINGS, checked

MAX_SEQUENCES = 128  # in one request: its prompts times n
MAX_LOGPROBS = 20
_NEWER_MAX_TOKENS = ("max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict", "num_predict")
# Other servers' names for our settings, which are also accepted under their own.
_ALIASES = {
    **dict.fromkeys(_NEWER_MAX_TOKENS, "max_tokens"),
    "repetition_penalty": "repeat_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "stop_sequences": "stop",
    "random_seed": "seed",
    "chat_template_kwargs": "template_vars",
}
# The `think_tokens` that each `reasoning_effort` stands for.
_THINKING_BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": 8192}
_THINKING_BUDGETS |= dict.fromkeys(("xhigh", "max"), sys.maxsize)
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
# Measuring the means for `mean_from` is unbounded work that a client's leaving wouldn't cancel.
_REQUEST_SETTINGS = [name for name in SETTINGS if name not in ("mean_from", "top", "chat", "system")]
_NO_EFFECT_ON_THE_ANSWER = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive"),
    "max_tool_calls",  # This counts only hosted tools.
    "truncation",  # A prompt that is too long is refused either way.
)
# Parameters that aren't implemented, with the values at which they have no effect and are accepted.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "background": [False],
    "suffix": [""],
    "best_of": [1],
    "use_beam_search": [False],
    "verbosity": ["low", "medium", "high"],  # This is only a hint, and some clients always send it.
    # As clients of vLLM, llama.cpp and Text Generation Inference send them.
    **{name: [0] for name in ("min_tokens", "mirostat", "top_a", "dynatemp_range", "xtc_probability", "n_probs")},
    **{name: [1] for name in ("tfs_z", "length_penalty", "num_beams")},
    **{name: [True] for name in ("do_sample", "skip_special_tokens", "spaces_between_special_tokens")},
    **{name: [False] for name in ("echo", "early_stopping", "include_stop_str_in_output", "safe_prompt")},
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "stop_token_ids": [[]],
    "extra_body": [{}],
}


@dataclass
class Parameters:
    is_chat: bool
    prompts: list[Any]
    settings: dict[str, Any]  # checked
    stream: bool
    logprobs: int | None  # candidates for each token, if log-probabilities are wanted
    n: int = 1
    include_usage: bool = False
    echo: bool = False
    prompt_logprobs: int | None = None


def pop_flag(body: dict[str, Any], name: str) -> bool:
    value = body.pop(name, False)
    if not isinstance(value, bool):
        raise ApiError(f"`{name}` must be true or false.", name)
    return value


def pop_count(body: dict[str, Any], name: str, least: int, most: int) -> int | None:
    value: int | None = body.pop(name, None)
    if value is not None and (type(value) is not int or not least <= value <= most):
        raise ApiError(f"`{name}` must be a whole number from {least} to {most}.", name)
    return value


def pop_object(body: dict[str, Any], name: str) -> dict[str, Any]:
    value = body.pop(name, {})
    if not isinstance(value, dict):
        raise ApiError(f"`{name}` must be an object.", name)
    return without_nulls(value)


def without_nulls(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}


def joined_parts(content: object, param: str) -> object:
    """Join a list of text parts into one text, and return anything else unchanged."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ApiError("Only text is implemented as a part of a message's `content`.", param)
    return "\n".join(part["text"] for part in content)


def parse_messages(listed: object) -> list[dict[str, Any]]:
    if not isinstance(listed, list) or not listed or not all(isinstance(message, dict) for message in listed):
        raise ApiError("`messages` must be a list of objects with a `role` and a `content`.", "messages")
    messages = []
    for message in listed:
        role = "system" if message.get("role") == "developer" else message.get("role")
        if role not in ("system", "user", "assistant", "tool"):
            raise ApiError("A message's `role` must be system, developer, user, assistant or tool.", "messages")
        if message.get("function_call"):
            raise ApiError("`function_call` is not implemented. Use `tool_calls`.", "messages")
        messages.append(message | {"role": role, "content": joined_parts(message.get("content"), "messages")})
    return messages


def _parse_prompts(prompt: object) -> list[Any]:
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if isinstance(prompt, list) and is_several else [prompt]
    for each in prompts:
        if not isinstance(each, str) and not (isinstance(each, list) and each and all(type(i) is int for i in each)):
            raise ApiError("`prompt` must be a string or a list of token ids, or a list of either.", "prompt")
    return prompts


def format_settings(answer_format: object, param: str) -> dict[str, Any]:
    """Return the settings that give the answer this format, which the request has under the name `param`."""
    match answer_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:  # as in /v1/responses and llama.cpp
            return {"json_schema": schema}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise ApiError(f"`{param}` must be text, json_object, or json_schema with a schema.", param)


def thinking_budget(effort: object, param: str) -> int:
    if not isinstance(effort, str) or effort not in _THINKING_BUDGETS:
        raise ApiError(f"`{param}` must be one of {', '.join(_THINKING_BUDGETS)}.", param)
    return _THINKING_BUDGETS[effort]


def parse_settings(body: dict[str, Any]) -> dict[str, Any]:
    """Translate the body's remaining parameters into settings, and reject any that aren't implemented."""
    if "response_format" in body:
        body |= format_settings(body.pop("response_format"), "response_format")
    if "reasoning_effort" in body:
        body.setdefault("think_tokens", thinking_budget(body.pop("reasoning_effort"), "reasoning_effort"))
    if body.get("top_k") == -1:
        body["top_k"] = 0
    if type(body.get("seed")) is int and -SEED_COUNT < body["seed"] < 0:
        body["seed"] %= SEED_COUNT
    if body.get("top_p") == 0:  # OpenAI then keeps only the best token
        body["top_p"] = math.ulp(0)
    if body.get("do_sample") is False:
        body |= {"do_sample": True, "temperature": 0}
    if body.get("stop") == "" or isinstance(body.get("stop"), list):
        body["stop"] = [text for text in body["stop"] if text not in ("", None)]
    for name in ("max_tokens", *_NEWER_MAX_TOKENS):
        if body.get(name) == -1:  # how llama.cpp spells "no limit"
            body[name] = sys.maxsize
    if not body.keys().isdisjoint(_NEWER_MAX_TOKENS):
        body.pop("max_tokens", None)

    settings: dict[str, Any] = {}
    for name, value in body.items():
        ours = _ALIASES.get(name, name)
        if ours in _REQUEST_SETTINGS:
            try:
                settings |= checked({ours: value})
            except InputError as error:
                raise ApiError(str(error).replace(f"`{ours}`", f"`{name}`"), name) from error
        elif name not in _NO_EFFECT_ON_THE_ANSWER and value not in _NEUTRAL_VALUES.get(name, []):
            raise ApiError(f"`{name[:60]}` is not implemented, and ignoring it could change the answer.", name[:60])
    return settings


def parse_parameters(request: dict[str, Any], is_chat: bool) -> Parameters:
    body = without_nulls(request)
    if body.get("tools") and not is_chat:
        raise ApiError("`tools` are for a chat, so send them to /v1/chat/completions.", "tools")
    prompts = [parse_messages(body.pop("messages", None))] if is_chat else _parse_prompts(body.pop("prompt", None))
    n = pop_count(body, "n", 1, MAX_SEQUENCES) or 1
    if n * len(prompts) > MAX_SEQUENCES:
        raise ApiError(f"A request can ask for {MAX_SEQUENCES} texts at most, counting `n` for each prompt.", "prompt")
    if body.get("best_of") == n:
        del body["best_of"]

    stream = pop_flag(body, "stream")
    stream_options = pop_object(body, "stream_options")
    if is_chat:
        top = pop_count(body, "top_logprobs", 0, MAX_LOGPROBS)
        logprobs = top or 0 if pop_flag(body, "logprobs") else None
        if top and logprobs is None:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    else:
        if isinstance(body.get("logprobs"), bool):  # as some clients send to both routes
            body["logprobs"] = body.pop("top_logprobs", 0) if body["logprobs"] else None
        logprobs = pop_count(body, "logprobs", 0, MAX_LOGPROBS)
    prompt_logprobs = pop_count(body, "prompt_logprobs", 0, MAX_LOGPROBS)
    if stream and prompt_logprobs is not None:
        raise ApiError("`prompt_logprobs` doesn't go with `stream`. Use `echo` and `logprobs`.", "prompt_logprobs")
    echo = not is_chat and pop_flag(body, "echo")
    include_usage = stream_options.get("include_usage") is True
    return Parameters(is_chat, prompts, parse_settings(body), stream, logprobs, n, include_usage, echo, prompt_logprobs)
