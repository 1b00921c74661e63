"""Runs a batch from its input files to its output, as text, JSON or a table, with progress and failures on stderr."""

import csv
import io
import json
import sys
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import typer

from unembed.api.model import Model
from unembed.batch.files import naming_in_errors
from unembed.batch.fingerprints import fingerprints
from unembed.batch.inputs import BatchInputs, LocatedRow
from unembed.batch.resume import ResumableFile, RowFlags
from unembed.batch.rows import RowReader
from unembed.batch.tables import Dialect, TableRow, normalize_name
from unembed.cli.options import BatchOptions
from unembed.cli.output import choose_format
from unembed.cli.prompt_input import input_paths
from unembed.cli.setting_options import RunConfig, unescaped
from unembed.errors import InputError, UnembedError
from unembed.results.base import to_json_shallow
from unembed.systems import system
from unembed.views.escape import escape_controls, reversible, spreadsheet_cell
from unembed.views.formats import json_line
from unembed.views.progress import ProgressBar, write_message

# A formatter takes an input row, its result or exception, and its error message if it failed.
type RowFormatter = Callable[[LocatedRow, Any, str | None], str]


class ResultView(NamedTuple):
    """Describes how a command shows the results of a batch.

    `text` gives a result's line in the text format. `columns` gives a table's columns from the names of the options
    and of the first row's settings, and `table_rows` gives a result's cells. `error` says why a result counts as a
    failure, if it does. `row_settings` are the settings that a row may have. `summary` gives a last line for stderr
    from the counts of each result's `flags`, and the number of rows.
    """

    text: Callable[[Any], str]
    columns: Callable[[set[str]], list[str]]
    table_rows: Callable[[Any], Iterable[dict[str, Any]]]
    error: Callable[[Any], str | None] = lambda result: None
    row_settings: Collection[str] = ()
    flags: Callable[[Any], RowFlags] = lambda result: RowFlags(0)
    summary: Callable[[Counter[RowFlags], int], str | None] = lambda counts, rows: None


def _format_json(located: LocatedRow, result: Any, error: str | None) -> str:
    record: dict[str, Any] = {"row": result.row}
    if result.fields and "id" in result.fields:
        record["id"] = result.fields["id"]
    if error:
        record |= {"line": located.line, "error": error}
        if located.file:
            record["file"] = located.file
    if not isinstance(result, UnembedError):
        record |= to_json_shallow(result)
    elif result.fields:
        record["fields"] = result.fields
    return json_line(record)


def _input_cells(row: object) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    return {"prompt": "" if isinstance(row, UnembedError) else row}


class _TableFormatter:
    """Writes CSV or TSV. The first row decides the columns, and keys that only later rows have go into `other_keys`."""

    def __init__(
        self, view: ResultView, first: LocatedRow, given: set[str], dialect: Dialect, bom: bool, to_terminal: bool
    ) -> None:
        self._view = view
        self._dialect = dialect
        self._bom = "\ufeff" if bom else ""
        self._to_terminal = to_terminal
        self._input_columns = list(_input_cells(first.row))
        given |= {"answer"} & {normalize_name(str(key)) for key in self._input_columns}
        self._result_columns = ["row", *view.columns(given), "error", *(["other_keys"] if first.keys_vary else [])]

    def _cell(self, value: Any, is_input: bool) -> Any:
        """Format a value. The user's own text is changed only where a terminal or a spreadsheet would act on it."""
        if isinstance(value, float):
            return repr(value).replace(".", self._dialect.decimal_mark)
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
        if not isinstance(text, str):
            return text
        return spreadsheet_cell(text if is_input and not self._to_terminal else escape_controls(text))

    def _line(self, cells: list[Any]) -> str:
        line = io.StringIO()
        writer = csv.writer(line, delimiter=self._dialect.delimiter, lineterminator="\n")
        writer.writerow(self._cell(cell, is_input=i < len(self._input_columns)) for i, cell in enumerate(cells))
        return line.getvalue()

    def _header(self) -> str:
        names = list(self._input_columns)
        for name in self._result_columns:
            while name in names:
                name = f"result_{name}"
            names.append(name)
        return self._bom + self._line(names)

    def __call__(self, located: LocatedRow, result: Any, error: str | None) -> str:
        own = _input_cells(located.row)
        lines = [] if result.row else [self._header()]
        for cells in ([] if isinstance(result, UnembedError) else list(self._view.table_rows(result))) or [{}]:
            others = {key: value for key, value in own.items() if key not in self._input_columns}
            others |= {k: value for k, value in cells.items() if k not in self._result_columns and value is not None}
            cells |= {"row": result.row, "error": error, "other_keys": others or None}
            lines.append(self._line([*map(own.get, self._input_columns), *map(cells.get, self._result_columns)]))
        return "".join(lines)


