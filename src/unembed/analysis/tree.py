"""The tree of a prompt's continuations, walked a token at a time."""

from dataclasses import dataclass, field

from unembed.analysis.inspection import Prediction, predict, top_predictions
from unembed.arrays import Floats
from unembed.backends.base import Backend, Feed
from unembed.backends.pages import Sequence, common_length
from unembed.decoding.distribution import Candidate, Distribution
from unembed.decoding.sampler import Sampler, Shaped
from unembed.decoding.settings import Settings
from unembed.errors import InputError
from unembed.text.prompts import Encoded
from unembed.text.tokenizer import Tokenizer

_LOGITS_KEPT = 64


@dataclass(eq=False)
class Node:
    token: Candidate | None = None  # None at the root, which is the end of the prompt
    children: dict[int, "Node"] = field(default_factory=dict)  # the one visited last comes last
    peeked: dict[int, "Node"] = field(default_factory=dict)  # computed, but never visited
    hidden: Floats | None = None


class Tree:
    """Every node keeps its hidden state, so only a step onto new ground runs the decoder."""

    def __init__(self, backend: Backend, tokenizer: Tokenizer, prompt: Encoded, settings: Settings, seed: int) -> None:
        self._backend, self._tokenizer, self._seed = backend, tokenizer, seed
        self.prompt = Encoded(prompt.text[: len(prompt.text) - prompt.owes_space], prompt.ids)
        self.settings = settings
        self.path = [Node()]
        self._sequence = Sequence()
        self._recent: dict[Node, Distribution] = {}
        self._shaped()

    @property
    def tokens(self) -> list[Candidate]:
        return [node.token for node in self.path if node.token]

    @property
    def text(self) -> str:
        """The continuation chosen so far."""
        tokens = self.tokens
        if tokens and tokens[-1].id in self._tokenizer.eos_ids:
            tokens.pop()
        return b"".join(token.bytes for token in tokens).decode(errors="replace")

    @property
    def ids(self) -> list[int]:
        return self.prompt.ids + [token.id for token in self.tokens]

    @property
    def distribution(self) -> Distribution:
        node = self.path[-1]
        if node.hidden is None:
            ids = self.ids
            self._sequence.truncate(min(common_length(self._sequence.tokens, ids), len(ids) - 1))
            node.hidden = self._backend.forward([Feed(self._sequence, ids[len(self._sequence) :])])
        if node not in self._recent:
            if len(self._recent) == _LOGITS_KEPT:
                del self._recent[next(iter(self._recent))]
            self._recent[node] = Distribution(self._backend.project(node.hidden)[0], self._tokenizer)
        return self._recent[node]

    def _shaped(self) -> Shaped:
        return Sampler(self.settings, self._tokenizer, len(self.prompt.ids)).shape(self.distribution.logits, self.ids)

    def candidates(self, count: int) -> list[Prediction]:
        """The most likely tokens here, then any others that were taken from here before."""
        model, shaped = self.distribution, self._shaped()
        top = top_predictions(model, count, shaped)
        others = self.path[-1].children.keys() - {found.id for found in top}
        return top + sorted((predict(model, model.candidate(i), shaped) for i in others), key=lambda found: found.rank)

    def forward(self, token: int) -> None:
        if len(self.ids) >= self._backend.spec.context:
            raise InputError(f"The model's context of {self._backend.spec.context} tokens is full.")
        if not 0 <= token < self._backend.spec.vocab:
            raise InputError(f"No token has the id {token}.")
        child, parent = self._child(token), self.path[-1]
        for nodes in (parent.children, parent.peeked):
            if token in nodes:
                del nodes[token]
        parent.children[token] = child
        self.path.append(child)

    def _child(self, token: int) -> Node:
        parent = self.path[-1]
        return parent.children.get(token) or parent.peeked.setdefault(token, Node(self.distribution.candidate(token)))

    def peek(self, token: int) -> None:
        """Compute what follows a token now, so that a step to it needn't wait."""
        if len(self.ids) < self._backend.spec.context:
            self.path.append(self._child(token))
            try:
                _ = self.distribution
            finally:
                self.path.pop()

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
            self.forward(*self.path[-1].children)

    def sample(self) -> bool:
        """Draw a token and step to it. False if it ends the text."""
        self._seed = (self._seed + 1) % 2**64  # so that drawing again from one place can differ
        token, _, _ = self._shaped().draw(self._seed, len(self.ids))
        self.forward(token)
        return token not in self._tokenizer.eos_ids

    def write(self, text: str) -> None:
        for token in self._tokenizer.encode_continuation(text):
            self.forward(token)
