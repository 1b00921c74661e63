"""The `generate` command, for one text, several samples, or the rows of a batch."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unembed.cli.command import command
from unembed.cli.options import ECHO_HELP, MARKUP_HELP, BatchOptions, ModelOptions, TableFormat, option, switch
from unembed.cli.output import result_output
from unembed.cli.prompt_input import read_prompt
from unembed.cli.setting_options import RunConfig, setting_options
from unembed.errors import InputError, UnembedError
from unembed.results.base import choice_label
from unembed.results.generation import Generation
from unembed.settings.call import CONSTRAINTS, SETTINGS
from unembed.settings.runtime import RUNTIME
from unembed.systems import system
from unembed.views.answers import AnswerWriter, call_records, piped_answer
from unembed.views.escape import write_text
from unembed.views.formats import counted, without, write_json
from unembed.views.progress import ProgressBar, write_message

if TYPE_CHECKING:
    from unembed.decoding.stream import Step, Stream
    from unembed.views.live import LiveView

_STEP_KEYS = "any key: next · c: continue · q: quit"
_SIGNS_OF_A_CHAT = ("chat", "system", "tools", "messages")  # as options, or as keys of a batch's first row
_NO_ANSWER = "The model was still thinking at the limit, so there is no answer. Raise -n, or give --think-tokens."


@dataclass
class GenerateOptions(BatchOptions, ModelOptions):
    samples: int | None = option("Sampling", "N", "Generate N continuations of the prompt, with consecutive seeds.")
    format: TableFormat | None = option(
        "Output", "FORMAT", "The output format: text (default), json or jsonl; with --batch, also csv or tsv."
    )
    markup: bool = switch("Output", MARKUP_HELP)
    echo: bool = switch("Output", ECHO_HELP)
    stats: bool = switch("Output", "Print token counts, speed and the seed on stderr.")
    live: bool | None = option(
        "Output",
        None,
        "Show the likeliest tokens at each step, on stderr if stdout is a pipe. Default: on in a terminal.",
        "--live/--no-live",
    )
    delay: float = option("Output", "SECONDS", "Wait this long after each token.", default=0.0)
    step: bool = switch("Output", "Wait for a key press after each token.")


@command(
    """
    # Continue a text. Add --step to go one token at a time.
    generate "The cat sat on the"
    # Ask a chat model about a file
    cat notes.txt | generate --chat "Summarise this."
    # Allow only certain answers
    generate --chat "Is a whale a fish?" --choice Yes --choice No
    # Let a chat model ask for a tool to be called
    generate --tools weather.json "Is it raining in Oslo?"
    # Run every row of a table
    generate --batch tickets.csv --chat --template 'Urgent? {body}' -o out.csv
    """,
    common="--model --chat --file --max-tokens --temperature --seed --stop --choice --step --format --output --batch",
    settings=setting_options([*SETTINGS, *RUNTIME]),
)
def generate(options: GenerateOptions) -> None:
    """Continue a text, and show what else the model might have said."""
    samples = 1 if options.samples is None else options.samples
    if not 0 <= options.delay <= 3600:
        raise InputError(f"--delay must be from 0 to 3600 seconds, not {options.delay}.")
    if not 1 <= samples <= 10**9:
        raise InputError(f"--samples must be from 1 to 1,000,000,000, not {samples}.")
    if options.batch and options.samples:
        raise InputError("--samples can't be combined with --batch. Repeat the row instead.")
    if (options.batch or samples > 1) and (options.step or options.delay or options.live):
        raise InputError("--live, --step and --delay show one text, so can't be combined with --batch or --samples.")
    if samples > 1 and options.save:
        raise InputError("--save is for one text, so it can't be combined with --samples. Use -o.")
    config = RunConfig(options)
    if options.batch:
        return _generate_batch(config, options)
    with result_output(options, allow_markup=True):
        if options.format in ("csv", "tsv"):
            raise InputError(f"{options.format} is a format for rows, so it needs --batch.")
        if samples > 1:
            _generate_samples(config, options, samples)
        else:
            _generate_one(config, options)


def _generate_one(config: RunConfig, options: GenerateOptions) -> None:
    prompt = read_prompt(options, config.is_chat)
    model = config.open_model(is_brief=True)
    stream = model.stream(prompt, sampling=options.samples is not None, **config.settings)
    result = _show_stream(stream, options, "temperature" in config.settings)
    if model.went_without_draft:
        from unembed.api.background import prepare_draft

        prepare_draft(config.model_name, config.runtime)
    if result is None:
        if options.format in ("json", "jsonl") or options.save or any(name in config.settings for name in CONSTRAINTS):
            raise KeyboardInterrupt  # The exit status has to show that the output is incomplete.
        return
    if options.format == "json":
        write_json(sys.stdout, result)
    elif options.format == "jsonl":
        write_json(sys.stdout, without(result, "tokens"))
    if options.save:
        result.save(options.save, options.theme)
    if options.stats:
        write_message(_stats(result))
    report_ending(result)


def _show_stream(stream: Stream, options: GenerateOptions, sets_temperature: bool) -> Generation | None:
    """Show each token as it is generated. Return the result, or None if the user quit before the end."""
    result = None
    with ExitStack() as stack:
        view = None
        wait_for_key = None
        if options.step or options.live or system.is_terminal(sys.stdout):
            wait_for_key = stack.enter_context(system.keyboard(on_resume=lambda: view and view.redraw_below()))
        if options.step and not wait_for_key:
            raise InputError("--step needs a terminal to read keys from. Use --delay instead.")
        if view := _live_view(options, stream, sets_temperature):
            stack.callback(lambda: view.close(result))
        elif options.step:
            write_message(_STEP_KEYS)

        writer = None
        if options.format in (None, "text") and not (view and system.is_terminal(sys.stdout)):
            writer = AnswerWriter(sys.stdout)
            write_text(sys.stdout, stream.prompt.text if options.echo else "")
            stack.callback(lambda: writer.close(result))
        for event in _paced(stream, options, view, wait_for_key):
            if isinstance(event, Generation):
                result = event
                continue
            if view:
                view.add(event)
            if writer:
                writer.add(event)
            elif options.format == "jsonl":
                write_json(sys.stdout, event.token)
    return result


def _live_view(options: GenerateOptions, stream: Stream, sets_temperature: bool) -> LiveView | None:
    """Open the live view on stdout if that is a terminal and the format is text, or on stderr if it was asked for."""
    if system.is_terminal(sys.stdout):
        terminal, wanted = sys.stdout, options.format in (None, "text")
    else:
        terminal, wanted = sys.stderr, bool(options.live or options.step)
    if options.live is False or not (wanted and system.is_terminal(terminal)):
        return None
    from unembed.prompts import render_prompt
    from unembed.views.live import LiveView
    from unembed.views.screen import Screen

    screen = Screen(terminal)
    if not screen.can_redraw:
        return None
    prompt = render_prompt(stream.prompt, options.markup)
    return LiveView(screen, prompt, stream.before, options.step or sets_temperature)


def _paced(
    stream: Stream, options: GenerateOptions, view: LiveView | None, wait_for_key: Callable[[], bytes] | None
) -> Iterator[Step | Generation]:
    """Yield the stream's events, pausing after each token for --step or --delay."""
    stepping = options.step
    for event in stream:
        yield event
        if isinstance(event, Generation) or event.is_last:
            continue
        if view and (stepping or options.delay):
            view.draw(_STEP_KEYS if stepping else "")
        if stepping and wait_for_key:
            key = wait_for_key()
            if key in (b"q", b"\x04", b""):
                return
            stepping = key != b"c"
        elif options.delay:
            time.sleep(options.delay)


