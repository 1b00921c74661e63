"""The tree of a prompt's continuations, walked a token at a time."""

from dataclasses import dataclass, field
from numbers import Integral

from unembed.backends.edits import Edit
from unembed.decoding.distribution import Distribution
from unembed.decoding.logits_processor import LogitsProcessor
from unembed.decoding.predictions import Predictor
from unembed.decoding.sampler import SamplingDistribution
from unembed.engine.engine import Engine
from unembed.engine.interventions import edited, edits_for
from unembed.engine.requests import next_logits
from unembed.errors import InputError
from unembed.prompts import PromptEncoder
from unembed.results.candidates import Candidate, Prediction
from unembed.settings.call import SEEDS, Settings

_DISTRIBUTIONS_KEPT = 64


@dataclass(eq=False)
class Node:
    token: Candidate | None = None  # None at the root, which is the end of the prompt
    children: dict[int, Node] = field(default_factory=dict)  # the one visited last comes last


class Tree:
    """A walk, for one thread. The prefix cache keeps the ground it has covered."""

    def __init__(self, engine: Engine, prompts: PromptEncoder, rules: LogitsProcessor, seed: int) -> None:
        self._engine = engine
        self._prompts = prompts
        self._rules = rules
        self._seed = seed
        self.prompt = rules.prompt
        self.path = [Node()]
        self._edits = edits_for(rules.settings, engine.backend, len(self.prompt.ids))
        self._recent: dict[object, Distribution] = {}  # by the edits, and the tokens after the prompt
        self.shaped()

    @property
    def settings(self) -> Settings:
        return self._rules.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._edits = edits_for(settings, self._engine.backend, len(self.prompt.ids))
        self._rules = LogitsProcessor(self.prompt, settings, self._rules.tokenizer)

    @property
    def prompt_text(self) -> str:
        """Without a final space that the first token brings."""
        return self.prompt.text.removesuffix(" ") if self.prompt.hides_space else self.prompt.text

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
        return self.prompt.ids + [token.id for token in self.tokens]

    @property
    def distribution(self) -> Distribution:
        return self._distribution_after(self.ids, self._edits)

    def _distribution_after(self, ids: list[int], edits: tuple[Edit, ...]) -> Distribution:
        key = edits, tuple(ids[len(self.prompt.ids) :])
        if key not in self._recent:
            logits = self._engine.run(edited(next_logits(ids), edits))
            self._recent[key] = Distribution(logits, self._rules.tokenizer)
            if len(self._recent) > _DISTRIBUTIONS_KEPT:
                del self._recent[next(iter(self._recent))]
        return self._recent[key]

    def shaped(self) -> SamplingDistribution:
        """What the next token is drawn from."""
        return self._rules.shape(self.distribution.ranked, self.ids)

    def candidates(self, count: int) -> list[Prediction]:
        """The most likely tokens here, then others: taken from here, left by a constraint, or pushed out by edits."""
        shaped = self.shaped()
        before = self._distribution_after(self.ids, ()) if self._edits else None
        predictor = Predictor(self.distribution, shaped, before)
        top = predictor.top(count)
        others = {*self.path[-1].children, *(each.id for each in predictor.displaced(count))}
        if self._rules.constraint:
            others.update(shaped.ids[(-shaped.logprobs).argsort(kind="stable")[:count]].tolist())
        others -= {each.id for each in top}
        return top + sorted(map(predictor.of, others), key=lambda each: each.rank)

    @property
    def _is_full(self) -> bool:
        return len(self.ids) >= self._engine.backend.spec.max_positions

    def forward(self, token: int) -> None:
        spec = self._engine.backend.spec
        if self._is_full:
            raise InputError(f"The model's context of {spec.max_positions} tokens is full.")
        if not isinstance(token, Integral) or not 0 <= token < spec.vocab:
            raise InputError(f"No token has the id {token!r}.")
        if self._rules.constraint and self.shaped().cut_by(token) in ("constraint", "padding"):
            raise InputError(f"The constraint doesn't allow {self._rules.tokenizer.piece(token).text!r} here.")
        candidate = self.distribution.candidate(int(token))
        candidate.bytes = self._rules.tokenizer.token_bytes.bytes_after(self.ids[-1], candidate.id)
        siblings = self.path[-1].children
        siblings[candidate.id] = siblings.pop(candidate.id, Node(candidate))
        self.path.append(siblings[candidate.id])

    def peek(self, token: int) -> None:
        """Compute what follows a token now, so that a step to it needn't wait."""
        if not self._is_full:
            for edits in {self._edits, ()}:
                self._distribution_after([*self.ids, token], edits)

    def back(self) -> None:
        if len(self.path) > 1:
            self.path.pop()

    def switch_branch(self, by: int = 1) -> None:
        """At the nearest fork behind, move to another branch, and follow it to its end or its next fork."""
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
        """Draw a token and step to it. False if it ends the text."""
        shaped = self.shaped()
        if not len(shaped.ids):
            raise InputError("The constraint is complete, so nothing can follow.")
        self._seed = (self._seed + 1) % SEEDS  # so that drawing again from one place can differ
        self.forward(shaped.draw(self._seed, len(self.ids)).token)
        return not self._rules.is_over(self.ids)

    def write(self, text: str) -> None:
        for token in self._prompts.following(self.prompt, text, first=len(self.path) == 1):
            self.forward(token)
