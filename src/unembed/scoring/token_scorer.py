"""Computes the log-probability and rank of each token of some passages."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import copy
from hashlib import blake2b
from itertools import batched
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats, common_prefix_length
from unembed.backends.base import MAX_ROWS
from unembed.decoding.distribution import Distribution
from unembed.engine.requests import MAX_LOGIT_ROWS, Emit, ForwardRequest, Progress, Work, forward_together, project
from unembed.results.candidates import Candidate
from unembed.results.scores import ScoredToken
from unembed.scoring.passages import Passage
from unembed.scoring.windows import Windowing
from unembed.text.tokenizer import Tokenizer

type Observer = Callable[[int, Distribution], None]
_MAX_GROUP_REQUESTS = 36
_MEMO_TOKENS = 8192
_MEMO_MAX_TOP = 5  # scores that come with more candidates than this aren't kept


class _Chunk(NamedTuple):
    """A run of one passage's tokens that fits in a forward pass."""

    request: ForwardRequest
    targets: list[int]  # the token that comes after each requested position
    scored: list[ScoredToken]  # the passage's results, to be extended


class _TokenScore(NamedTuple):
    logprob: float
    rank: int
    top: list[Candidate]


def _chunks(passage: Passage, windowing: Windowing, scored: list[ScoredToken]) -> Iterator[_Chunk]:
    # No other call starts like the many windows of a long text, which would only evict useful prefixes.
    cacheable = len(passage.ids) <= 2 * windowing.size
    for ids, first_scored in windowing.windows(passage):
        for start in range(first_scored, len(ids), MAX_ROWS):
            targets = ids[start : start + MAX_ROWS]
            request = ForwardRequest(ids[: start + len(targets) - 1], wanted=len(targets), cacheable=cacheable)
            yield _Chunk(request, targets, scored)


def _groups(chunks: Iterator[_Chunk]) -> Iterator[list[_Chunk]]:
    """Group chunks, such as choices, that add at most one forward pass of tokens to the first one's prefix."""
    group: list[_Chunk] = []
    tokens = 0
    for chunk in chunks:
        ids, new = chunk.request.ids, len(chunk.targets)
        if group:
            new = max(new, len(ids) - common_prefix_length(group[0].request.ids, ids))
            if len(group) == _MAX_GROUP_REQUESTS or tokens + new > MAX_ROWS:
                yield group
                group, tokens, new = [], 0, len(chunk.targets)
        group.append(chunk)
        tokens += new
    yield group


class TokenScorer:
    """Scores tokens for one model. It runs only within the engine's steps, so it needs no lock."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The prefix cache saves a repeated text from running the blocks. This saves the output head and the softmax,
        # a fifth of the work. Its key is (a digest of the hidden state, the next token, the number of candidates).
        self._memo: OrderedDict[tuple[bytes, int, int], _TokenScore] = OrderedDict()

    def score(
        self, passages: list[Passage], windowing: Windowing, top: int, progress: bool, observe: Observer | None = None
    ) -> Work[list[list[ScoredToken]]]:
        """Score each passage's tokens. `observe` is given each token's index and the distribution that predicts it."""
        scored: list[list[ScoredToken]] = [[] for _ in passages]
        pairs = zip(passages, scored, strict=True)
        done = 0
        total = sum(len(passage.ids) for passage in passages)
        for group in _groups(each for passage, tokens in pairs for each in _chunks(passage, windowing, tokens)):
            states = yield from forward_together([chunk.request for chunk in group])
            hidden = np.concatenate([each.hidden for each in states])
            targets = [token for chunk in group for token in chunk.targets]
            scores = iter((yield from self._score_targets(hidden, targets, top, observe, done)))
            for chunk in group:
                previous = chunk.request.ids[-chunk.request.wanted]
                for token in chunk.targets:
                    data = self._tokenizer.token_bytes.bytes_after(previous, token)
                    logprob, rank, candidates = next(scores)
                    name = self._tokenizer.piece(token).text
                    chunk.scored.append(ScoredToken(token, name, data, logprob, rank, list(map(copy, candidates))))
                    previous = token
            done += len(targets)
            if progress:
                yield Emit(Progress(done, total))
        return scored

    def _score_targets(
        self, hidden: Floats, targets: list[int], top: int, observe: Observer | None, first_index: int
    ) -> Work[list[_TokenScore]]:
        """Score each target after its hidden state. Equal states, as at a shared context's end, are projected once."""
        scores: dict[int, _TokenScore] = {}
        rows_by_state: dict[bytes, list[int]] = {}
        for row, target in enumerate(targets):
            state = blake2b(hidden[row].tobytes(), digest_size=16).digest()
            if not observe and (known := self._memo.get((state, target, top))):
                scores[row] = known
            else:
                rows_by_state.setdefault(state, []).append(row)

        for states in batched(rows_by_state, MAX_LOGIT_ROWS, strict=False):
            logits = yield from project(hidden[[rows_by_state[state][0] for state in states]])
            for state, state_logits in zip(states, logits, strict=True):
                distribution = Distribution(state_logits, self._tokenizer)
                for row in rows_by_state[state]:
                    target = targets[row]
                    score = _TokenScore(distribution.logprob(target), distribution.rank(target), distribution.top(top))
                    scores[row] = score
                    if observe:
                        observe(first_index + row, distribution)
                    if top <= _MEMO_MAX_TOP:
                        self._memo[state, target, top] = score
            del logits, state_logits, distribution  # free these rows before the next are allocated
        while len(self._memo) > _MEMO_TOKENS:
            self._memo.popitem(last=False)
        return [scores[row] for row in range(len(targets))]
