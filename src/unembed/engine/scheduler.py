"""The scheduler, which decides what each step of the engine computes.

Continuous batching: jobs join and leave between steps, and one forward pass mixes tokens from any of them.
Chunked prefill: decode tokens go first, and prompts are cut up to fit the rest of the pass.
Preemption: when memory is short, some jobs give up their KV cache and compute it again later.
"""

from collections import deque
from functools import cached_property
from typing import Any

from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS, Backend
from unembed.engine.job import Job
from unembed.engine.prefix_cache import PrefixCache
from unembed.engine.requests import MAX_LOGIT_ROWS, LogitsRequest
from unembed.engine.sequence import SequenceState
from unembed.errors import UnembedError

PREFILL_CHUNK = 72  # A pass takes no more prompt tokens than this while an urgent job waits for its next token.
MIN_SHARED_TOKENS = 4  # A prompt waits a step for the prefix cache if another is about to compute this many of its own.
_MAX_HEAD_ROWS = 2 * MAX_LOGIT_ROWS  # The output head computes this many rows at once, for all jobs together.


class Scheduler:
    """The queue of an engine's jobs. Other threads may append to `waiting`; everything else happens within a step."""

    def __init__(self, backend: Backend, cache: PrefixCache) -> None:
        self.waiting: deque[Job[Any]] = deque()
        self.running: list[Job[Any]] = []  # The oldest comes first.
        self._backend = backend
        self._cache = cache
        self._cache_needs_trimming = False
        # Shortest first keeps small calls quick, and oldest first keeps large ones from starving, so steps alternate.
        self._shortest_first = True

    @cached_property
    def max_kv_tokens(self) -> int:
        """The most KV-cache tokens that running jobs may hold, which is a third of the free memory."""
        return self._backend.free_memory() // 3 // self._backend.bytes_per_token

    def start_step(self) -> None:
        """Admit every waiting job."""
        self._shortest_first = not self._shortest_first
        while self.waiting:
            self.running.append(self.waiting.popleft())

    def retire_finished(self) -> None:
        """Remove the jobs that are done or cancelled, and leave their KV cache to the prefix cache."""
        for job in [job for job in self.running if job.done or job.cancelled]:
            for sequence in job.sequences:
                self.cache_prefix(sequence)
            self.running.remove(job)
            job.sequences = []
            if not job.done:
                job.fail(UnembedError("The call was cancelled."))

    def cache_prefix(self, sequence: SequenceState) -> None:
        if sequence.request.cacheable:
            self._cache.store(sequence.kv)
        self._cache_needs_trimming = True

    def preempt(self, job: Job[Any]) -> None:
        for sequence in job.sequences:
            sequence.reset()

    def preempt_all(self) -> None:
        """Discard the whole KV cache, which can't be trusted after a step was cut off at an unknown point."""
        self._cache.clear()
        for job in self.running:
            self.preempt(job)

    def schedule(self) -> tuple[list[Job[Any]], dict[SequenceState, int]]:
        """Return the jobs that may run in this step, and how many tokens of which sequences its forward pass takes."""
        jobs = self._fit_in_memory()
        batch: dict[SequenceState, int] = {}
        prefills = []
        budget = free_rows = MAX_ROWS
        for job in jobs:
            for sequence in job.sequences:
                if not sequence.uncomputed:
                    continue
                if not sequence.is_decoding:
                    prefills.append(sequence)
                elif sequence.uncomputed <= free_rows:
                    batch[sequence] = sequence.uncomputed
                    free_rows -= sequence.uncomputed
                    if job.urgent:
                        budget = PREFILL_CHUNK
        if prefills:
            self._share_decoded_tokens(list(batch), prefills)
            batch |= self._chunk_prefills(prefills, min(budget, free_rows))
        if self._cache_needs_trimming:  # This comes last, so that new sequences have taken the prefixes they can use.
            self._cache.trim(sequence.kv for job in self.running for sequence in job.sequences)
            self._cache_needs_trimming = False
        return jobs, batch

    def _fit_in_memory(self) -> list[Job[Any]]:
        """Preempt the jobs that don't fit, paused ones and then the newest, and return those that need a pass."""
        runnable = []
        held = 0
        # A pass holds two recurrent states for a sequence, the old and the new, which are counted here as tokens.
        state_tokens = 2 * self._backend.state_bytes // self._backend.bytes_per_token
        for job in sorted(self.running, key=lambda job: job.is_paused):
            is_first = not held
            # A job's sequences share most of their pages, so the longest stands for them all.
            held += max([len(sequence.ids) for sequence in job.sequences], default=0)
            held += state_tokens * len(job.sequences)
            if not is_first and held > self.max_kv_tokens:
                self.preempt(job)
            elif job.needs_forward and not job.is_paused:
                runnable.append(job)
        return runnable

    def _share_decoded_tokens(self, decoding: list[SequenceState], prefills: list[SequenceState]) -> None:
        """Cache a text that is still being generated if a new prompt is a start of it, as when a token is inspected."""
        prompts = [sequence.ids for sequence in prefills if not len(sequence.kv)]
        for sequence in decoding if prompts else ():
            tokens = sequence.kv.tokens
            # The last token is compared first, since many prompts may share a long start with it.
            ends = (ids for ids in prompts if len(ids) <= len(tokens) and ids[-1] == tokens[len(ids) - 1])
            if any(ids == tokens[: len(ids)] for ids in ends):
                self.cache_prefix(sequence)

    def _chunk_prefills(self, prefills: list[SequenceState], budget: int) -> dict[SequenceState, int]:
        """Share `budget` tokens among prompts, skipping whatever the prefix cache has or is about to have."""
        if self._shortest_first:
            prefills.sort(key=lambda sequence: sequence.uncomputed)
        chunks = {}
        scheduled_prefixes = set()
        for sequence in prefills:
            if not budget:
                break
            edits = sequence.request.edits
            if len(sequence.kv) < sequence.max_cached:
                sequence.reuse(self._cache.find(sequence.ids, sequence.max_cached, edits))
            end = len(sequence.kv) + MIN_SHARED_TOKENS
            prefix = edits, tuple(sequence.ids[:end])
            if not sequence.uncomputed or (prefix in scheduled_prefixes and end <= sequence.max_cached):
                continue
            if sequence.request.cacheable:
                scheduled_prefixes.add(prefix)
            chunks[sequence] = min(budget, sequence.uncomputed)
            budget -= chunks[sequence]
        return chunks

    def schedule_logits(self) -> dict[Job[Any], Floats]:
        """Return the jobs that share the next run of the output head, each with its hidden states."""
        waiting = [
            (job, job.request.hidden)
            for job in self.running
            if isinstance(job.request, LogitsRequest) and not job.done and not job.is_paused
        ]
        if self._shortest_first:
            waiting.sort(key=lambda pair: len(pair[1]))
        batch: dict[Job[Any], Floats] = {}
        rows = 0
        for job, hidden in waiting:
            rows += len(hidden)
            if batch and rows > _MAX_HEAD_ROWS:
                break
            batch[job] = hidden
        return batch
