"""Continuing a prompt, as work for the engine."""

import sys

from unembed.backends.base import Backend
from unembed.backends.logits import Logits
from unembed.decoding.constraints.choices import ChoiceConstraint
from unembed.decoding.context_shift import ContextShift
from unembed.decoding.distribution import Distribution
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.sampler import SamplingDistribution
from unembed.decoding.speculative.proposer import Proposer
from unembed.decoding.stream import Step
from unembed.engine.engine import Clock
from unembed.engine.requests import Emit, ForwardRequest, Work, forward, project
from unembed.errors import UnembedError
from unembed.prompts import shown_prompt
from unembed.results.base import Origin
from unembed.results.generation import FinishReason, Generation, Timings, Token, Usage
from unembed.settings.call import PLAIN_MAX_TOKENS
from unembed.text.detokenizer import Detokenizer


class TextGenerator:
    """Writes one text."""

    def __init__(self, rules: LogitsProcessor, seed: int, max_positions: int, origin: Origin) -> None:
        self._rules = rules
        self._seed = seed
        self._origin = origin
        prompt = rules.prompt
        settings = rules.settings
        self._max_tokens = settings.max_tokens
        if self._max_tokens is None and not (prompt.is_chat or settings.choice):
            self._max_tokens = PLAIN_MAX_TOKENS
        self._max_positions = max_positions
        self._max_length = sys.maxsize if settings.slide else max_positions
        self._sliding = ContextShift.of(rules, max_positions)
        if self._max_tokens is not None:
            self._max_length = min(self._max_length, len(prompt.ids) + self._max_tokens)

        self._tokens = list(prompt.ids)
        self._records: list[Token] = []
        self._stream = Detokenizer(settings.stop)
        self._pieces: list[str] = []
        self._timings = Timings()
        self._finish_reason: FinishReason | None = "stop" if rules.is_over(self._tokens) else self._limit_reached()

    def work(self, clock: Clock, backend: Backend, streaming: bool) -> Work[Generation]:
        """With `streaming`, it emits a Step for each token."""
        self._clock = clock
        self._began = clock.now()
        self._streaming = streaming
        constraint = self._rules.constraint
        if self._finish_reason is None and self._rules.settings.takes_likeliest_choice:
            assert isinstance(constraint, ChoiceConstraint)
            choice = yield from constraint.likeliest(room=self._max_positions - len(self._tokens))
            yield from self._write_out(choice)
        else:
            yield from self._sample(backend)
        return self._result()

    def _sample(self, backend: Backend) -> Work[None]:
        speculator = Proposer(self._rules, self._seed, self._tokens, backend.has_draft)
        guess = speculator.guess if self._rules.settings.speculate and backend.is_batch_invariant else None
        while self._finish_reason is None:
            speculator.limit = min(self._max_length, self._sliding.next_move(len(self._tokens)) + 1)
            states = yield from forward(ForwardRequest(self._sliding.window(self._tokens), guess=guess))
            logits = yield from project(states.hidden)
            yield from self._accept(logits, states.guesses)
            del logits  # or every job of a batch would keep its own until the next were made

    def _accept(self, logits: list[Logits], guesses: list[int]) -> Work[None]:
        """A token from each row. The row after a guess counts only if the guess is the very token that was drawn."""
        self._timings.drafted += len(guesses)
        for row, guess in zip(logits, [*guesses, None], strict=True):
            # A Step holds its logits, and mustn't hold those of every job that shared the pass.
            distribution = Distribution(row.alone() if self._streaming else row, self._rules.tokenizer)
            step = self._draw_token(distribution, self._rules.shape(distribution.ranked, self._tokens))
            self._timings.accepted += step.token.id == guess
            if self._streaming:
                yield Emit(step)
            if self._finish_reason or step.token.id != guess:
                break

    def _write_out(self, choice: list[int]) -> Work[None]:
        """The search has left the hidden states along it in the prefix cache."""
        states = yield from forward(ForwardRequest(self._tokens + choice[:-1], wanted=len(choice)))
        cut_off = len(self._tokens) + len(choice) == self._max_positions  # it may be only the start of a choice
        for count, (token, hidden) in enumerate(zip(choice, states.hidden, strict=True), 1):
            [row] = yield from project(hidden[None])
            distribution = Distribution(row, self._rules.tokenizer)
            shaped = self._rules.shape(distribution.ranked, self._tokens).only(token)
            ends_choice = count == len(choice) and not cut_off
            step = self._draw_token(distribution, shaped, ends_choice)
            if self._streaming:
                yield Emit(step)
            if self._finish_reason:
                return

    def _limit_reached(self) -> FinishReason | None:
        if len(self._tokens) < self._max_length:
            return None
        return "length" if len(self._records) == self._max_tokens else "context"

    def _draw_token(self, distribution: Distribution, shaped: SamplingDistribution, ends_choice: bool = False) -> Step:
        rules = self._rules
        token, sample_logprob, _ = shaped.draw(self._seed, len(self._tokens))
        is_end = rules.is_end(token)
        data = b"" if is_end else rules.tokenizer.token_bytes.bytes_after(self._tokens[-1], token)
        top = distribution.top(rules.settings.top)
        name = rules.tokenizer.piece(token).text
        record = Token(token, name, data, distribution.logprob(token), top, distribution.entropy, sample_logprob)
        if rules.hides_space and not self._records:
            data = data.removeprefix(b" ")
        self._tokens.append(token)
        self._records.append(record)

        if is_end:
            self._finish_reason = "eos"
        elif ends_choice or rules.is_over(self._tokens):
            self._finish_reason = "stop"
        else:
            self._finish_reason = self._limit_reached()
        text = self._stream.push(data, final=self._finish_reason is not None)
        self._pieces.append(text)
        if self._stream.stopped:
            self._finish_reason = "stop"
        self._keep_time()
        return Step(record, text, shaped, self._timings.tokens_per_second, is_last=self._finish_reason is not None)

    def _keep_time(self) -> None:
        timings = self._timings
        seconds = self._clock.now() - self._began
        if len(self._records) == 1:
            timings.prompt_seconds = seconds
        else:
            timings.decode_seconds = seconds - timings.prompt_seconds
            timings.tokens_per_second = (len(self._records) - 1) / timings.decode_seconds

    def _result(self) -> Generation:
        assert self._finish_reason
        prompt = self._rules.prompt
        settings = self._rules.settings
        text = "".join(self._pieces)
        matched = self._finish_reason in ("eos", "stop") if settings.constraints else None
        if matched and settings.json_schema is not None:
            from unembed.decoding.constraints.schemas import repeated_key

            if (key := repeated_key(text)) is not None:
                raise UnembedError(f"The model wrote the key {key!r} twice. List the object's properties to stop that.")
        return Generation(
            model=self._origin.model,
            quantize=self._origin.quantize,
            prompt=prompt.text,
            text=text,
            seed=self._seed,
            finish_reason=self._finish_reason,
            tokens=self._records,
            usage=Usage(len(prompt.ids), len(self._records), len(self._tokens)),
            timings=self._timings,
            matched=matched,
            interventions=settings.interventions or None,
            is_answer=prompt.is_chat,
            is_choice=bool(settings.choice),
            sampler_steps=settings.sampler_steps,
            shown_prompt=shown_prompt(prompt, markup=False),
        )
