"""How likely the model finds given text, as work for the engine."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats, common_prefix_length
from unembed.backends.base import MAX_ROWS
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import (
    MAX_LOGIT_ROWS,
    Emit,
    ForwardRequest,
    Progress,
    Work,
    forward,
    forward_together,
    project,
)
from unembed.results.base import Origin
from unembed.results.candidates import Candidate
from unembed.results.scores import Choice, Ranking, Score, ScoredToken, perplexity, total_logprob
from unembed.scoring.passages import Passage
from unembed.scoring.windows import Windowing
from unembed.text.tokenizer import Tokenizer

type Observer = Callable[[int, Distribution], None]
_READS_AT_ONCE = 36
_REMEMBERED = 8192  # tokens
_MOST_CANDIDATES_REMEMBERED = 5


class _Stretch(NamedTuple):
    """At most a pass's worth of one passage's tokens."""

    request: ForwardRequest
    targets: list[int]  # the token that really follows each position that is read
    scored: list[ScoredToken]  # the passage's, to add to


class _Verdict(NamedTuple):
    logprob: float
    rank: int
    top: list[Candidate]


def _stretches(passage: Passage, windowing: Windowing, scored: list[ScoredToken]) -> Iterator[_Stretch]:
    # The many windows of a long text start like no other call, and would only push useful pages out.
    cacheable = len(passage.ids) <= 2 * windowing.size
    for ids, first_scored in windowing.windows(passage):
        for start in range(first_scored, len(ids), MAX_ROWS):
            targets = ids[start : start + MAX_ROWS]
            request = ForwardRequest(ids[: start + len(targets) - 1], wanted=len(targets), cacheable=cacheable)
            yield _Stretch(request, targets, scored)


def _groups(stretches: Iterator[_Stretch]) -> Iterator[list[_Stretch]]:
    """Stretches go together while they add at most a pass's worth of tokens to the first's, as choices do."""
    group: list[_Stretch] = []
    tokens = 0
    for stretch in stretches:
        ids, new = stretch.request.ids, len(stretch.targets)
        if group:
            new = max(new, len(ids) - common_prefix_length(group[0].request.ids, ids))
            if len(group) == _READS_AT_ONCE or tokens + new > MAX_ROWS:
                yield group
                group, tokens, new = [], 0, len(stretch.targets)
        group.append(stretch)
        tokens += new
    yield group


class Scorer:
    """One for a model. Its work only ever runs within the engine's steps, so it needs no lock."""

    def __init__(self, tokenizer: Tokenizer, origin: Origin) -> None:
        self._tokenizer = tokenizer
        self._origin = origin
        # The prefix cache spares a repeated text the blocks. This spares it the head and the softmax, a fifth of the
        # work: a token's log-probability and rank follow from the hidden state before it alone.
        self._remembered: OrderedDict[tuple[bytes, int, int], _Verdict] = OrderedDict()

    def score(
        self, passage: Passage, windowing: Windowing, top: int, progress: bool = False, observe: Observer | None = None
    ) -> Work[Score]:
        """`observe` is shown the distribution before each token, and the one after the last, each with its index."""
        extended = replace(passage, ids=[*passage.ids, 0]) if observe else passage
        [tokens] = yield from self._score_all([extended], windowing, top, progress, observe)
        del tokens[len(passage.ids) :]
        logprob = total_logprob(tokens)
        return Score(
            *self._origin,
            logprob=logprob,
            perplexity=perplexity(logprob, len(tokens)),
            bits_per_byte=-logprob / math.log(2) / passage.size,
            tokens=tokens,
            start_token=passage.start_token,
            window=windowing.size,
            stride=windowing.stride,
        )

    def rank(
        self, texts: Sequence[str], passages: list[Passage], windowing: Windowing, top: int, normalize: str | None
    ) -> Work[Ranking]:
        if len(passages) > 1 and windowing.holds(passages[0]):
            yield from forward(
                ForwardRequest(passages[0].context)
            )  # once, for every choice to find in the prefix cache
        scored = yield from self._score_all(passages, windowing, top, progress=False)
        choices = [Choice(text, total_logprob(tokens), 0.0, tokens) for text, tokens in zip(texts, scored, strict=True)]
        if normalize:
            for choice in choices:
                length = len(choice.tokens) if normalize == "tokens" else len(choice.text.encode())
                choice.normalized = choice.logprob / length
        best = max(choices, key=lambda choice: choice.merit)
        weights = [math.exp(choice.merit - best.merit) for choice in choices]
        total = sum(weights)
        for choice, weight in zip(choices, weights, strict=True):
            choice.prob = weight / total
        start_token = passages[0].start_token
        return Ranking(*self._origin, best.text, choices, start_token, windowing.size, windowing.stride, normalize)

    def _score_all(
        self, passages: list[Passage], windowing: Windowing, top: int, progress: bool, observe: Observer | None = None
    ) -> Work[list[list[ScoredToken]]]:
        scored: list[list[ScoredToken]] = [[] for _ in passages]
        pairs = zip(passages, scored, strict=True)
        done = 0
        total = sum(len(passage.ids) for passage in passages)
        for group in _groups(each for passage, tokens in pairs for each in _stretches(passage, windowing, tokens)):
            states = yield from forward_together([stretch.request for stretch in group])
            hidden = np.concatenate([each.hidden for each in states])
            targets = [token for stretch in group for token in stretch.targets]
            verdicts = iter((yield from self._judge(hidden, targets, top, observe, done)))
            for stretch in group:
                previous = stretch.request.ids[-stretch.request.wanted]
                for token in stretch.targets:
                    data = self._tokenizer.token_bytes.bytes_after(previous, token)
                    logprob, rank, candidates = next(verdicts)
                    name = self._tokenizer.piece(token).text
                    stretch.scored.append(ScoredToken(token, name, data, logprob, rank, list(map(copy, candidates))))
                    previous = token
            done += len(targets)
            if progress:
                yield Emit(Progress(done, total))
        return scored

    def _judge(
        self, hidden: Floats, targets: list[int], top: int, observe: Observer | None, first_index: int
    ) -> Work[list[_Verdict]]:
        """How each target fares after its hidden state. Equal states, as at a context's end, are projected once."""
        verdicts: dict[int, _Verdict] = {}
        rows_by_state: dict[bytes, list[int]] = {}
        for row, target in enumerate(targets):
            state = blake2b(hidden[row].tobytes(), digest_size=16).digest()
            if not observe and (known := self._remembered.get((state, target, top))):
                verdicts[row] = known
            else:
                rows_by_state.setdefault(state, []).append(row)

        digests = list(rows_by_state)
        for start in range(0, len(digests), MAX_LOGIT_ROWS):
            some = digests[start : start + MAX_LOGIT_ROWS]
            logits = yield from project(hidden[[rows_by_state[state][0] for state in some]])
            for state, state_logits in zip(some, logits, strict=True):
                distribution = Distribution(state_logits, self._tokenizer)
                for row in rows_by_state[state]:
                    target = targets[row]
                    verdict = _Verdict(distribution.logprob(target), distribution.rank(target), distribution.top(top))
                    verdicts[row] = verdict
                    if observe:
                        observe(first_index + row, distribution)
                    if top <= _MOST_CANDIDATES_REMEMBERED:
                        self._remembered[state, target, top] = verdict
            del logits, state_logits, distribution  # before the next ones are made
        while len(self._remembered) > _REMEMBERED:
            self._remembered.popitem(last=False)
        return [verdicts[row] for row in range(len(targets))]
