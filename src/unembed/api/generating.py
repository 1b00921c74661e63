"""The methods of a `Model` that generate text."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from unembed.api.keywords import GenerateKeywords, SamplingKeywords, expand_keywords
from unembed.decoding.context_shift import ContextShift
from unembed.decoding.distribution import Distribution
from unembed.decoding.stream import Stream
from unembed.engine.batch import run_in_order
from unembed.engine.requests import Work, next_logits
from unembed.errors import InputError, UnembedError
from unembed.loaded_model import LoadedModel
from unembed.prompts import Prompt
from unembed.results.generation import Generation
from unembed.settings.call import EXPLORING, SETTINGS, checked, overridden

if TYPE_CHECKING:
    from unembed.api.conversation import Conversation
    from unembed.batch.results import BatchResults
    from unembed.batch.rows import Row
    from unembed.decoding.tree import Tree


class GeneratingMethods(LoadedModel):
    @expand_keywords
    def generate(self, prompt: Prompt, *, sampling: bool = False, **settings: Unpack[GenerateKeywords]) -> Generation:
        """Continue a text, or answer chat messages. `sampling` samples even where the default would be greedy."""
        [request] = self.generation_requests(prompt, self.defaults.settings(checked(settings), sampling))
        return self.engine.run(request.generate())

    @expand_keywords
    def stream(self, prompt: Prompt, *, sampling: bool = False, **settings: Unpack[GenerateKeywords]) -> Stream:
        """Generate as `generate` does, but yield a Step for each token and then the Generation."""
        [request] = self.generation_requests(prompt, self.defaults.settings(checked(settings), sampling))
        processor = request.processor

        def without_interventions(generated: list[int]) -> Distribution:
            ids = ContextShift.of(processor, self.max_positions).window(processor.prompt.ids + generated)
            return Distribution(self.engine.run(next_logits(ids)), self.tokenizer)

        events = self.engine.stream(request.generate(streaming=True))
        return Stream(processor.prompt, events, without_interventions if processor.settings.interventions else None)

    @expand_keywords
    def samples(self, prompt: Prompt, count: int, **settings: Unpack[GenerateKeywords]) -> Iterator[Generation]:
        """Yield `count` sampled continuations of one prompt, with seeds that count up."""
        if not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"The count of samples must be a whole number, 1 or more, not {count!r}.")
        requests = self.generation_requests(prompt, self.defaults.settings(checked(settings), sampling=True), count)

        def results() -> Iterator[Generation]:
            for result in run_in_order(self.engine, (request.generate() for request in requests), ready=lambda: True):
                if isinstance(result, UnembedError):
                    raise result
                yield result

        return results()

    @expand_keywords
    def generate_batch(
        self,
        rows: "Iterable[Row]",
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Callable[[], bool] = lambda: True,
        **settings: Unpack[GenerateKeywords],
    ) -> "BatchResults[Generation]":
        """Yield a Generation for each row, in order, or the error of a row that fails. Row i uses seed + i.

        Args:
            rows: Each is a prompt, or a mapping with a prompt, settings of its own and any other keys. A pandas
                DataFrame is read as a table, and `to_pandas()` on the results gives one back.
            column: The key that holds each row's prompt.
            template: A prompt to fill in from each row, such as "Ticket: {body}".
            first_row: The number of the first row, when continuing an earlier batch.
            ready: A function that says whether the next row has arrived, so that slow input delays no finished result.
        """
        from unembed.batch.rows import ParsedRow, RowReader, run_rows

        reader = RowReader(SETTINGS, column, template, settings.get("choice"))
        given = checked(settings)
        shared = self.defaults.settings(given)
        first_seed = shared.seed_or_random()
        self.check_shared_settings(shared)

        def start(index: int, row: ParsedRow) -> Work[Generation]:
            own = checked(row.settings)
            chosen = self.defaults.settings(overridden(given, own)) if own else shared
            [request] = self.generation_requests(row.prompt, chosen, seed=own.get("seed", first_seed + index))
            return request.generate()

        return run_rows(rows, reader, start, partial(run_in_order, self.engine), first_row, ready)

    @expand_keywords
    def chat(
        self, session: str | os.PathLike[str] | None = None, **settings: Unpack[GenerateKeywords]
    ) -> "Conversation":
        """Start a conversation. If `session` names a file, continue from it and save each turn to it."""
        from unembed.api.conversation import Conversation

        return Conversation(self, None if session is None else Path(session), checked(settings))

    @expand_keywords
    def explore(self, prompt: Prompt, **settings: Unpack[SamplingKeywords]) -> "Tree":
        """Return the tree of a prompt's continuations, for one thread to walk a token at a time."""
        from unembed.decoding.tree import Tree

        processor = self.logits_processor(prompt, self.defaults.settings(checked(settings, EXPLORING), sampling=True))
        return Tree(self.engine, self.intervener, self.prompts, processor, processor.settings.seed_or_random())
