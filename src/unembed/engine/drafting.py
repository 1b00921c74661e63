"""Lets the readings of a pass guess their next tokens, with draft passes that they share."""

from time import perf_counter

import numpy as np

from unembed.backends.base import Backend, Feed
from unembed.backends.logits import Logits
from unembed.engine.cost_model import SpeculationCostModel
from unembed.engine.sequence import SequenceState

MAX_SPECULATING_SEQUENCES = 8  # a pass over more is bound by arithmetic, which guesses only add to


def add_proposals(backend: Backend, readings: list[SequenceState], pace: SpeculationCostModel) -> None:
    """The draft model writes its rough keys and values after the exact ones, and they are then dropped."""
    exact = {reading: len(reading.sequence) for reading in readings}
    guessing = {reading: reading.request.guess(pace) for reading in readings if reading.request.guess}
    drafts: dict[SequenceState, Logits | None] = dict.fromkeys(guessing)
    pace.start_round()
    try:
        while True:
            began = perf_counter()
            feeds = {}
            for reading, logits in drafts.items():
                try:
                    guesses = guessing[reading].send(logits) if logits else next(guessing[reading])
                    unread = [reading.request.ids[-1], *guesses][len(reading.sequence) - exact[reading] :]
                    feeds[reading] = Feed(reading.sequence, unread)
                except StopIteration as end:
                    guesses = end.value
                reading.ids = reading.request.ids + guesses
            if not (feeds and pace.is_draft_worth):
                return
            backend.forward(list(feeds.values()), draft=True)
            hidden = np.array([reading.sequence.last_hidden for reading in feeds])
            drafts = dict(zip(feeds, backend.project(hidden, draft=True), strict=True))
            pace.drafted(perf_counter() - began)
    finally:
        for reading, length in exact.items():
            reading.sequence.truncate(length)
