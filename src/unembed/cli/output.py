"""-o: results into a file that holds nothing yet."""

import errno
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, BinaryIO

from unembed.cli.options import ResultOutput
from unembed.errors import InputError

# Extensions that promise a format which no command writes. The markup ones suit a text that a model writes.
_BINARY = "xlsx xlsm xls ods numbers parquet feather arrow orc avro pkl pickle npy npz h5 hdf5 rds sav dta db sqlite"
_BINARY += " duckdb safetensors pt docx doc odt pdf png jpg jpeg gif gz bz2 xz zst zip"
_MARKUP = "md tab html htm svg xml yaml yml toml"


def format_for(given: str | None, path: Path | None, formats: Collection[str], is_prose: bool = False) -> Any:
    """The format that was asked for, or else the one that the file's extension names."""
    extension = path.suffix.lower().lstrip(".").replace("ndjson", "jsonl") if path else None
    if extension in _BINARY.split() or (extension in _MARKUP.split() and not (given or is_prose)):
        raise InputError(
            f"-o can't write .{extension} files. It writes .csv and .tsv, which spreadsheets open, .json, .jsonl and "
            ".txt. For pictures and arrays, use --save."
        )
    return given or (extension if extension in formats else None)


@contextmanager
def naming_in_errors(name: object) -> Iterator[None]:
    """The error of a write that finds no room doesn't say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT) and not error.filename:
            error.filename = str(name)
        raise


def open_new(path: Path, remedy: str = "Choose another name, or remove it.") -> BinaryIO:
    try:
        file = path.open("ab")  # which can't destroy anything
    except OSError as error:
        raise InputError(f"Can't write to {path}: {error.strerror}.") from error
    if path.is_file() and path.stat().st_size:
        file.close()
        raise InputError(f"{path} exists already, and is never overwritten. {remedy}")
    return file


@contextmanager
def stdout_to(path: Path | None) -> Iterator[None]:
    if path is None or path == Path("-"):
        yield
        return
    from io import TextIOWrapper

    is_new = not path.exists()
    file = TextIOWrapper(open_new(path), "utf-8", "backslashreplace", newline="\n")
    try:
        with naming_in_errors(path), file, redirect_stdout(file):
            yield
    except BaseException:
        if is_new and path.is_file() and not path.stat().st_size:  # it mustn't pass for a result
            path.unlink()
        raise


def check_saving(save: Path | None, theme: str | None, output: Path | None) -> None:
    """Before the model runs."""
    if save and output and save.resolve() == output.resolve():
        raise InputError("--save and -o name the same file.")
    if save:
        from unembed.views.saving import check_destination

        check_destination(save)
    elif theme:
        raise InputError("--theme is for a saved picture, so add --save.")


def refuse_saving_rows(output: ResultOutput) -> None:
    if output.save or output.theme:
        raise InputError("--batch writes a line a row, so it doesn't go with --save or --theme. Use -o.")


@contextmanager
def one_result(output: ResultOutput) -> Iterator[None]:
    """Settle the format, and send stdout where -o says."""
    output.format = format_for(output.format, output.output, ("json", "jsonl", "csv", "tsv"))
    check_saving(output.save, output.theme, output.output)
    with stdout_to(output.output):
        yield
