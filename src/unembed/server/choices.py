"""Formats one of a response's `choices` as OpenAI does, whole or as the chunks of a stream."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from unembed.decoding.logits_processor import LogitsProcessor
from unembed.results.candidates import Candidate
from unembed.results.generation import Generation, Token
from unembed.results.scores import ScoredToken
from unembed.results.tool_calls import ToolCallDelta
from unembed.server.engine_thread import TokenOutput
from unembed.server.parameters import Parameters

type Json = dict[str, Any]
_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length", "tool_calls": "tool_calls"}


class ScoredPrompt(NamedTuple):
    """The event that a job emits before its first generated token."""

    scored: list[ScoredToken]  # the prompt's tokens after the first, if their log-probabilities are wanted


def _chat_entry(candidate: Candidate) -> Json:
    return {"token": candidate.token, "logprob": candidate.logprob, "bytes": list(candidate.bytes)}


def logprob_entries(tokens: Iterable[Token]) -> list[Json]:
    """Format tokens' log-probabilities as the chat and Responses APIs both do."""
    return [_chat_entry(token) | {"top_logprobs": list(map(_chat_entry, token.top_logprobs))} for token in tokens]


def _call_delta(delta: ToolCallDelta) -> Json:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


def prompt_logprobs(scored: list[ScoredToken], top: int) -> list[Json | None]:
    """Format the prompt's log-probabilities as vLLM does."""

    def entries(token: ScoredToken) -> Json:
        ranked = [(token.rank, token), *enumerate(token.top_logprobs[:top], 1)]
        return {str(c.id): {"logprob": c.logprob, "rank": rank, "decoded_token": c.token} for rank, c in ranked}

    return [None, *map(entries, scored)]


class ContentTokens:
    """Holds each token of an answer back until its text appears, as that of a stop string or EOS token never does."""

    def __init__(self, strips_space: bool) -> None:
        self._hides_space = strips_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: deque[tuple[int, Token]] = deque()  # each with the character that it starts at
        self._decoded = 0  # characters that all the tokens decode to
        self._shown = 0
        self._has_call = False  # If so, all that is held belongs to a call, or to the marker before one.

    def push(self, tokens: Sequence[Token], text: str) -> list[Token]:
        """Take more tokens and the text that they add to the answer. Return the tokens that have now appeared."""
        for token in tokens:
            if token.part == "reasoning":  # No text comes before the thinking, so what is held was in its marker.
                self._held.clear()
                self._decoded = 0
                continue
            self._has_call |= token.part == "tool_call"
            if token.bytes:
                self._held.append((self._decoded, token))
            self._decoded += len(self._decoder.decode(token.bytes.removeprefix(b" " if self._hides_space else b"")))
            self._hides_space = False
        self._shown += len(text)
        shown = []
        while self._held and (self._has_call or self._held[0][0] < self._shown):
            shown.append(self._held.popleft()[1])
        return shown


class ChatChoice:
    def __init__(self, index: int, parameters: Parameters, processor: LogitsProcessor) -> None:
        self._index = index
        self._wants_logprobs = parameters.logprobs is not None
        self._content = ContentTokens(processor.strips_space)

    def _logprobs(self, tokens: Sequence[Token], text: str) -> Json | None:
        """List the tokens of the text and the calls. The reasoning's are apart, so that the answer's come first."""
        if not self._wants_logprobs:
            return None
        logprobs: Json = {"content": logprob_entries(self._content.push(tokens, text)), "refusal": None}
        if reasoning := [token for token in tokens if token.part == "reasoning"]:
            logprobs["reasoning_content"] = logprob_entries(reasoning)
        return logprobs

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

    def first_chunk(self, prompt: ScoredPrompt) -> Json | None:
        return self._chunk({"role": "assistant", "content": ""})

    def chunk(self, output: TokenOutput) -> Json:
        delta: Json = {"content": output.text} if output.text or not output.token.part else {}
        if output.reasoning:
            delta["reasoning_content"] = output.reasoning
        if output.tool_calls:
            delta["tool_calls"] = list(map(_call_delta, output.tool_calls))
        return self._chunk(delta, self._logprobs([output.token], output.text))

    def last_chunk(self, result: Generation) -> Json:
        return self._chunk({}, finish_reason=_FINISH_REASONS[result.finish_reason])

    def whole(self, prompt: ScoredPrompt, result: Generation) -> Json:
        content = None if result.tool_calls and not result.text else result.text
        return {
            "index": self._index,
            "message": result.message | {"content": content, "refusal": None},
            "logprobs": self._logprobs(result.tokens, result.text),
            "finish_reason": _FINISH_REASONS[result.finish_reason],
        }


