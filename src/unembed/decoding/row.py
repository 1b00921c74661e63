"""One prompt being continued: everything about it but the running of the model."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from unembed.arrays import Floats, Mask
from unembed.backends.pages import Sequence
from unembed.decoding.distribution import Distribution
from unembed.decoding.events import FinishReason, Generation, Step, Timings, Token, Usage
from unembed.decoding.sampler import Sampler, Shaped
from unembed.decoding.settings import Settings
from unembed.errors import UnembedError
from unembed.text.prompts import Encoded
from unembed.text.stream import TextStream
from unembed.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from unembed.decoding.constraint import Constraint


@dataclass(eq=False)
class Row:
    prompt: Encoded
    settings: Settings
    seed: int
    tokenizer: Tokenizer
    context: int
    constraint: "Constraint | None" = None

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.ids)
        self.sequence = Sequence()
        self.records: list[Token] = []
        self.timings = Timings()
        self.error: UnembedError | None = None
        self.limit = min(len(self.tokens) + self.settings.max_tokens, self.context)
        self.finish_reason = self._limit_reached()
        self._sampler = Sampler(self.settings, self.tokenizer, len(self.tokens))
        self._stream, self._pieces = TextStream(self.settings.stop), list[str]()
        if self.is_over(self.tokens) and self.constraint:
            self.finish_reason = "stop"

    @property
    def done(self) -> bool:
        return bool(self.finish_reason or self.error)

    def _limit_reached(self) -> FinishReason | None:
        if len(self.tokens) < self.limit:
            return None
        return "length" if len(self.records) >= self.settings.max_tokens else "context"

    def _is_eos(self, token: int) -> bool:
        return token in self.tokenizer.eos_ids and not self.settings.ignore_eos

    def is_over(self, tokens: list[int]) -> bool:
        """Whether these tokens end the text, by EOS or by completing the constraint."""
        start = len(self.prompt.ids)
        if len(tokens) > start and self._is_eos(tokens[-1]):
            return True
        return self.constraint is not None and self.constraint.allowed(tokens[start:]) is None

    def _allowed(self, tokens: list[int]) -> Mask | None:
        if self.constraint:
            return self.constraint.allowed(tokens[len(self.prompt.ids) :])
        if not self.prompt.owes_space or len(tokens) > len(self.prompt.ids):
            return None
        allowed = np.zeros(self.tokenizer.size, bool)
        allowed[self.tokenizer.space_ids] = True
        return allowed

    def shape(self, logits: Floats, tokens: list[int]) -> Shaped:
        """What the token after `tokens` is drawn from. They are this row's, and perhaps some guesses."""
        return self._sampler.shape(logits, tokens, self._allowed(tokens))

    def advance(self, logits: Floats) -> Step:
        started = time.perf_counter()
        model, shaped = Distribution(logits, self.tokenizer), self.shape(logits, self.tokens)
        token, sample_logprob, _ = shaped.draw(self.seed, len(self.tokens))
        chosen, ends = model.candidate(token), self._is_eos(token)
        data = b"" if ends else chosen.bytes
        record = Token(
            token, chosen.token, data, chosen.logprob, model.top(self.settings.top), model.entropy, sample_logprob
        )
        if self.prompt.owes_space and not self.records:
            data = data[1:]
        self.tokens.append(token)
        self.records.append(record)

        reason = "eos" if ends else "stop" if self.is_over(self.tokens) else self._limit_reached()
        self._pieces.append(self._stream.push(data, final=reason is not None))
        self.finish_reason = "stop" if self._stream.stopped else reason
        self.spend(time.perf_counter() - started, on_prompt=len(self.records) == 1)
        return Step(record, self._pieces[-1], shaped, self.timings.tokens_per_second, self.done)

    def spend(self, seconds: float, on_prompt: bool) -> None:
        if on_prompt:
            self.timings.prompt_seconds += seconds
        else:
            self.timings.decode_seconds += seconds
            self.timings.tokens_per_second = (len(self.records) - 1) / self.timings.decode_seconds

    def result(self, model: str, quantize: str) -> Generation:
        if self.finish_reason is None:
            raise self.error or UnembedError("This generation has not finished.")
        return Generation(
            model=model,
            quantize=quantize,
            prompt=self.prompt.text,
            text="".join(self._pieces),
            seed=self.seed,
            finish_reason=self.finish_reason,
            tokens=self.records,
            usage=Usage(len(self.prompt.ids), len(self.records), len(self.tokens)),
            timings=self.timings,
            matched=self.finish_reason in ("eos", "stop") if self.settings.constrained else None,
        )
