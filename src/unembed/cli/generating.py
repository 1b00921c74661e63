"""The three ways `generate` runs: one text as it comes, several samples, or a batch."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unembed.cli.command import complain
from unembed.cli.options import Input
from unembed.cli.reading import read_file, read_text
from unembed.cli.session import Session
from unembed.decoding.events import Generation, Step
from unembed.errors import InputError, UnembedError
from unembed.text.prompts import BatchRow
from unembed.views.escape import write_text
from unembed.views.records import record, write_json

if TYPE_CHECKING:
    from unembed.cli.generate import Output
    from unembed.views.live import LiveView

CUT_SHORT = "The output reached its limit before the constraint was met. Raise -n, or bound the pattern."
_STEP_KEYS = "any key: next · c: continue · q: quit"


def read_schema(schema: str | None) -> Any:
    if schema is None:
        return None
    try:
        found = json.loads(schema if schema.lstrip().startswith("{") else read_file(Path(schema)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"The JSON schema is not valid JSON ({error}).") from error
    if not isinstance(found, dict):
        raise InputError(f"The JSON schema must be an object, not {json.dumps(found)[:40]}.")
    return found


def check(output: "Output", batch: bool, samples: int | None) -> None:
    if not 0 <= output.delay <= 3600:
        raise InputError(f"--delay must be from 0 to 3600 seconds, not {output.delay}.")
    if samples is not None and not 1 <= samples <= 10**9:
        raise InputError(f"--samples must be from 1 to 1,000,000,000, not {samples}.")
    if batch and samples is not None:
        raise InputError("--samples draws from one prompt, so it doesn't go with --batch. Repeat the line instead.")
    if (batch or (samples or 1) > 1) and (output.step or output.delay or output.live):
        raise InputError("--live, --step and --delay follow one text, so they don't go with --batch or --samples.")


def _stats(result: Generation) -> None:
    usage, timings = result.usage, result.timings
    speed = f" at {timings.tokens_per_second:,.1f} tok/s" if timings.tokens_per_second else ""
    guesses = f" ({timings.accepted} of {timings.drafted} drafts kept)" * bool(timings.drafted)
    complain(
        f"prompt: {usage.prompt_tokens} tokens in {timings.prompt_seconds:.3f} s · "
        f"generated: {usage.completion_tokens} tokens{speed}{guesses} · {result.finish_reason} · seed {result.seed}"
    )


def _with_stats(results: Iterator[Generation | UnembedError], wanted: bool) -> Iterator[Generation | UnembedError]:
    started, rows, tokens = time.perf_counter(), 0, 0
    for rows, result in enumerate(results, 1):  # noqa: B007
        tokens += len(result.tokens) if isinstance(result, Generation) else 0
        yield result
    if wanted:
        seconds = time.perf_counter() - started
        complain(f"generated: {rows:,} rows, {tokens:,} tokens in {seconds:.2f} s, at {tokens / seconds:,.1f} tok/s")


def run_batch(session: Session, source: Input, output: "Output") -> None:
    from unembed.cli.batch import Rows

    def adapt(row: str | dict[str, Any]) -> BatchRow:
        return session.prompt(row) if isinstance(row, str) else session.chat_row(row, "prompt")

    def as_text(result: Generation) -> str:
        return result.prompt * output.echo + result.text

    rows = Rows(source, adapt)
    results = session.open_model().generate_batch(rows, ready=rows.ready, **session.settings)
    rows.write(_with_stats(results, output.stats), as_text if output.format == "text" else None, _shortfall)


def _shortfall(result: Generation) -> str | None:
    return CUT_SHORT if result.matched is False else None


def run_samples(session: Session, source: Input, output: "Output", count: int) -> None:
    from unembed.views.progress import ProgressBar

    prompt, problem = session.prompt(read_text(source)), None
    results = session.open_model().generate_batch(repeat(prompt, count), **session.settings)
    with ProgressBar(after=0) as bar:
        bar.update(f"0 of {count:,} samples", 0)
        for done, result in enumerate(_with_stats(results, output.stats), 1):
            if isinstance(result, UnembedError):
                raise result
            if sys.stdout.isatty():
                bar.clear()
            if output.format in ("json", "jsonl"):
                write_json(sys.stdout, result)
            else:
                write_text(
                    sys.stdout,
                    f"── seed {result.seed}\n" * sys.stdout.isatty() + f"{result.prompt * output.echo}{result.text}\n",
                )
            problem = problem or _shortfall(result)
            if done < count:
                bar.update(f"{done:,} of {count:,} samples", done / count)
            else:
                bar.clear()
    if problem:
        raise UnembedError(problem)


def _live_view(output: "Output", prompt: str) -> "LiveView | None":
    """The view is on stdout if that is a terminal waiting for text, and on stderr only if asked for."""
    stream = sys.stdout if sys.stdout.isatty() else sys.stderr
    clashes = sys.stdout.isatty() and output.format not in (None, "text")
    if (
        output.live is False
        or clashes
        or not stream.isatty()
        or not (stream is sys.stdout or output.live or output.step)
    ):
        return None
    from unembed.views.live import LiveView
    from unembed.views.screen import Screen

    screen = Screen(stream)
    return LiveView(screen, prompt) if screen.can_redraw else None


def _paced(
    events: Iterator[Step | Generation], output: "Output", view: "LiveView | None", key: Callable[[], bytes] | None
) -> Iterator[Step | Generation]:
    stepping = output.step
    for event in events:
        yield event
        if isinstance(event, Generation) or event.is_last:
            continue
        if view and (stepping or output.delay):
            view.draw(_STEP_KEYS * stepping)
        if stepping and key:
            pressed = key()
            if pressed in (b"q", b"\x04", b""):
                return
            stepping = pressed != b"c"
        elif output.delay:
            time.sleep(output.delay)


def run_one(session: Session, source: Input, output: "Output") -> None:
    prompt, model = session.prompt(read_text(source)), session.open_model()
    events, result, key, view = model.stream(prompt, **session.settings), None, None, None
    shown = prompt if isinstance(prompt, str) else model.prompts.template.render(prompt)
    with ExitStack() as stack:
        if output.step or output.live or sys.stdout.isatty():
            from unembed.views.keyboard import keyboard

            key = stack.enter_context(keyboard(on_resume=lambda: view and view.redraw_below()))
        if output.step and not key:
            raise InputError("--step needs a terminal to read keys from. Use --delay instead.")
        if view := _live_view(output, shown):
            stack.callback(lambda: view.close(result))
        elif output.step:
            complain(_STEP_KEYS)
        as_text = output.format in (None, "text") and not (view and sys.stdout.isatty())
        if as_text:
            write_text(sys.stdout, shown * output.echo)
            stack.callback(write_text, sys.stdout, "\n")
        for event in _paced(events, output, view, key):
            if isinstance(event, Generation):
                result = event
                continue
            if view:
                view.add(event)
            if as_text:
                write_text(sys.stdout, event.text)
            elif output.format == "jsonl":
                write_json(sys.stdout, event.token)
    if result is None:
        if output.format in ("json", "jsonl") or model.defaults.but(session.settings).constrained:
            raise KeyboardInterrupt  # what was written must not pass for a whole result
        return
    if output.format in ("json", "jsonl"):
        write_json(sys.stdout, record(result, *["tokens"] * (output.format == "jsonl")))
    if output.stats:
        _stats(result)
    if problem := _shortfall(result):
        raise UnembedError(problem)
    if result.finish_reason == "context" and not view and output.format in (None, "text"):
        complain(f"Stopped at the end of the model's context of {result.usage.total_tokens} tokens.")
