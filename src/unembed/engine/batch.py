"""Feeding the rows of a batch to the engine a few at a time, and returning their results in order."""

from collections import deque
from collections.abc import Callable, Iterator

from unembed.engine.engine import Engine
from unembed.engine.job import Job
from unembed.engine.requests import Work
from unembed.errors import UnembedError

MAX_RUNNING_JOBS = 72
MAX_UNREPORTED_ROWS = 1024  # Finished rows wait for earlier ones, and this bounds the memory that they take.


def _outcome[T](row: Job[T] | UnembedError) -> T | UnembedError:
    if isinstance(row, UnembedError):
        return row
    return row.error if isinstance(row.error, UnembedError) else row.result()


def run_in_order[T](
    engine: Engine, rows: Iterator[Work[T] | UnembedError], ready: Callable[[], bool]
) -> Iterator[T | UnembedError]:
    """Yield each row's result or error, in order. `ready` says whether the next row can be read without waiting."""
    unreported: deque[Job[T] | UnembedError] = deque()
    running: list[Job[T]] = []
    more = True

    def may_take_a_row() -> bool:
        if not unreported:  # There is nothing to do but wait for the next row.
            return more
        return more and len(running) < MAX_RUNNING_JOBS and len(unreported) < MAX_UNREPORTED_ROWS and ready()

    try:
        while more or unreported:
            while may_take_a_row():
                row = next(rows, None)
                if row is None:
                    more = False
                elif isinstance(row, UnembedError):
                    unreported.append(row)
                else:
                    running.append(engine.submit(row, urgent=False))
                    unreported.append(running[-1])
            if running:
                engine.step()
                running = [job for job in running if not job.done]
            while unreported and (isinstance(unreported[0], UnembedError) or unreported[0].done):
                yield _outcome(unreported.popleft())
    finally:
        for job in running:
            job.cancel()
