"""`generate` for one text, shown as it comes."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from unembed.cli.options import GenerateOutput, Input
from unembed.cli.prompt_input import read_prompt
from unembed.cli.runs.endings import cut_short, unmet_constraint
from unembed.cli.setup import Setup
from unembed.cli.stderr import tell
from unembed.decoding.stream import Step, Stream
from unembed.errors import InputError, UnembedError
from unembed.results.generation import Generation
from unembed.settings.call import CONSTRAINTS
from unembed.systems import system
from unembed.views.escape import write_text
from unembed.views.json_output import without, write_json

if TYPE_CHECKING:
    from unembed.views.live import LiveView

_STEP_KEYS = "any key: next · c: continue · q: quit"


def _stats(result: Generation) -> str:
    usage = result.usage
    timings = result.timings
    generated = f"generated: {usage.completion_tokens} tokens"
    if timings.tokens_per_second:
        generated += f" at {timings.tokens_per_second:,.1f} tok/s"
    if timings.drafted:
        generated += f" ({timings.accepted} of {timings.drafted} drafts kept)"
    prompt = f"prompt: {usage.prompt_tokens} tokens in {timings.prompt_seconds:.3f} s"
    return f"{prompt} · {generated} · {result.finish_reason} · seed {result.seed}"


def _live_view(output: GenerateOutput, stream: Stream, sets_temperature: bool) -> LiveView | None:
    """The view is on stdout if that is a terminal waiting for text, and on stderr only if asked for."""
    if output.live is False:
        return None
    if system.is_terminal(sys.stdout):
        place = sys.stdout
        wanted = output.format in (None, "text")
    else:
        place = sys.stderr
        wanted = bool(output.live or output.step)
    if not (wanted and system.is_terminal(place)):
        return None
    from unembed.prompts import shown_prompt
    from unembed.views.live import LiveView
    from unembed.views.screen import Screen

    screen = Screen(place)
    if not screen.can_redraw:
        return None
    return LiveView(screen, shown_prompt(stream.prompt, output.markup), stream.before, output.step or sets_temperature)


def _paced(
    events: Iterator[Step | Generation],
    output: GenerateOutput,
    view: LiveView | None,
    wait_for_key: Callable[[], bytes] | None,
) -> Iterator[Step | Generation]:
    stepping = output.step
    for event in events:
        yield event
        if isinstance(event, Generation) or event.is_last:
            continue
        if view and (stepping or output.delay):
            view.draw(_STEP_KEYS if stepping else "")
        if stepping and wait_for_key:
            key = wait_for_key()
            if key in (b"q", b"\x04", b""):
                return
            stepping = key != b"c"
        elif output.delay:
            time.sleep(output.delay)


def _show(events: Stream, output: GenerateOutput, sets_temperature: bool) -> Generation | None:
    """The result, unless the user quit before the end."""
    result = None
    with ExitStack() as stack:
        view = None
        wait_for_key = None
        if output.step or output.live or system.is_terminal(sys.stdout):
            wait_for_key = stack.enter_context(system.keyboard(on_resume=lambda: view and view.redraw_below()))
        if output.step and not wait_for_key:
            raise InputError("--step needs a terminal to read keys from. Use --delay instead.")
        if view := _live_view(output, events, sets_temperature):
            stack.callback(lambda: view.close(result))
        elif output.step:
            tell(_STEP_KEYS)

        as_text = output.format in (None, "text") and not (view and system.is_terminal(sys.stdout))
        if as_text:
            write_text(sys.stdout, events.prompt.text if output.echo else "")
            stack.callback(write_text, sys.stdout, "\n")
        for event in _paced(events, output, view, wait_for_key):
            if isinstance(event, Generation):
                result = event
                continue
            if view:
                view.add(event)
            if as_text:
                write_text(sys.stdout, event.text)
            elif output.format == "jsonl":
                write_json(sys.stdout, event.token)
    return result


def generate_one(setup: Setup, source: Input, output: GenerateOutput, sampling: bool) -> None:
    prompt = read_prompt(source, setup.is_chat)
    stream = setup.open_model().stream(prompt, sampling=sampling, **setup.settings)
    result = _show(stream, output, "temperature" in setup.settings)
    if result is None:
        if output.format in ("json", "jsonl") or output.save or any(name in setup.settings for name in CONSTRAINTS):
            raise KeyboardInterrupt  # what was written must not pass for a whole result
        return
    if output.format == "json":
        write_json(sys.stdout, result)
    elif output.format == "jsonl":
        write_json(sys.stdout, without(result, "tokens"))
    if output.save:
        result.save(output.save, output.theme or "dark")
    if output.stats:
        tell(_stats(result))
    if problem := unmet_constraint(result):
        raise UnembedError(problem)
    if notice := cut_short(result):
        tell(notice)
