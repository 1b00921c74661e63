"""-o: results into a file that holds nothing yet."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, BinaryIO

from unembed.cli.options import ResultOutput
from unembed.errors import InputError


def format_for(given: str | None, path: Path | None, formats: Collection[str]) -> Any:
    """The format that was asked for, or else the one that the file's extension names."""
    extension = path.suffix.lower().lstrip(".") if path else None
    return given or (extension if extension in formats else None)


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

    with TextIOWrapper(open_new(path), "utf-8", "backslashreplace", newline="\n") as file, redirect_stdout(file):
        yield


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
