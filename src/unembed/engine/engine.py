"""The engine's loop: each step runs one forward pass and the output head for all jobs, and resumes them."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from unembed.backends.base import MAX_ROWS, Backend, Feed
from unembed.engine.job import Job, JobStream
from unembed.engine.prefix_cache import PrefixCache
from unembed.engine.requests import DecodeHook, ForwardRequest, Progress, Proposals, Work
from unembed.engine.scheduler import Scheduler
from unembed.engine.sequence import SequenceState
from unembed.engine.step_lock import StepLock
from unembed.errors import InputError, NotFinite, UnembedError


class Clock:
    """A clock that runs only during an engine's steps, so that timings leave out a caller's own time."""

    def __init__(self) -> None:
        self._elapsed = self._step_began = 0.0

    def start(self) -> None:
        self._step_began = perf_counter()

    def stop(self) -> None:
        self._elapsed = self.now()

    def now(self) -> float:
        """Return the seconds so far. The value is right only within a step."""
        return self._elapsed + perf_counter() - self._step_began


class Engine:
    """Run jobs on a backend, so that they share its forward passes and a prefix cache of `cached_tokens` tokens.

    The engine has no thread of its own. Whichever thread waits for a job runs the steps, for all jobs.
    """

    def __init__(self, backend: Backend, cached_tokens: int | None = None) -> None:
        self.backend = backend
        self.cache = PrefixCache(backend, cached_tokens)
        self.scheduler = Scheduler(backend, self.cache)
        self.clock = Clock()
        self._steps = 0
        self._step_lock = StepLock()
        self._hook: DecodeHook | None = None  # This is set from a hooked forward pass until its logits are computed.
        self._forward_seconds = 0.0
        self._was_forked = False
        _ENGINES.add(self)

    def submit[T](self, work: Work[T], urgent: bool = True) -> Job[T]:
        """Queue work as a job. `urgent` means that someone waits for each token, so prefill is kept in small chunks."""
        job = Job(work, urgent)
        self.scheduler.waiting.append(job)
        return job

    def cancel_jobs_of(self, thread: int) -> None:
        """Cancel the jobs that the thread with this id has submitted, so that the call it is waiting in fails."""
        for job in [*self.scheduler.waiting.copy(), *self.scheduler.running]:
            if job.thread == thread:
                job.cancel()

    def run_until(self, condition: Callable[[], object]) -> None:
        """Take steps until `condition`, which should be about the caller's own jobs, is true."""
        self._step_lock.run_until(condition, self._step)

    def step(self) -> None:
        """Take one step, or wait while another thread does."""
        taken = self._steps
        self.run_until(lambda: self._steps > taken)

    def run[T](self, work: Work[T]) -> T:
        """Run work that emits no events, and return its result."""
        job = self.submit(work)
        try:
            self.run_until(lambda: job.done)
        finally:
            job.cancel()
        return job.result()

    def run_reporting[T](self, work: Work[T], progress: Callable[[int, int], None] | None) -> T:
        """Run work and return its result, calling `progress(done, total)` for each Progress that it emits."""
        if not (progress is None or callable(progress)):
            raise InputError("progress must be a function.")
        with closing(self.stream(work)) as events:
            while isinstance(event := next(events), Progress):
                if progress:
                    progress(*event)
        result: T = event
        return result

    def stream(self, work: Work[Any]) -> JobStream:
        """Return an iterator of the events that the work emits, and then its result."""
        return JobStream(partial(self.submit, work), self.run_until)

    def _step(self) -> None:
        scheduler = self.scheduler
        self.clock.start()
        self._hook = None
        try:
            if self._was_forked:
                self.backend.after_fork()
                self._was_forked = False
            scheduler.start_step()
            for job in scheduler.running:
                if job.request is None and not job.cancelled:
                    self._resume(job, None)
            scheduler.retire_finished()
            self._answer_forward_requests()
            self._answer_logits_requests()
            scheduler.retire_finished()
        except BaseException:
            scheduler.preempt_all()
            raise
        finally:
            self.clock.stop()
            self._steps += 1

    def _resume(self, job: Job[Any], reply: object) -> None:
        try:
            job.resume(reply)
            if job.needs_forward:
                for sequence in job.sequences:
                    self._validate(sequence.request)
        except NotFinite as error:
            try:
                self.backend.check_weights()
                job.fail(error)
            except UnembedError as damage:
                job.fail(damage)
        except Exception as error:
            job.fail(error)

    def _validate(self, request: ForwardRequest) -> None:
        """Reject a request that would make the forward pass fail for other jobs too."""
        widths = self.backend.sites
        for site in [*request.sites, *[edit.site for edit in request.edits]]:
            if site not in widths:
                raise InputError(f"This model has no site {site!r}.")
        for edit in request.edits:
            if edit.columns.stop > widths[edit.site]:
                raise InputError(f"An edit of the site {edit.site} must be at most {widths[edit.site]} wide.")

    def _answer_forward_requests(self) -> None:
        jobs, batch = self.scheduler.schedule()
        try:
            if batch:
                self._call_hook(batch)
                self._forward(batch)
        except Exception as error:  # Memory has most likely run out, and may be enough without the longest sequence.
            for sequence in batch:
                sequence.propose(Proposals([], {}))
            longest = max(batch, key=lambda sequence: len(sequence.ids))
            next(job for job in jobs if longest in job.sequences).fail(error)
        for job in jobs:
            if not job.done and not any(sequence.uncomputed for sequence in job.sequences):
                self._resume(job, [sequence.result() for sequence in job.sequences])

    def _call_hook(self, batch: dict[SequenceState, int]) -> None:
        """If this is a decode step, let the requests' hook add ids to the batch."""
        hooks = [sequence.request.hook for sequence in batch if sequence.request.hook]
        if hooks and all(sequence.is_decoding for sequence in batch):
            self._hook = hooks[0]
            proposed = self._hook.before_decode(self.backend, [(sequence.request, sequence.kv) for sequence in batch])
            for sequence, proposals in zip(batch, proposed, strict=True):
                if proposals.ids:
                    sequence.propose(proposals)
                    batch[sequence] += len(proposals.ids)

    def _forward(self, batch: dict[SequenceState, int]) -> None:
        feeds = []
        for sequence, rows in batch.items():
            start = len(sequence.kv)
            save_points = sequence.save_points() if self.backend.state_bytes else ()
            feeds.append(Feed(sequence.kv, sequence.ids[start : start + rows], save_points, sequence.branches))
        began = perf_counter()
        activations = self.backend.forward(feeds, {site for sequence in batch for site in sequence.request.sites})
        self._forward_seconds = perf_counter() - began
        row_start = 0
        for sequence, rows in batch.items():
            sequence.keep_activations(activations, row_start, rows)
            row_start += rows + len(sequence.branches)
            if not sequence.is_decoding:
                self.scheduler.cache_prefix(sequence)

    def _answer_logits_requests(self) -> None:
        """Compute about a forward pass's worth of rows at most, and leave the rest for the next step."""
        rows = 0
        while rows < MAX_ROWS and (batch := self.scheduler.schedule_logits()):
            rows += sum(map(len, batch.values()))
            try:
                began = perf_counter()
                logits = self.backend.project(np.concatenate(list(batch.values())))
            except Exception as error:
                list(batch)[-1].fail(error)
                continue
            if self._hook:
                self._hook.after_decode(self._forward_seconds + perf_counter() - began)
                self._hook = None
            for job, hidden in batch.items():
                self._resume(job, logits[: len(hidden)])
                logits = logits[len(hidden) :]

    def _after_fork(self) -> None:
        """Recover in a forked child, where only the forking thread lives on and another may have been in a step."""
        if self._step_lock.owner is not None:
            self.scheduler.preempt_all()
        self._step_lock = StepLock()
        self._was_forked = True
        for job in (*self.scheduler.running, *self.scheduler.waiting):
            if job.thread != threading.get_ident():
                job.cancel()


# Data loaders and worker pools fork, and docs/python.md promises that a model keeps working in the child.
# Without this, the child would wait for ever for a lock, or for kernel threads, that only its parent has.
def _after_fork() -> None:
    for engine in _ENGINES:
        engine._after_fork()


_ENGINES = weakref.WeakSet[Engine]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
