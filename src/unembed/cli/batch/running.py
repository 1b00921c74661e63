"""Runs a batch from its inputs to its output, with progress and failures on stderr."""

import sys
import time
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from unembed.cli.batch.inputs import Inputs, Placed
from unembed.cli.batch.layouts import Layout, Outcome, ResultView, layout_for
from unembed.cli.options import BatchOptions, Input
from unembed.cli.output_file import format_for
from unembed.cli.setting_options import unescaped
from unembed.cli.setup import Setup
from unembed.cli.stderr import tell
from unembed.errors import InputError, UnembedError
from unembed.rows import RowReader
from unembed.systems import system
from unembed.views.progress import ProgressBar

if TYPE_CHECKING:
    from unembed.api import Model
    from unembed.cli.batch.resuming import ResumableFile


def fingerprint(model: Model) -> dict[str, Any]:
    """What tells a resumed run that it has the same model."""
    checkpoint = model.checkpoint
    files = [*checkpoint.weights, checkpoint.adapter.file] if checkpoint.adapter else checkpoint.weights
    weights = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return {"model": weights, "quantize": model.runtime.quantize, "tokenizer": model.runtime.tokenizer}


class BatchRun:
    """`keywords` are for the API's batch call. `more` are the command's other options that decide its results."""

    def __init__(
        self,
        setup: Setup,
        source: Input,
        options: BatchOptions,
        output: Path | None,
        format: str | None,
        more: dict[str, Any],
    ) -> None:
        output = None if output == Path("-") else output
        if options.resume and output is None:
            raise InputError("--resume finishes the file that -o names, so give that too.")
        template = options.template and unescaped(options.template)
        self._inputs = Inputs(source, options.input_format, options.column, template)
        self._placed = iter(self._inputs)
        self._unanswered: deque[Placed] = deque()
        self._format = format_for(format, output, ("csv", "tsv"))
        self.model: Model = setup.open_model()
        self.keywords: dict[str, Any] = setup.settings | {"column": options.column, "template": template}

        self._options = {name for name, value in (self.keywords | more).items() if value is not None}

        self._file: ResumableFile | None = None
        if output:
            from unembed.cli.batch import resuming

            self._file = resuming.ResumableFile(output, self._recipe(more), options.resume)
            if self._file.is_resumed:
                tell(f"Resuming {output}.")
            self._placed = self._file.unfinished(self._placed)
            self.keywords["first_row"] = self._file.rows_done
        self.keywords["ready"] = self._inputs.ready

    def _recipe(self, more: dict[str, Any]) -> dict[str, Any]:
        recipe = self.keywords | more | fingerprint(self.model)
        for name in {"replace", "steer"} & recipe.keys():
            recipe[name] = {site: zlib.crc32(values.tobytes()) for site, values in recipe[name].items()}
        recipe["format"] = self._format if self._format in ("text", "csv", "tsv") else "json"
        return {name: value for name, value in recipe.items() if value is not None and name != "speculate"}

    @property
    def seed(self) -> int | None:
        """That the output file began with."""
        return self._file.seed if self._file else self.keywords.get("seed")

    def rows(self) -> Iterator[Any]:
        for placed in self._placed:
            self._unanswered.append(placed)
            yield placed.row

    def _layout(self, view: ResultView, first: Placed) -> Layout:
        reader = RowReader(view.row_settings, self.keywords["column"], self.keywords["template"])
        return layout_for(self._format, view, first, self._options | reader.settings_in(first.row), bool(self._file))

    def _write(self, outcome: Outcome, layout: Layout) -> None:
        text = layout(outcome)
        if self._file:
            self._file.write(outcome.placed.row, text.encode(errors="backslashreplace"), bool(outcome.problem))
        else:
            sys.stdout.write(text)
            sys.stdout.flush()
        if outcome.problem:
            of_file = f" of {outcome.placed.file}" if outcome.placed.file else ""
            tell(f"Error in line {outcome.placed.line}{of_file}: {outcome.problem}")

    def write(self, results: Iterator[Any], view: ResultView) -> None:
        """Any row's failure makes the status 1."""
        failed = bool(self._file and self._file.any_failed)
        layout: Layout | None = None
        started = time.perf_counter()
        with ProgressBar(after=0) as bar:
            if self._inputs.is_typed:
                tell(f"Type a row a line, and {system.END_OF_INPUT} to end.")
            else:
                bar.update("Running the first rows", None)
            for count, result in enumerate(results, 1):
                placed = self._unanswered.popleft()
                problem = str(result) if isinstance(result, UnembedError) else view.shortfall(result)
                failed = failed or bool(problem)
                if system.is_terminal(sys.stdout) and not self._file:
                    bar.clear()
                layout = layout or self._layout(view, self._inputs.first or placed)
                self._write(Outcome(placed, result, problem), layout)
                if not self._inputs.is_typed:
                    rate = count / (time.perf_counter() - started)
                    bar.update(f"{result.row + 1:,} rows, {rate:,.1f} a second", placed.share)
        if failed:
            raise typer.Exit(1)
