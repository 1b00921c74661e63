"""Runs jobs on a back end, so that they share its passes and whatever their ids have in common."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np

from unembed.arrays import Floats
from unembed.backends.base import MAX_ROWS, Backend, Feed
from unembed.engine.cost_model import SpeculationCostModel
from unembed.engine.drafting import MAX_SPECULATING_SEQUENCES, add_proposals
from unembed.engine.job import Job, JobStream
from unembed.engine.prefix_cache import TOKENS_PER_STATE, PrefixCache
from unembed.engine.requests import MAX_LOGIT_ROWS, ForwardRequest, LogitsRequest, Progress, Work
from unembed.engine.scheduler import schedule
from unembed.engine.sequence import SequenceState
from unembed.engine.step_lock import StepLock
from unembed.errors import InputError, NotFinite, UnembedError

CACHED_TOKENS = 8192  # by default, unless they would take more than CACHED_BYTES
CACHED_BYTES = 10**9
_HEAD_ROWS = 2 * MAX_LOGIT_ROWS  # made at once, for all jobs together


class Engine:
    """It has no thread of its own: whoever waits for a job runs the steps, for all jobs."""

    def __init__(self, backend: Backend, cached_tokens: int | None = None) -> None:
        if cached_tokens is None:
            bytes_per_token = backend.bytes_per_token + backend.state_bytes // TOKENS_PER_STATE
            cached_tokens = min(CACHED_TOKENS, CACHED_BYTES // bytes_per_token)
        self.backend = backend
        self.cache = PrefixCache(cached_tokens, with_states=backend.state_bytes > 0)
        self.clock = Clock()
        self.steps = 0
        self._turns = StepLock()
        self._arrivals: deque[Job[Any]] = deque()
        self._jobs: list[Job[Any]] = []  # oldest first
        # A carried state takes a snapshot for each guess, which would be too much memory for several texts.
        self._paces = [
            SpeculationCostModel(texts + 1) for texts in range(1 if backend.state_bytes else MAX_SPECULATING_SEQUENCES)
        ]
        self._pace: SpeculationCostModel | None = (
            None  # if this step is a round of guessing, until its head has been timed
        )
        self._pass_seconds = 0.0
        self._cache_needs_trimming = False
        self._backend_is_inherited = False  # through a fork
        _ENGINES.add(self)

    def submit[T](self, work: Work[T], urgent: bool = True) -> Job[T]:
        job = Job(work, urgent)
        self._arrivals.append(job)
        return job

    def run_until(self, condition: Callable[[], object]) -> None:
        """The condition should be about the caller's own jobs."""
        self._turns.drive(self._step, condition)

    def step(self) -> None:
        """Take one step, or wait while another thread does."""
        taken = self.steps
        self.run_until(lambda: self.steps > taken)

    def run[T](self, work: Work[T]) -> T:
        """The result of work that emits nothing."""
        job = self.submit(work)
        try:
            self.run_until(lambda: job.done)
        finally:
            job.cancel()
        return job.result()

    def run_reporting[T](self, work: Work[T], progress: Callable[[int, int], None] | None) -> T:
        """The result of work that emits its Progress."""
        if not (progress is None or callable(progress)):
            raise InputError("progress must be a function.")
        with closing(self.stream(work)) as events:
            while isinstance(event := next(events), Progress):
                if progress:
                    progress(event.done, event.total)
        result: T = event
        return result

    def stream(self, work: Work[Any]) -> JobStream:
        return JobStream(partial(self.submit, work), self.run_until)

    def _step(self) -> None:
        """At most one pass of the model, and then the logits that are asked for."""
        self.clock.start()
        self._pace = None
        try:
            self._adopt_backend()
            self._admit()
            self._read()
            self._project()
            self._retire()
        except BaseException:
            self._distrust_everything()
            raise
        finally:
            self.clock.stop()
            self.steps += 1

    def _admit(self) -> None:
        while self._arrivals:
            self._jobs.append(self._arrivals.popleft())
        for job in self._jobs:
            if job.request is None and not job.cancelled:
                self._resume(job, None)
        self._retire()

    def _retire(self) -> None:
        for job in [job for job in self._jobs if job.done or job.cancelled]:
            for reading in job.readings:
                self._offer_to_cache(reading)
            self._jobs.remove(job)
            job.readings = []
            if not job.done:
                job.fail(UnembedError("The call was cancelled."))

    def _offer_to_cache(self, reading: SequenceState) -> None:
        if reading.request.cacheable:
            self.cache.store(reading.sequence)
        self._cache_needs_trimming = True

    def _resume(self, job: Job[Any], reply: object) -> None:
        try:
            job.resume(reply)
            if job.is_reading:
                for reading in job.readings:
                    self._check(reading.request)
        except Exception as error:
            job.fail(self._cause_of(error))

    def _check(self, request: ForwardRequest) -> None:
        """What would fail a pass has to fail its own job first."""
        sites = self.backend.sites
        for site in (*request.sites, *(edit.site for edit in request.edits)):
            if site not in sites:
                raise InputError(f"This model has no site {site!r}.")
        for edit in request.edits:
            if edit.columns.stop > sites[edit.site]:
                raise InputError(f"An edit of the site {edit.site} must be at most {sites[edit.site]} wide.")

    def _cause_of(self, error: Exception) -> Exception:
        if isinstance(error, NotFinite):
            try:
                self.backend.check_weights()
            except UnembedError as damage:
                return damage
        return error

    @cached_property
    def _most_tokens(self) -> int:
        """That running jobs may hold."""
        return self.backend.free_memory() // 3 // self.backend.bytes_per_token

    def _jobs_to_read_for(self) -> list[Job[Any]]:
        """If memory is short, those that wait for their callers give up their pages, and then the newest.

        A job's readings have most of their ids in common, so the longest stands for them all.
        """
        chosen: list[Job[Any]] = []
        held = 0
        for_state = 2 * self.backend.state_bytes // self.backend.bytes_per_token  # as tokens: the old and the new
        for job in sorted(self._jobs, key=lambda job: job.waits_for_caller):
            is_first = not held
            held += max((len(reading.ids) for reading in job.readings), default=0) + for_state * len(job.readings)
            if not is_first and held > self._most_tokens:
                for reading in job.readings:
                    reading.preempt()
            elif job.is_reading and not job.waits_for_caller:
                chosen.append(job)
        return chosen

    @property
    def _is_turn_of_oldest(self) -> bool:
        """Small requests usually go first, to keep small calls quick. Every other step, age counts instead."""
        return self.steps % 2 == 0

    def _read(self) -> None:
        jobs = self._jobs_to_read_for()
        owners = {reading: job for job in jobs for reading in job.readings if reading.missing}
        urgent = any(job.urgent and reading.is_next_token for reading, job in owners.items())
        plan = schedule(list(owners), self.cache, urgent, self._is_turn_of_oldest)
        if self._cache_needs_trimming:  # only now, when the new readings have taken what they can use
            self.cache.trim(reading.sequence for job in self._jobs for reading in job.readings)
            self._cache_needs_trimming = False
        if plan:
            try:
                self._run_pass(plan)
            except Exception as error:  # most likely for want of memory, which the others may have without it
                owners[max(plan, key=lambda reading: len(reading.ids))].fail(error)
        for job in jobs:
            if not job.done and not any(reading.missing for reading in job.readings):
                self._resume(job, [reading.reply() for reading in job.readings])

    def _run_pass(self, plan: dict[SequenceState, int]) -> None:
        if len(plan) <= len(self._paces) and all(reading.is_next_token for reading in plan):
            self._pace = self._paces[len(plan) - 1]
            add_proposals(self.backend, list(plan), self._pace)
            plan = {reading: reading.missing for reading in plan}
        feeds = []
        for reading, count in plan.items():
            start = len(reading.sequence)
            stops = reading.stops() if self.backend.state_bytes else ()
            feeds.append(Feed(reading.sequence, reading.ids[start : start + count], stops))
        began = perf_counter()
        values = self.backend.forward(feeds, {site for reading in plan for site in reading.request.sites})
        self._pass_seconds = perf_counter() - began
        top = 0
        for reading, count in plan.items():
            reading.keep_sites(values, top, count)
            top += count
            if not reading.is_next_token:
                self._offer_to_cache(reading)

    def _project(self) -> None:
        """What is over a pass's worth of rows waits for the next step."""
        rows_done = 0
        while rows_done < MAX_ROWS:
            waiting = [
                (job, job.request.hidden)
                for job in self._jobs
                if isinstance(job.request, LogitsRequest) and not job.done and not job.waits_for_caller
            ]
            if not waiting:
                return
            group: dict[Job[Any], Floats] = {}
            rows = 0
            if not self._is_turn_of_oldest:
                waiting.sort(key=lambda pair: len(pair[1]))
            for job, hidden in waiting:
                if group and rows + len(hidden) > _HEAD_ROWS:
                    break
                group[job] = hidden
                rows += len(hidden)
            self._project_for(group)
            rows_done += rows

    def _project_for(self, group: dict[Job[Any], Floats]) -> None:
        try:
            began = perf_counter()
            logits = self.backend.project(np.concatenate(list(group.values())))
            if self._pace:
                self._pace.checked(self._pass_seconds + perf_counter() - began)
                self._pace = None
        except Exception as error:
            list(group)[-1].fail(error)
            return
        for job, hidden in group.items():
            self._resume(job, logits[: len(hidden)])
            logits = logits[len(hidden) :]

    def _distrust_everything(self) -> None:
        """A step was cut off at some unknown point. Every page can be computed again."""
        self.cache.clear()
        for job in self._jobs:
            for reading in job.readings:
                reading.preempt()

    def _adopt_backend(self) -> None:
        if self._backend_is_inherited:
            self.backend.after_fork()
            self._backend_is_inherited = False

    def _after_fork(self) -> None:
        """Only the thread that forked lives on, and another may have been in the middle of a step."""
        if self._turns.driver is not None:
            self._distrust_everything()
        self._turns = StepLock()
        self._backend_is_inherited = True
        for job in (*self._jobs, *self._arrivals):
            if job.thread != threading.get_ident():
                job.cancel()


def _after_fork() -> None:
    for engine in _ENGINES:
        engine._after_fork()


_ENGINES = weakref.WeakSet[Engine]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Clock:
    """For use within a step."""

    def __init__(self) -> None:
        self._worked = 0.0
        self._step_began = 0.0

    def start(self) -> None:
        self._step_began = perf_counter()

    def stop(self) -> None:
        self._worked = self.now()

    def now(self) -> float:
        return self._worked + perf_counter() - self._step_began