class BatchRun:
    """Opens a batch's input, model and output. Pass `rows()` and `keywords` to the API, and its results to `write`.

    `own_options` holds the command's name, and those of its options that affect the results but aren't settings.
    """

    def __init__(
        self, config: RunConfig, options: BatchOptions, own_options: dict[str, Any], second_model: Model | None = None
    ) -> None:
        output = None if options.output == Path("-") else options.output
        if options.resume and output is None:
            raise InputError("--resume finishes the file that -o names, so give that too.")
        if options.ids is not None:
            raise InputError('--ids is one prompt. In a batch, give rows such as {"ids": [464, 3797]}.')
        paths = input_paths(options)
        if options.text is not None and options.text != "-":
            paths.append(Path(options.text))
        template = options.template and unescaped(options.template)
        self._inputs = BatchInputs(paths, options.input_format, options.column, template)
        self._remaining = iter(self._inputs)
        self._pending: deque[LocatedRow] = deque()  # These rows have gone to the API and have no result yet.
        self._format = choose_format(options.format, output)
        self.model = config.open_model()
        self.keywords: dict[str, Any] = config.settings | {"column": options.column, "template": template}
        self._given = {name: value for name, value in (self.keywords | own_options).items() if value is not None}

        self.file = None
        if output:
            self.file = ResumableFile(output, self._recipes(second_model), options.resume)
            if self.file.version == 1 and own_options["command"] != "generate":
                self.file.start_again()
            elif self.file.is_resumed:
                write_message(f"Resuming {output}.")
            self._remaining = self.file.skip_finished(self._remaining)
            self.keywords["first_row"] = self.file.rows_done
        self.keywords["ready"] = self._inputs.ready

    def _recipes(self, second_model: Model | None) -> dict[int, dict[str, Any]]:
        """Return all that decides the results, apart from the rows, as each version of the journal records it."""
        shared = {name: value for name, value in self._given.items() if name != "speculate"}
        for name in {"replace", "steer"} & shared.keys():
            shared[name] = {site: zlib.crc32(values.tobytes()) for site, values in shared[name].items()}
        shared["format"] = self._format if self._format in ("text", "csv", "tsv") else "json"
        first = fingerprints(self.model)
        second = fingerprints(second_model) if second_model else {}
        return {version: shared | first[version] | {"second model": second.get(version)} for version in first}

    def rows(self) -> Iterator[Any]:
        for located in self._remaining:
            self._pending.append(located)
            yield located.row

    def _dialect(self, first: LocatedRow) -> Dialect:
        """Give a file the input's dialect, so that the spreadsheet that saved the input can open the output."""
        dialect = first.row.dialect if self.file and isinstance(first.row, TableRow) else Dialect()
        if dialect.delimiter == "\t":
            dialect = dialect._replace(delimiter=";" if dialect.decimal_mark == "," else ",")
        if self.file:
            dialect = self.file.settle_dialect(dialect)
        return dialect._replace(delimiter="\t") if self._format == "tsv" else dialect

    def _formatter(self, view: ResultView, first: LocatedRow) -> RowFormatter:
        dialect = self._dialect(first)
        if self._format == "text":
            return lambda located, result, error: "\n" if error else f"{reversible(view.text(result))}\n"
        if self._format not in ("csv", "tsv"):
            return _format_json
        reader = RowReader(view.row_settings, self.keywords["column"], self.keywords["template"])
        bom = bool(self.file) and isinstance(first.row, TableRow) and first.had_bom
        to_terminal = not self.file and system.is_terminal(sys.stdout)
        return _TableFormatter(view, first, {*self._given, *reader.settings_in(first.row)}, dialect, bom, to_terminal)

    def reported(
        self, results: Iterator[Any], bar: ProgressBar, error_of: Callable[[Any], str | None] = lambda result: None
    ) -> Iterator[tuple[LocatedRow, Any, str | None]]:
        """Yield each input row with its result and any error message, and show progress and failures on stderr."""
        started = time.perf_counter()
        if self._inputs.is_interactive:
            write_message(f"Type one row on each line, and {system.END_OF_INPUT} to end.")
        else:
            bar.update("Running the first rows", None)
        for count, result in enumerate(results, 1):
            located = self._pending.popleft()
            error = str(result) if isinstance(result, UnembedError) else error_of(result)
            yield located, result, error
            if error:
                of_file = f" of {located.file}" if located.file else ""
                write_message(f"Error in line {located.line}{of_file}: {error}")
            if not self._inputs.is_interactive:
                rate = count / (time.perf_counter() - started)
                bar.update(f"{result.row + 1:,} rows, {rate:,.1f} a second", located.progress)

    def write(self, results: Iterator[Any], view: ResultView) -> None:
        """Write each result as it arrives. If any row failed, exit with status 1 after the last one."""
        counts = self.file.flag_counts.copy() if self.file else Counter[RowFlags]()
        row_count = self.keywords.get("first_row", 0)
        formatter: RowFormatter | None = None
        with ProgressBar(after=0) as bar:
            for located, result, error in self.reported(results, bar, view.error):
                flags = RowFlags.FAILED if error else view.flags(result)
                counts.update(flags)
                row_count += 1
                formatter = formatter or self._formatter(view, self._inputs.first or located)
                text = formatter(located, result, error)
                if self.file:
                    self.file.write(located.row, text.encode(errors="backslashreplace"), flags)
                else:
                    if system.is_terminal(sys.stdout):
                        bar.clear()
                    with naming_in_errors("stdout"):
                        sys.stdout.write(text)
                        sys.stdout.flush()
        if self.file:
            self.file.finish()
        if summary := view.summary(counts, row_count):
            write_message(summary)
        if counts[RowFlags.FAILED]:
            raise typer.Exit(1)
