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
_TEXT_PARTS = ("text", "input_text", "output_text")
_REQUEST_SETTINGS = [name for name in SETTINGS if name not in ("top", "chat", "system")]
_NO_EFFECT_ON_THE_ANSWER = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive"),
)
# Parameters that aren't implemented, with the values at which they have no effect and are accepted.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "suffix": [""],
    "best_of": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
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
    n: int
    stream: bool
    include_usage: bool
    echo: bool
    logprobs: int | None  # candidates for each token, if log-probabilities are wanted
    prompt_logprobs: int | None


def _flag(body: dict[str, Any], name: str) -> bool:
    value = body.pop(name, False)
    if not isinstance(value, bool):
        raise ApiError(f"`{name}` must be true or false.", name)
    return value


def _count(body: dict[str, Any], name: str, least: int, most: int) -> int | None:
    value: int | None = body.pop(name, None)
    if value is not None and (type(value) is not int or not least <= value <= most):
        raise ApiError(f"`{name}` must be a whole number from {least} to {most}.", name)
    return value


def _content(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ApiError("Only text is implemented as a part of a message's `content`.", "messages")
    return "\n".join(part["text"] for part in content)


def parse_messages(listed: object) -> list[dict[str, Any]]:
    if not isinstance(listed, list) or not listed or not all(isinstance(message, dict) for message in listed):
        raise ApiError("`messages` must be a list of objects with a `role` and a `content`.", "messages")
    messages = []
    for message in listed:
        role = "system" if message.get("role") == "developer" else message.get("role")
        if role not in ("system", "user", "assistant") or message.get("tool_calls") or message.get("function_call"):
            raise ApiError("Only system, user and assistant messages are implemented, and no `tools`.", "messages")
        messages.append(message | {"role": role, "content": _content(message.get("content"))})
    return messages


def _parse_prompts(prompt: object) -> list[Any]:
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if isinstance(prompt, list) and is_several else [prompt]
    for each in prompts:
        if not isinstance(each, str) and not (isinstance(each, list) and each and all(type(i) is int for i in each)):
            raise ApiError("`prompt` must be a string or a list of token ids, or a list of either.", "prompt")
    return prompts


def _parse_schema(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:  # as llama.cpp takes it
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ApiError("`response_format` must be text, json_object, or json_schema with a schema.", "response_format")


def _parse_settings(body: dict[str, Any]) -> dict[str, Any]:
    """Translate the body's remaining parameters into settings, and reject any that aren't implemented."""
    if "response_format" in body and (schema := _parse_schema(body.pop("response_format"))) is not None:
        body["json_schema"] = schema
    if body.get("reasoning_effort") == "none":
        del body["reasoning_effort"]
        body["think"] = False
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
    body = {name: value for name, value in request.items() if value is not None}
    prompts = [parse_messages(body.pop("messages", None))] if is_chat else _parse_prompts(body.pop("prompt", None))
    n = _count(body, "n", 1, MAX_SEQUENCES) or 1
    if n * len(prompts) > MAX_SEQUENCES:
        raise ApiError(f"A request can ask for {MAX_SEQUENCES} texts at most, counting `n` for each prompt.", "prompt")
    if body.get("best_of") == n:
        del body["best_of"]

    stream = _flag(body, "stream")
    stream_options = body.pop("stream_options", {})
    if not isinstance(stream_options, dict):
        raise ApiError("`stream_options` must be an object.", "stream_options")
    if is_chat:
        top = _count(body, "top_logprobs", 0, MAX_LOGPROBS)
        logprobs = top or 0 if _flag(body, "logprobs") else None
        if top and logprobs is None:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    else:
        if isinstance(body.get("logprobs"), bool):  # as some clients send to both routes
            body["logprobs"] = body.pop("top_logprobs", 0) if body["logprobs"] else None
        logprobs = _count(body, "logprobs", 0, MAX_LOGPROBS)
    prompt_logprobs = _count(body, "prompt_logprobs", 0, MAX_LOGPROBS)
    if stream and prompt_logprobs is not None:
        raise ApiError("`prompt_logprobs` doesn't go with `stream`. Use `echo` and `logprobs`.", "prompt_logprobs")
    echo = not is_chat and _flag(body, "echo")
    include_usage = stream_options.get("include_usage") is True
    return Parameters(
        is_chat, prompts, _parse_settings(body), n, stream, include_usage, echo, logprobs, prompt_logprobs
    )
