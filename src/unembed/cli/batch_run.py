"""Runs a batch from its inputs to its output, with progress and failures on stderr."""

import sys
import time
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from unembed.batch.inputs import BatchInputs, LocatedRow
from unembed.batch.rows import RowReader
from unembed.batch.tables import Dialect, TableRow
from unembed.cli.batch_output import Destination, Layout, Marks, Outcome, ResultView, layout_for
from unembed.cli.options import BatchOptions, Input
from unembed.cli.output import format_for, naming_in_errors
from unembed.cli.setting_options import unescaped
from unembed.cli.setup import Setup
from unembed.cli.stderr import tell
from unembed.errors import InputError, UnembedError
from unembed.systems import system
from unembed.views.progress import ProgressBar

if TYPE_CHECKING:
    from unembed.api.model import Model
    from unembed.batch.resume import ResumableFile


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
        second_model: Model | None = None,
    ) -> None:
        output = None if output == Path("-") else output
        if options.resume and output is None:
            raise InputError("--resume finishes the file that -o names, so give that too.")
        template = options.template and unescaped(options.template)
        self._inputs = BatchInputs(source, options.input_format, options.column, template)
        self._placed = iter(self._inputs)
        self._unanswered: deque[LocatedRow] = deque()
        self._format = format_for(format, output, ("csv", "tsv"))
        self.model: Model = setup.open_model()
        self.keywords: dict[str, Any] = setup.settings | {"column": options.column, "template": template}

        self._options = {name for name, value in (self.keywords | more).items() if value is not None}

        self._file: ResumableFile | None = None
        if output:
            from unembed.batch import resume

            recipe, recipe_of_version_1 = self._recipes(more, second_model)
            self._file = resume.ResumableFile(output, recipe, recipe_of_version_1, options.resume)
            if self._file.version == 1 and more["command"] != "generate":
                self._file.start_again()
            elif self._file.is_resumed:
                tell(f"Resuming {output}.")
            self._placed = self._file.unfinished(self._placed)
            self.keywords["first_row"] = self._file.rows_done
        self.keywords["ready"] = self._inputs.ready

    def _recipes(self, more: dict[str, Any], second_model: Model | None) -> Iterator[dict[str, Any]]:
        """All that decides the results: as journals now hold it, and as those of version 1 do."""
        from unembed.batch.fingerprints import fingerprint, fingerprint_of_version_1

        for of_model in (fingerprint, fingerprint_of_version_1):
            recipe = self.keywords | more | of_model(self.model)
            recipe["second model"] = second_model and of_model(second_model)
            for name in {"replace", "steer"} & recipe.keys():
                recipe[name] = {site: zlib.crc32(values.tobytes()) for site, values in recipe[name].items()}
            recipe["format"] = self._format if self._format in ("text", "csv", "tsv") else "json"
            yield {name: value for name, value in recipe.items() if value is not None and name != "speculate"}

    @property
    def is_version_1(self) -> bool:
        """Whether it finishes a file with a journal of that version, whose table has to go on as it began."""
        return self._file is not None and self._file.version == 1

    @property
    def seed(self) -> int | None:
        """That the output file began with."""
        return self._file.seed if self._file else self.keywords.get("seed")

    def rows(self) -> Iterator[Any]:
        for placed in self._placed:
            self._unanswered.append(placed)
            yield placed.row

    def _destination(self, first: LocatedRow) -> Destination:
        """A file is written as the input was, so that the spreadsheet that saved the one opens the other."""
        dialect, start = Dialect(), ""
        if self._file and isinstance(first.row, TableRow):
            dialect = first.row.dialect
            start = "\ufeff" if first.had_bom else ""
        if dialect.delimiter == "\t":
            dialect = dialect._replace(delimiter=";" if dialect.decimal_mark == "," else ",")
        if self._file:
            dialect = self._file.settle(dialect)
        if self._format == "tsv":
            dialect = dialect._replace(delimiter="\t")
        return Destination(dialect, start, is_terminal=not self._file and system.is_terminal(sys.stdout))

    def _layout(self, view: ResultView, first: LocatedRow) -> Layout:
        reader = RowReader(view.row_settings, self.keywords["column"], self.keywords["template"])
        given = self._options | reader.settings_in(first.row)
        return layout_for(self._format, view, first, given, self._destination(first))

    def _write(self, outcome: Outcome, layout: Layout, marks: Marks) -> None:
        text = layout(outcome)
        if self._file:
            self._file.write(outcome.placed.row, text.encode(errors="backslashreplace"), marks)
        else:
            with naming_in_errors("stdout"):
                sys.stdout.write(text)
                sys.stdout.flush()
        if outcome.problem:
            of_file = f" of {outcome.placed.file}" if outcome.placed.file else ""
            tell(f"Error in line {outcome.placed.line}{of_file}: {outcome.problem}")

    def write(self, results: Iterator[Any], view: ResultView) -> None:
        """Any row's failure makes the status 1."""
        counts = self._file.marks.copy() if self._file else Counter[Marks]()
        rows = self.keywords.get("first_row", 0)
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
                marks = Marks.FAILED if problem else view.marks(result)
                counts.update(marks)
                rows += 1
                if system.is_terminal(sys.stdout) and not self._file:
                    bar.clear()
                layout = layout or self._layout(view, self._inputs.first or placed)
                self._write(Outcome(placed, result, problem), layout, marks)
                if not self._inputs.is_typed:
                    rate = count / (time.perf_counter() - started)
                    bar.update(f"{result.row + 1:,} rows, {rate:,.1f} a second", placed.share)
        if self._file:
            self._file.finish()
        if summary := view.summary(counts, rows):
            tell(summary)
        if counts[Marks.FAILED]:
            raise typer.Exit(1)