class TextChoice:
    """A choice of /v1/completions. Offsets count characters from the start of the prompt, even if that isn't echoed."""

    def __init__(self, index: int, parameters: Parameters, processor: LogitsProcessor) -> None:
        self._index = index
        self._parameters = parameters
        self._processor = processor
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._prompt_text = processor.prompt.text
        self._prompt_offsets: list[int] = []
        if parameters.logprobs is not None:
            self._locate_prompt_tokens()

    def _advance(self, data: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(data))
        return max(0, start)

    def _locate_prompt_tokens(self) -> None:
        """Find each prompt token's offset. The tokens may start with BOS, or decode to normalized text."""
        prompt, token_bytes = self._processor.prompt, self._processor.tokenizer.token_bytes
        moved_space = " " if prompt.requires_space else ""
        decoded = token_bytes.bytes_of(prompt.ids).decode(errors="replace") + moved_space
        if not decoded.endswith(prompt.text):
            self._prompt_text = decoded
        self._offset = len(self._prompt_text) - len(decoded)
        pairs = zip([None, *prompt.ids], prompt.ids, strict=False)
        self._prompt_offsets = [self._advance(token_bytes.bytes_after(previous, token)) for previous, token in pairs]
        if self._processor.strips_space and not moved_space:
            self._offset -= 1

    def _logprobs(self, tokens: Sequence[Token | ScoredToken], offsets: list[int]) -> Json:
        top = self._parameters.logprobs
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{c.token: c.logprob for c in [*token.top_logprobs[:top], token]} for token in tokens],
            "text_offset": offsets,
        }

    def _choice(
        self, text: str, tokens: Sequence[Token], prompt: ScoredPrompt | None, result: Generation | None
    ) -> Json:
        logprobs = None
        if self._parameters.logprobs is not None:
            logprobs = self._logprobs(tokens, [self._advance(token.bytes) for token in tokens])
            if prompt:
                first = self._processor.tokenizer.piece(self._processor.prompt.ids[0]).text
                start: Json = {"tokens": [first], "token_logprobs": [None], "top_logprobs": [None], "text_offset": []}
                echoed = self._logprobs(prompt.scored, self._prompt_offsets)
                logprobs = {name: start[name] + echoed[name] + rest for name, rest in logprobs.items()}
        return {
            "index": self._index,
            "text": self._prompt_text + text if prompt else text,
            "logprobs": logprobs,
            "finish_reason": _FINISH_REASONS[result.finish_reason] if result else None,
        }

    def first_chunk(self, prompt: ScoredPrompt) -> Json | None:
        return self._choice("", [], prompt, None) if self._parameters.echo else None

    def chunk(self, output: TokenOutput) -> Json:
        return self._choice(output.text, [output.token], None, None)

    def last_chunk(self, result: Generation) -> Json:
        return self._choice("", [], None, result)

    def whole(self, prompt: ScoredPrompt, result: Generation) -> Json:
        choice = self._choice(result.text, result.tokens, prompt if self._parameters.echo else None, result)
        if self._parameters.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(prompt.scored, self._parameters.prompt_logprobs)
        return choice
