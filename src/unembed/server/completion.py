"""A completion or chat request: its work for the engine, and its response from what that work produces."""

import json
import os
import threading
import time
from typing import Any

from starlette.requests import ClientDisconnect

from unembed.api.model import Model
from unembed.backends.edits import Edit
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.engine.interventions import edited, edits_for
from unembed.engine.requests import Emit, Work
from unembed.results.generation import Generation
from unembed.server.choices import ChatChoice, Json, ReadPrompt, TextChoice, prompt_logprobs
from unembed.server.driver import Written
from unembed.server.parameters import Parameters
from unembed.settings.call import SEEDS, UNFILTERED, overridden


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


class Completion:
    """Making one tokenises the prompts and compiles any constraint, which can take a while."""

    def __init__(
        self, model: Model, parameters: Parameters, defaults: dict[str, Any], client_gone: threading.Event
    ) -> None:
        self._model = model
        self._parameters = parameters
        given = overridden(defaults, parameters.settings) | {"top": parameters.logprobs or 0}
        if not parameters.is_chat:
            given["chat"] = False
        settings = model.defaults.settings(given, sampling=parameters.n > 1, usual=UNFILTERED)  # as OpenAI does
        # With nothing to write, a final space has no token to move to, and is read where it is.
        only_reads = settings.max_tokens == 0 and not parameters.is_chat
        encode = model.prompts.to_inspect if only_reads else model.prompts.to_continue

        self.works: list[Work[Generation]] = []
        self._choices: list[ChatChoice | TextChoice] = []
        self._prompt_tokens = 0
        for prompt in parameters.prompts:
            encoded = encode(prompt, settings)
            self._prompt_tokens += len(encoded.ids)
            edits = edits_for(settings, model.backend, len(encoded.ids))
            first_seed = settings.seed_or_random()
            for sample in range(parameters.n):
                if client_gone.is_set():
                    raise ClientDisconnect
                rules, index = LogitsProcessor(encoded, settings, model.tokenizer), len(self.works)
                self.works.append(self._work(rules, edits, (first_seed + sample) % SEEDS))
                self._choices.append(
                    ChatChoice(index, parameters, rules) if parameters.is_chat else TextChoice(index, parameters, rules)
                )
        self._prompts: dict[int, ReadPrompt] = {}
        self._results: dict[int, Generation] = {}
        prefix = "chatcmpl" if parameters.is_chat else "cmpl"
        kind = "text_completion"
        if parameters.is_chat:
            kind = "chat.completion.chunk" if parameters.stream else "chat.completion"
        self._envelope = {"id": f"{prefix}-{os.urandom(12).hex()}", "object": kind, "created": int(time.time())}
        self._envelope["model"] = model.name

    def _work(self, rules: LogitsProcessor, edits: tuple[Edit, ...], seed: int) -> Work[Generation]:
        model = self._model
        parameters = self._parameters
        counts = [parameters.prompt_logprobs, parameters.logprobs if parameters.echo else None]
        scored = []
        if wanted := [count for count in counts if count is not None]:
            scored = yield from edited(model.scoring.prompt_tokens(rules.prompt.ids, max(wanted)), edits)
        yield Emit(ReadPrompt(scored))
        return (yield from model.writing(rules, seed, parameters.stream))

    @property
    def is_finished(self) -> bool:
        return len(self._results) == len(self._choices)

    def take(self, index: int, item: object) -> Json | None:
        """Take in what a job produced, and return the chunk that a stream would send for it."""
        choice = self._choices[index]
        if isinstance(item, Written):
            return choice.chunk(item.token, item.text)
        if isinstance(item, ReadPrompt):
            self._prompts[index] = item
            return choice.first_chunk(item) if self._parameters.stream else None
        if isinstance(item, Exception):
            raise item
        assert isinstance(item, Generation)
        self._results[index] = item
        return choice.last_chunk(item)

    def _usage(self) -> Json:
        prompt, written = self._prompt_tokens, sum(len(result.tokens) for result in self._results.values())
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    def events(self, news: list[tuple[int, Any]]) -> str:
        """The part of the stream for this news."""
        usage: Json = {"usage": None} if self._parameters.include_usage else {}
        chunks = filter(None, (self.take(index, item) for index, item in news))
        text = "".join(event(self._envelope | {"choices": [chunk]} | usage) for chunk in chunks)
        if not self.is_finished:
            return text
        if self._parameters.include_usage:
            text += event(self._envelope | {"choices": [], "usage": self._usage()})
        return text + "data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = [choice.whole(self._prompts[i], self._results[i]) for i, choice in enumerate(self._choices)]
        body: Json = self._envelope | {"choices": choices, "usage": self._usage()}
        if self._parameters.is_chat and self._parameters.prompt_logprobs is not None:
            body["prompt_logprobs"] = prompt_logprobs(self._prompts[0].scored, self._parameters.prompt_logprobs)
        return body
