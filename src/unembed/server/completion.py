"""Turns a completion or chat request into work for the engine, and that work's output into the response."""

import json
import os
import threading
import time
from typing import Any

from unembed.api.model import Model
from unembed.engine.requests import Emit, Work, edited
from unembed.loaded_model import GenerationRequest
from unembed.results.generation import Generation
from unembed.server.choices import ChatChoice, Json, ScoredPrompt, TextChoice, prompt_logprobs
from unembed.server.engine_thread import TokenOutput
from unembed.server.errors import ApiError
from unembed.server.parameters import Parameters
from unembed.settings.call import UNFILTERED, overridden


def _sse_event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def generation_requests(
    model: Model, parameters: Parameters, defaults: dict[str, Any], client_gone: threading.Event
) -> list[GenerationRequest]:
    """Tokenize the prompts and compile any constraint. This can be slow, so it stops if the client goes."""
    given = overridden(defaults, parameters.settings) | {"top": parameters.logprobs or 0}
    if not parameters.is_chat:
        given |= {"chat": False, "tools": ()}  # A preset's tools are for chats.
    settings = model.defaults.settings(given, sampling=parameters.n > 1, fallback=UNFILTERED)  # as OpenAI does
    only_scores = settings.max_tokens == 0 and not parameters.is_chat
    requests = []
    for prompt in parameters.prompts:
        _check_connected(client_gone)
        for request in model.generation_requests(prompt, settings, parameters.n, verbatim=only_scores):
            _check_connected(client_gone)
            requests.append(request)
    return requests


def _check_connected(client_gone: threading.Event) -> None:
    if client_gone.is_set():
        raise ApiError("The client has gone.")


class Completion:
    """The reply to a request of /v1/completions or /v1/chat/completions, with a choice for each of the `requests`."""

    def __init__(self, model: Model, parameters: Parameters, requests: list[GenerationRequest]) -> None:
        self._parameters = parameters
        choice_type = ChatChoice if parameters.is_chat else TextChoice
        self.works = [self._work(model, request) for request in requests]
        self._choices = [choice_type(index, parameters, request.processor) for index, request in enumerate(requests)]
        self._prompt_tokens = sum(len(request.processor.prompt.ids) for request in requests[:: parameters.n])
        self._prompts: dict[int, ScoredPrompt] = {}
        self._results: dict[int, Generation] = {}
        prefix, kind = "cmpl", "text_completion"
        if parameters.is_chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if parameters.stream else "chat.completion"
        self._envelope = {"id": f"{prefix}-{os.urandom(12).hex()}", "object": kind, "created": int(time.time())}
        self._envelope["model"] = model.name

    def _work(self, model: Model, request: GenerationRequest) -> Work[Generation]:
        parameters = self._parameters
        counts = [parameters.prompt_logprobs, parameters.logprobs if parameters.echo else None]
        scored = []
        if wanted := [count for count in counts if count is not None]:
            scoring = model.scoring.prompt_tokens(request.processor.prompt.ids, max(wanted))
            scored = yield from edited(scoring, request.edits)
        yield Emit(ScoredPrompt(scored))
        return (yield from request.generate(parameters.stream))

    @property
    def is_finished(self) -> bool:
        return len(self._results) == len(self._choices)

    def take(self, index: int, item: object) -> Json | None:
        """Record an output of job `index`, and return the chunk that a stream would send for it."""
        choice = self._choices[index]
        if isinstance(item, TokenOutput):
            return choice.chunk(item)
        if isinstance(item, ScoredPrompt):
            self._prompts[index] = item
            return choice.first_chunk(item) if self._parameters.stream else None
        if isinstance(item, Exception):
            raise item
        assert isinstance(item, Generation)
        self._results[index] = item
        return choice.last_chunk(item)

    def _usage(self) -> Json:
        prompt, generated = self._prompt_tokens, sum(len(result.tokens) for result in self._results.values())
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        if reasoning := sum(result.usage.reasoning_tokens or 0 for result in self._results.values()):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def events(self, outputs: list[tuple[int, Any]]) -> str:
        """Return the server-sent events for these outputs."""
        usage: Json = {"usage": None} if self._parameters.include_usage else {}
        chunks = filter(None, (self.take(index, item) for index, item in outputs))
        text = "".join(_sse_event(self._envelope | {"choices": [chunk]} | usage) for chunk in chunks)
        if not self.is_finished:
            return text
        if self._parameters.include_usage:
            text += _sse_event(self._envelope | {"choices": [], "usage": self._usage()})
        return text + "data: [DONE]\n\n"

    def error_events(self, error: ApiError) -> str:
        return _sse_event(error.body)

    def whole(self) -> Json:
        choices = [choice.whole(self._prompts[i], self._results[i]) for i, choice in enumerate(self._choices)]
        body: Json = self._envelope | {"choices": choices, "usage": self._usage()}
        if self._parameters.is_chat and self._parameters.prompt_logprobs is not None:
            body["prompt_logprobs"] = prompt_logprobs(self._prompts[0].scored, self._parameters.prompt_logprobs)
        return body
