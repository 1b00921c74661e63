"""The tree of a prompt's continuations, walked a token at a time."""

from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral

from unembed.backends.edits import Edit
from unembed.decoding.distribution import Distribution
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.predictions import Predictor
from unembed.decoding.sampler import SamplingDistribution
from unembed.engine.engine import Engine
from unembed.engine.requests import edited, next_logits
from unembed.errors import InputError
from unembed.interventions.intervener import Intervener
from unembed.prompts import PromptEncoder
from unembed.results.candidates import Candidate, Prediction
from unembed.settings.call import SEED_COUNT, Settings

_CACHED_DISTRIBUTIONS = 64


@dataclass(eq=False)
class Node:
    token: Candidate | None = None  # The root, which is the end of the prompt, has none.
    children: dict[int, Node] = field(default_factory=dict)  # They are in the order of their latest visits.


class Tree:
    """A walk through the continuations of a prompt, which remembers the branches it took. Use it from one thread."""

    def __init__(
        self, engine: Engine, intervener: Intervener, prompts: PromptEncoder, processor: LogitsProcessor, seed: int
    ) -> None:
        self._engine = engine
        self._intervener = intervener
        self._prompts = prompts
        self._processor = processor
        self._seed = seed
        self.prompt = processor.prompt
        self.path = [Node()]
        self._edits = intervener.edits(processor.settings, len(self.prompt.ids))

        @lru_cache(_CACHED_DISTRIBUTIONS)
        def distribution_after(ids: tuple[int, ...], edits: tuple[Edit, ...]) -> Distribution:
            return Distribution(engine.run(edited(next_logits(list(ids)), edits)), processor.tokenizer)

        self._distribution_after = distribution_after
        self.sampling_distribution()

    @property
    def settings(self) -> Settings:
        return self._processor.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        processor = LogitsProcessor(self.prompt, settings, self._processor.tokenizer)
        self._edits = self._intervener.edits(settings, len(self.prompt.ids))
        self._processor = processor  # This comes last, so that settings that are rejected change nothing.

    @property
    def prompt_text(self) -> str:
        """The prompt's text, without its final space if the first generated token supplies that."""
        return self.prompt.text.removesuffix(" ") if self.prompt.strips_space else self.prompt.text

    @property
    def tokens(self) -> list[Candidate]:
        return [node.token for node in self.path if node.token]

    @property
    def text(self) -> str:
        """The continuation chosen so far."""
        tokens = self.tokens
        if tokens and tokens[-1].id in self.prompt.end_ids:
            tokens.pop()
        return b"".join(token.bytes for token in tokens).decode(errors="replace")

    @property
    def ids(self) -> list[int]:
        """The token ids of the prompt and the continuation."""
        return self.prompt.ids + [token.id for token in self.tokens]

    @property
    def distribution(self) -> Distribution:
        """The model's distribution over the next token."""
        return self._distribution_after(tuple(self.ids), self._edits)

    def sampling_distribution(self) -> SamplingDistribution:
        """Return the distribution that the next token would be sampled from."""
        return self._processor.process(self.distribution.ranked, self.ids)

    def candidates(self, count: int) -> list[Prediction]:
        """Return the `count` likeliest next tokens, followed by any others that matter here.

        Those are tokens already taken from here, allowed by a constraint, or displaced by interventions.
        """
        sampling = self.sampling_distribution()
        before = self._distribution_after(tuple(self.ids), ()) if self._edits else None
        predictor = Predictor(self.distribution, sampling, before)
        top = predictor.top(count)
        others = {*self.path[-1].children, *(each.id for each in predictor.displaced(count))}
        if self._processor.constraint:
            others.update(sampling.ids[(-sampling.logprobs).argsort(kind="stable")[:count]].tolist())
        others -= {each.id for each in top}
        return top + sorted(map(predictor.of, others), key=lambda each: each.rank)

    @property
    def _is_full(self) -> bool:
        return len(self.ids) >= self._engine.backend.spec.max_positions

    def forward(self, token: int) -> None:
        """Append the token with this id."""
        spec = self._engine.backend.spec
        if self._is_full:
            raise InputError(f"The model's context of {spec.max_positions} tokens is full.")
        if not isinstance(token, Integral) or not 0 <= token < spec.vocab:
            raise InputError(f"No token has the id {token!r}.")
        if self._processor.constraint and self.sampling_distribution().cut_by(token) in ("constraint", "padding"):
            raise InputError(f"The constraint doesn't allow {self._processor.tokenizer.piece(token).text!r} here.")
        candidate = self.distribution.candidate(int(token))
        candidate.bytes = self._processor.tokenizer.token_bytes.bytes_after(self.ids[-1], candidate.id)
        siblings = self.path[-1].children
        siblings[candidate.id] = siblings.pop(candidate.id, Node(candidate))
        self.path.append(siblings[candidate.id])

    def peek(self, token: int) -> None:
        """Compute the distribution after a token ahead of time, so that a step to it needn't wait."""
        if not self._is_full:
            for edits in {self._edits, ()}:
                self._distribution_after((*self.ids, token), edits)

    def back(self) -> None:
        """Remove the last token of the continuation, if there is one."""
        if len(self.path) > 1:
            self.path.pop()

    def switch_branch(self, by: int = 1) -> None:
        """At the last fork, move `by` branches along, and follow that branch to its end or its next fork."""
        forks = [depth for depth, node in enumerate(self.path[:-1]) if len(node.children) > 1]
        if not forks:
            raise InputError("There is no other branch yet. Go back and take another token.")
        order = sorted(self.path[forks[-1]].children)
        here = self.tokens[forks[-1]].id
        del self.path[forks[-1] + 1 :]
        self.forward(order[(order.index(here) + by) % len(order)])
        while len(self.path[-1].children) == 1:
            self.path.extend(self.path[-1].children.values())

    def sample(self) -> bool:
        """Sample a token and append it. Return False if it ends the text."""
        sampling = self.sampling_distribution()
        if not len(sampling.ids):
            raise InputError("The constraint is complete, so nothing can follow.")
        self._seed = (self._seed + 1) % SEED_COUNT  # Sampling again at the same place may then give another token.
        self.forward(sampling.draw(self._seed, len(self.ids)).token)
        return not self._processor.is_over(self.ids)

    def write(self, text: str) -> None:
        """Append the tokens of a text."""
        for token in self._prompts.encode_continuation(self.prompt, text, first=len(self.path) == 1):
            self.forward(token)
