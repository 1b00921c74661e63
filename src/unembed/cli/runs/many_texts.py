"""`generate` for several texts: samples of one prompt, or the rows of a batch."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from unembed.cli.batch_output import ResultView
from unembed.cli.batch_run import BatchRun
from unembed.cli.options import BatchOptions, GenerateOutput, Input
from unembed.cli.prompt_input import read_prompt
from unembed.cli.runs.endings import cut_short, unmet_constraint
from unembed.cli.setup import Setup
from unembed.cli.stderr import tell
from unembed.errors import UnembedError
from unembed.results.generation import Generation
from unembed.systems import system
from unembed.views.escape import label, write_text
from unembed.views.json_output import write_json
from unembed.views.progress import ProgressBar


def _tallied[Result: (Generation, Generation | UnembedError)](
    results: Iterator[Result], stats: bool
) -> Iterator[Result]:
    """After the last, it reports the texts that were cut short, and the speed if that is wanted."""
    started = time.perf_counter()
    count = tokens = cut = 0
    notice = None
    for result in results:
        count += 1
        if isinstance(result, Generation):
            tokens += len(result.tokens)
            if latest := cut_short(result):
                cut += 1
                notice = latest
        yield result
    if notice:
        tell(f"{cut:,} of {count:,} texts were cut short. The last: {notice}")
    if stats:
        seconds = time.perf_counter() - started
        tell(f"generated: {count:,} rows, {tokens:,} tokens in {seconds:.2f} s, at {tokens / seconds:,.1f} tok/s")


def _text(result: Generation, echo: bool) -> str:
    return result.prompt + result.text if echo else result.text


def generate_rows(setup: Setup, source: Input, options: BatchOptions, output: GenerateOutput) -> None:
    def lines(result: Generation) -> list[dict[str, Any]]:
        is_label = result.is_choice and not (output.echo or run.is_version_1)
        text = label(result.text) if is_label else _text(result, output.echo)
        return [{"text": text, "finish_reason": result.finish_reason}]

    more = {"command": "generate", "echo": output.echo}
    run = BatchRun(setup, source, options, output.output, output.format, more)
    run.keywords["seed"] = run.seed
    results = run.model.generate_batch(run.rows(), **run.keywords)
    view = ResultView(
        partial(_text, echo=output.echo), lambda given: ["text", "finish_reason"], lines, unmet_constraint
    )
    run.write(_tallied(results, output.stats), view)


def generate_samples(setup: Setup, source: Input, output: GenerateOutput, count: int) -> None:
    prompt = read_prompt(source, setup.is_chat)
    results = setup.open_model().samples(prompt, count, **setup.settings)
    problem = None
    with ProgressBar(after=0) as bar:
        bar.update(f"0 of {count:,} samples", 0)
        for done, result in enumerate(_tallied(results, output.stats), 1):
            if system.is_terminal(sys.stdout):
                bar.clear()
            if output.format in ("json", "jsonl"):
                write_json(sys.stdout, result)
            else:
                heading = f"── seed {result.seed}\n" if system.is_terminal(sys.stdout) else ""
                write_text(sys.stdout, f"{heading}{_text(result, output.echo)}\n")
            problem = problem or unmet_constraint(result)
            bar.update(f"{done:,} of {count:,} samples", done / count)
    if problem:
        raise UnembedError(problem)
