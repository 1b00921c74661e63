"""The decode loop, which continues one prompt as work for the engine."""

import sys

from unembed.backends.logits import Logits
from unembed.decoding.answer import Answer
from unembed.decoding.constraints.base import accepts
from unembed.decoding.context_shift import ContextShift
from unembed.decoding.distribution import Distribution
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.speculative.proposer import Proposer
from unembed.decoding.speculative.speculator import SpeculativeRequest, Speculator
from unembed.decoding.stream import Step
from unembed.engine.engine import Clock
from unembed.engine.requests import Emit, ForwardRequest, Work, forward, project
from unembed.prompts import render_prompt
from unembed.results.base import Origin
from unembed.results.generation import FinishReason, Generation, Timings, Token, Usage
from unembed.settings.call import PLAIN_MAX_TOKENS


class TextGenerator:
    """Generate one text from the processor's prompt and settings, in a context of `max_positions` tokens."""

    def __init__(self, processor: LogitsProcessor, seed: int, max_positions: int, origin: Origin) -> None:
        self._processor = processor
        self._seed = seed
        self._origin = origin
        prompt, settings = processor.prompt, processor.settings
        self._max_tokens = settings.max_tokens
        if self._max_tokens is None and not (prompt.is_chat or settings.choice):
            self._max_tokens = PLAIN_MAX_TOKENS
        self._context = ContextShift.of(processor, max_positions)
        self._max_length = sys.maxsize if settings.slide else max_positions
        if self._max_tokens is not None:
            self._max_length = min(self._max_length, len(prompt.ids) + self._max_tokens)

        self._ids = list(prompt.ids)
        self._generated: list[Token] = []
        self._answer = Answer(prompt, settings, seed)
        self._takes_likeliest_choice = settings.takes_likeliest_choice
        self._timings = Timings()
        self._finish_reason: FinishReason | None = "stop" if processor.is_over(self._ids) else self._limit_reached()

    def work(self, clock: Clock, speculator: Speculator | None, streaming: bool) -> Work[Generation]:
        """Return the engine's work for this text. With `streaming`, the work emits a Step for each token."""
        self._clock = clock
        self._began = clock.now()
        self._streaming = streaming
        has_only_choices = self._processor.constraint is self._processor.text_constraint
        if self._takes_likeliest_choice and has_only_choices and not self._finish_reason:
            yield from self._generate_likeliest_choice()
        yield from self._decode(speculator)
        return self._result()

    def _decode(self, speculator: Speculator | None) -> Work[None]:
        proposer = Proposer(self._processor, self._seed, self._ids, speculator.draft if speculator else None)
        while self._finish_reason is None:
            ids = self._context.window(self._ids)
            if speculator:
                max_length = min(self._max_length, self._context.next_shift(len(self._ids)) + 1)
                result = yield from forward(
                    SpeculativeRequest(ids, hook=speculator, proposer=proposer, max_length=max_length)
                )
            else:
                result = yield from forward(ForwardRequest(ids))
            yield from self._verify((yield from project(result.hidden)), result.proposed)

    def _verify(self, logits: list[Logits], proposed: list[tuple[int, ...]]) -> Work[None]:
        """Sample tokens for as long as they were proposed, so that there is a row of logits to follow them."""
        self._timings.drafted += max(map(len, proposed), default=0)  # which leaves out branches
        logits_after = dict(zip([(), *proposed], logits, strict=True))
        sampled: tuple[int, ...] = ()
        while sampled in logits_after and not self._finish_reason:
            row = logits_after[sampled]
            if self._takes_likeliest_choice and self._starts_choice(row):
                yield from self._generate_likeliest_choice()
                break
            # A Step keeps its logits alive, and mustn't keep those of every job that shared the forward pass.
            step = self._sample(row.copy() if self._streaming else row)
            sampled += (step.token.id,)
            self._timings.accepted += sampled in logits_after
            if self._streaming:
                yield Emit(step)

    def _starts_choice(self, logits: Logits) -> bool:
        """Return whether a choice starts here, as opposed to thinking or a tool call."""
        processor, choices = self._processor, self._processor.text_constraint
        if not (choices and processor.is_at_answer(self._ids)):
            return False
        sampling = processor.process(Distribution(logits, processor.tokenizer).ranked, self._ids)
        return accepts(choices, [sampling.draw(self._seed, len(self._ids)).token])

    def _generate_likeliest_choice(self) -> Work[None]:
        from unembed.decoding.constraints.choices import ChoiceConstraint

        constraint = self._processor.text_constraint
        assert isinstance(constraint, ChoiceConstraint)
        room = self._context.size - len(self._ids)
        choice = yield from constraint.likeliest(self._ids, room)
        # The search has left these hidden states in the prefix cache.
        result = yield from forward(ForwardRequest(self._ids + choice[:-1], wanted=len(choice)))
        for count, (token, hidden) in enumerate(zip(choice, result.hidden, strict=True), 1):
            [row] = yield from project(hidden[None])
            # Tokens that fill the context may be only the start of a choice.
            step = self._sample(row, forced=token, ends_choice=count == len(choice) != room)
            if self._streaming:
                yield Emit(step)
            if self._finish_reason:
                return

    def _limit_reached(self) -> FinishReason | None:
        if len(self._ids) < self._max_length:
            return None
        return "length" if len(self._generated) == self._max_tokens else "context"

    def _sample(self, logits: Logits, forced: int | None = None, ends_choice: bool = False) -> Step:
        """Sample the next token, or take the `forced` one, and append it to the text."""
        processor, tokenizer = self._processor, self._processor.tokenizer
        distribution = Distribution(logits, tokenizer)
        sampling = processor.process(distribution.ranked, self._ids)
        if forced is not None:
            sampling = sampling.only(forced)
        token, sample_logprob, *_ = sampling.draw(self._seed, len(self._ids))
        is_end = processor.is_end(token)
        data = b"" if is_end else tokenizer.token_bytes.bytes_after(self._ids[-1], token)
        top = distribution.top(processor.settings.top)
        name = tokenizer.piece(token).text
        record = Token(token, name, data, distribution.logprob(token), top, distribution.entropy, sample_logprob)
        if processor.strips_space and not self._generated:
            data = data.removeprefix(b" ")
        self._ids.append(token)
        self._generated.append(record)

        if is_end:
            self._finish_reason = "eos"
        elif ends_choice or processor.is_over(self._ids):
            self._finish_reason = "stop"
        else:
            self._finish_reason = self._limit_reached()
        delta = self._answer.push(record, data, final=self._finish_reason is not None)
        if self._answer.is_stopped:
            self._finish_reason = "stop"
        elif self._finish_reason in ("eos", "stop") and self._answer.tool_calls:
            self._finish_reason = "tool_calls"
        self._update_timings()
        speed, is_last = self._timings.tokens_per_second, self._finish_reason is not None
        return Step(record, delta.text, sampling, speed, is_last, delta.reasoning, delta.tool_calls)

    def _update_timings(self) -> None:
        timings = self._timings
        seconds = self._clock.now() - self._began
        if len(self._generated) == 1:
            timings.prompt_seconds = seconds
        else:
            timings.decode_seconds = seconds - timings.prompt_seconds
            timings.tokens_per_second = (len(self._generated) - 1) / timings.decode_seconds

    def _result(self) -> Generation:
        assert self._finish_reason
        prompt, settings = self._processor.prompt, self._processor.settings
        text = self._answer.text
        has_constrained_text = settings.constraints and self._finish_reason != "tool_calls"
        matched = self._finish_reason in ("eos", "stop") if has_constrained_text else None
        reasoning_tokens = sum(token.part == "reasoning" for token in self._generated) or None
        if matched and settings.json_schema is not None:
            from unembed.decoding.constraints.schemas import reject_repeated_keys

            reject_repeated_keys(text)
        return Generation(
            model=self._origin.model,
            quantize=self._origin.quantize,
            prompt=prompt.text,
            text=text,
            seed=self._seed,
            finish_reason=self._finish_reason,
            tokens=self._generated,
            usage=Usage(len(prompt.ids), len(self._generated), len(self._ids), reasoning_tokens),
            timings=self._timings,
            reasoning=self._answer.reasoning,
            tool_calls=self._answer.tool_calls,
            matched=matched,
            interventions=settings.interventions or None,
            is_answer=prompt.is_chat,
            is_choice=bool(settings.choice),
            sampler_steps=settings.sampler_steps,
            display_prompt=render_prompt(prompt, markup=False),
        )