def _stats(result: Generation) -> str:
    usage, timings = result.usage, result.timings
    generated = f"generated: {counted(usage.completion_tokens, 'token')}"
    if usage.reasoning_tokens:
        generated += f" ({usage.reasoning_tokens:,} thinking)"
    if timings.tokens_per_second:
        generated += f" at {timings.tokens_per_second:,.1f} tok/s"
    if timings.drafted:
        generated += f" ({timings.accepted} of {timings.drafted} draft tokens accepted)"
    prompt = f"prompt: {counted(usage.prompt_tokens, 'token')} in {timings.prompt_seconds:.3f} s"
    return f"{prompt} · {generated} · {result.finish_reason} · seed {result.seed}"


def _generate_samples(config: RunConfig, options: GenerateOptions, count: int) -> None:
    prompt = read_prompt(options, config.is_chat)
    results = config.open_model().samples(prompt, count, **config.settings)
    error = None
    with ProgressBar(after=0) as bar:
        bar.update(f"0 of {count:,} samples", 0)
        for done, result in enumerate(_with_summary(results, options.stats), 1):
            if system.is_terminal(sys.stdout):
                bar.clear()
            if options.format in ("json", "jsonl"):
                write_json(sys.stdout, result)
            else:
                heading = f"── seed {result.seed}\n" if system.is_terminal(sys.stdout) else ""
                write_text(sys.stdout, f"{heading}{result.prompt if options.echo else ''}{piped_answer(result)}\n")
            error = error or _constraint_error(result)
            bar.update(f"{done:,} of {count:,} samples", done / count)
    if error:
        raise UnembedError(error)


