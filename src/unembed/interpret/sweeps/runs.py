"""Reruns of one prompt under further edits, which compute only what those edits can change.

An edit can't affect earlier blocks or earlier positions. So a rerun starts at the first block that its edits change,
from the residual stream of the base run, and at the first position that they change, from the base run's KV cache.
Reruns fill forward passes by themselves, so they go to the backend directly, one pass in each of the engine's steps.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS, Backend, Feed, Shortcut
from unembed.backends.edits import Edit
from unembed.backends.pages import PAGE_TOKENS, KVSequence
from unembed.engine.requests import Work, forward_together
from unembed.interventions.sites import layer_of, stream_sites

_MAX_RUNS = 36  # in one pass, since each needs a page of its own
type Edits = tuple[Edit, ...]


class Run(NamedTuple):
    hidden: Floats  # the final hidden state of the last position
    values: dict[str, Floats]  # the activations at some sites, with a row for every position


class _Start(NamedTuple):
    """Where a rerun first differs from the base run."""

    block: int
    position: int


def _finish(
    backend: Backend, sequences: list[KVSequence], ids: list[int], sites: Collection[str], shortcut: Shortcut | None
) -> Work[list[dict[str, list[Floats]]]]:
    """Run each sequence to the end of `ids`, and return the pieces of its new activations at `sites`."""
    pieces: list[dict[str, list[Floats]]] = [{site: [] for site in sites} for _ in sequences]
    while any(len(sequence) < len(ids) for sequence in sequences):
        feeds, rows, used = [], [], 0
        for sequence in sequences:
            tokens = ids[len(sequence) : len(sequence) + MAX_ROWS - used]
            feeds.append(Feed(sequence, tokens))
            rows.append(slice(used, used + len(tokens)))
            used += len(tokens)
        values = backend.forward([feed for feed in feeds if feed.tokens], sites, shortcut=shortcut)
        for own, own_rows in zip(pieces, rows, strict=True):
            for site in sites:
                own[site].append(values[site][own_rows])
        yield from forward_together([])  # This ends the step, so that other jobs and Ctrl-C get their turn.
    return pieces


class BaseRun:
    """A prompt's run under some edits, which reruns continue from. Make one with `BaseRun.of`."""

    def __init__(self, backend: Backend, sequence: KVSequence, values: dict[str, Floats]) -> None:
        self.edits = sequence.edits
        self.hidden = sequence.last_hidden
        self.values = values
        self._backend = backend
        self._sequence = sequence
        self._stream_sites = stream_sites(backend)
        # The last pass's sequences, cut back to their starts. Each has its own copy of a page, which is slow to make.
        self._spare: dict[int, list[KVSequence]] = defaultdict(list)
        spec = backend.spec
        # In Gemma 4, a block reads more than the residual stream: its own embedding, or an earlier block's keys.
        shares_keys = any(layer.source is not None for layer in spec.attentions.values())
        self._can_skip_blocks = not (spec.layer_input_width or shares_keys)
        for page in sequence.pages:
            page.freeze(PAGE_TOKENS)

    @classmethod
    def of(cls, backend: Backend, ids: list[int], edits: Edits, sites: Collection[str]) -> Work[BaseRun]:
        """Run a prompt. `sites` must have every site that a rerun will edit or read."""
        sequence = KVSequence(edits)
        [pieces] = yield from _finish(backend, [sequence], ids, {*sites, *stream_sites(backend)}, None)
        return cls(backend, sequence, {site: np.concatenate(rows) for site, rows in pieces.items()})

    def _start_of(self, edits: Edits) -> _Start | None:
        """Find where edits that overwrite first change anything, or return None if they write what is there."""
        blocks, positions = [], []
        for edit in edits:
            own = self.values[edit.site][edit.first_position :, edit.columns]
            changed = np.flatnonzero((own[: len(edit.values) if edit.values.ndim == 2 else None] != edit.values).any(1))
            if changed.size:
                is_stream = edit.site in self._stream_sites
                blocks.append(self._stream_sites.index(edit.site) if is_stream else layer_of(edit.site) or 0)
                positions.append(edit.first_position + int(changed[0]))
        if not blocks:
            return None
        # A recurrent state would have to be saved at each position, and can take as much memory as many pages.
        return _Start(min(blocks), 0 if self._backend.state_bytes else min(positions))

    def passes(self, variants: Sequence[Edits]) -> Iterator[list[int]]:
        """Yield the variants' indexes in groups that start at the same block and fill about one forward pass."""
        length = len(self._sequence)
        starts = [self._start_of(edits) or _Start(0, length) for edits in variants]
        order = sorted(range(len(starts)), key=lambda index: starts[index].block)
        for _, indexes in groupby(order, lambda index: starts[index].block):
            group: list[int] = []
            rows = 0
            for index in indexes:
                own_rows = length - starts[index].position
                if group and (rows + own_rows > MAX_ROWS or len(group) == _MAX_RUNS):
                    yield group
                    group, rows = [], 0
                group.append(index)
                rows += own_rows
            yield group
        self._spare.clear()

    def rerun(
        self, variants: Sequence[Edits], sites: Collection[str] = (), held: Collection[str] = ()
    ) -> Work[list[Run]]:
        """Run a group from `passes`. With `sites`, the runs stop once they have read those, and `hidden` is not set.

        The `held` sites are outputs of token mixers, which keep their base values whatever their inputs become.
        """
        order = list(self._backend.sites).index
        runs = [Run(self.hidden, {site: self.values[site] for site in sites})] * len(variants)
        starts = {index: start for index, edits in enumerate(variants) if (start := self._start_of(edits))}
        if not starts:
            return runs
        first_site = min((edit.site for index in starts for edit in variants[index]), key=order)
        reached = [site for site in sites if order(site) >= order(first_site)]
        if sites and not reached:
            return runs
        shortcut = None
        if self._can_skip_blocks:
            if first_site.endswith((".heads", ".attn")):
                held = [first_site, *held]
            shortcut = Shortcut(min(start.block for start in starts.values()), held)
            held = [self._stream_sites[shortcut.first_block], *held]
        edits = self.edits + tuple(Edit(site, self.values[site], overwrites=True) for site in held)
        sequences = [self._prefix(start.position, edits + variants[index]) for index, start in starts.items()]
        self._spare.clear()
        pieces = yield from _finish(self._backend, sequences, self._sequence.tokens, reached, shortcut)
        for (index, start), sequence, own in zip(starts.items(), sequences, pieces, strict=True):
            values = {site: np.concatenate([self.values[site][: start.position], *rows]) for site, rows in own.items()}
            runs[index] = Run(sequence.last_hidden.copy(), runs[index].values | values)
            sequence.truncate(start.position)
            self._spare[start.position].append(sequence)
        return runs

    def _prefix(self, length: int, edits: Edits) -> KVSequence:
        if self._spare[length]:
            sequence = self._spare[length].pop()
            sequence.edits = edits
            return sequence
        sequence = KVSequence(edits, list(self._sequence.tokens), list(self._sequence.pages))
        sequence.truncate(length)
        return sequence
