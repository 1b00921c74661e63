"""Writes one result in the chosen format, to stdout or to the new file that -o names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unembed.batch.files import naming_in_errors, open_new
from unembed.cli.options import ResultOptions
from unembed.errors import InputError
from unembed.results.base import Result
from unembed.views.formats import csv_rows, json_line, without, write_csv, write_json

if TYPE_CHECKING:
    from unembed.views.screen import Screen

# These extensions promise a format that no command writes. A model can generate the markup ones, though.
_BINARY = "xlsx xlsm xls ods numbers parquet feather arrow orc avro pkl pickle npy npz h5 hdf5 rds sav dta db sqlite"
_BINARY += " duckdb safetensors pt docx doc odt pdf png jpg jpeg gif gz bz2 xz zst zip"
_MARKUP = "md tab html htm svg xml yaml yml toml"


def choose_format(given: str | None, path: Path | None, allow_markup: bool = False) -> Any:
    """Return the format that was given, or else the one that the file's extension names, or else None."""
    extension = path.suffix.lower().lstrip(".").replace("ndjson", "jsonl") if path else None
    if extension in _BINARY.split() or (extension in _MARKUP.split() and not (given or allow_markup)):
        raise InputError(
            f"-o can't write .{extension} files. It writes .csv and .tsv, which spreadsheets open, .json, .jsonl and "
            ".txt. For figures and arrays, use --save."
        )
    return given or (extension if extension in ("json", "jsonl", "csv", "tsv") else None)


@contextmanager
def stdout_to(path: Path | None) -> Iterator[None]:
    """Redirect stdout to a new file, if there is a path."""
    if path is None or path == Path("-"):
        yield
        return
    is_new = not path.exists()
    file = TextIOWrapper(open_new(path), "utf-8", "backslashreplace", newline="\n")
    try:
        with naming_in_errors(path), file, redirect_stdout(file):
            yield
    except BaseException:
        if is_new and path.is_file() and not path.stat().st_size:  # An empty file could be mistaken for a result.
            path.unlink()
        raise


@contextmanager
def result_output(options: ResultOptions, allow_markup: bool = False) -> Iterator[None]:
    """Set `options.format`, check --save before the model runs, and send stdout where -o says."""
    options.format = choose_format(options.format, options.output, allow_markup)
    if options.save and options.output and options.save.resolve() == options.output.resolve():
        raise InputError("--save and -o name the same file.")
    if options.save:
        from unembed.views.saving import check_destination

        check_destination(options.save)
    elif options.theme:
        raise InputError("--theme is for a saved figure, so add --save.")
    with stdout_to(options.output):
        yield


def show(result: Result, options: ResultOptions, items: str | None, as_text: Callable[[Screen], None]) -> None:
    """Write a result to stdout, and to --save even if stdout fails.

    `items` names the result's list that JSONL writes a line at a time, before a line for the rest.
    `as_text` writes the default format.
    """
    from unembed.views.screen import Screen

    try:
        if options.format == "json" or (options.format == "jsonl" and not items):
            write_json(sys.stdout, result)
        elif options.format == "jsonl" and items:
            sys.stdout.writelines(map(json_line, [*getattr(result, items), without(result, items)]))
        elif options.format in ("csv", "tsv"):
            write_csv(sys.stdout, csv_rows(result), options.format)
        else:
            as_text(Screen(sys.stdout))
        sys.stdout.flush()
    finally:
        if options.save:
            result.save(options.save, options.theme)