def _generate_batch(config: RunConfig, options: GenerateOptions) -> None:
    from unembed.cli.batch import BatchRun, ResultView

    def text(result: Generation) -> str:
        return result.prompt + result.text if options.echo else result.text

    def line(result: Generation) -> str:
        return (result.prompt if options.echo else "") + piped_answer(result)

    def columns(given: set[str]) -> list[str]:
        is_chat = not given.isdisjoint(_SIGNS_OF_A_CHAT)
        may_have = {"reasoning": is_chat and run.model.prompts.can_think, "tool_calls": "tools" in given}
        return ["text", "finish_reason", *(name for name in may_have if may_have[name] and not is_old_table)]

    def table_rows(result: Generation) -> list[dict[str, Any]]:
        is_label = result.is_choice and not (options.echo or is_old_table)
        cells = {"text": choice_label(result.text) if is_label else text(result), "finish_reason": result.finish_reason}
        return [cells | {"reasoning": result.reasoning, "tool_calls": call_records(result) or None}]

    run = BatchRun(config, options, {"command": "generate", "echo": options.echo})
    # A table that was started with a version 1 journal must go on with its columns, and with its choices' spaces.
    is_old_table = run.file is not None and run.file.version == 1
    if run.file:
        run.keywords["seed"] = run.file.seed
    results = run.model.generate_batch(run.rows(), **run.keywords)
    view = ResultView(line, columns, table_rows, _constraint_error, row_settings=_SIGNS_OF_A_CHAT)
    run.write(_with_summary(results, options.stats), view)


def _with_summary[T: (Generation, Generation | UnembedError)](results: Iterator[T], stats: bool) -> Iterator[T]:
    """Yield the results, then report how many were cut short and, with `stats`, the speed."""
    started = time.perf_counter()
    count = tokens = truncated = 0
    notice = None
    for result in results:
        count += 1
        if isinstance(result, Generation):
            tokens += len(result.tokens)
            if latest := _truncation_notice(result):
                truncated += 1
                notice = latest
        yield result
    if notice:
        write_message(f"{truncated:,} of {count:,} texts were cut short. The last: {notice}")
    if stats:
        seconds = time.perf_counter() - started
        speed = f"{tokens / seconds:,.1f} tok/s"
        write_message(f"generated: {counted(count, 'row')}, {counted(tokens, 'token')} in {seconds:.2f} s, at {speed}")


def report_ending(result: Generation) -> None:
    """Raise an error if a limit kept the text from meeting its constraint, or print a notice if one cut it short."""
    if error := _constraint_error(result):
        raise UnembedError(error)
    if notice := _truncation_notice(result):
        write_message(notice)


def _ended_in_thought(result: Generation) -> bool:
    return bool(result.tokens) and result.tokens[-1].part == "reasoning"


def _constraint_error(result: Generation) -> str | None:
    if result.matched is False and result.finish_reason == "context":
        context = f"The model's context of {result.usage.total_tokens:,} tokens"
        return f"{context} ended before the constraint was met. Shorten the prompt, or what must follow it."
    if result.matched is False and _ended_in_thought(result):
        return _NO_ANSWER
    if result.matched is False:
        return "The output reached its limit before the constraint was met. Raise -n, or bound the pattern."
    return None


def _truncation_notice(result: Generation) -> str | None:
    """Say which limit ended the text, unless it is a plain continuation that reached its token limit."""
    if result.matched is False:
        return None
    if result.finish_reason == "context":
        return f"Stopped at the end of the model's context of {result.usage.total_tokens:,} tokens. --slide goes on."
    if result.finish_reason == "length" and _ended_in_thought(result):
        return _NO_ANSWER
    if result.finish_reason == "length" and result.is_answer:
        limit = counted(result.usage.completion_tokens, "token")
        return f"The answer was cut at the limit of {limit}. Raise -n for the rest."
    return None
