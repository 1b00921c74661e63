"""A prompt from the command line: files, stdin and TEXT joined, or token ids."""

import os
import re
import stat
import sys
from pathlib import Path

from unembed.cli.options import Input
from unembed.cli.stderr import tell
from unembed.errors import InputError
from unembed.limits import MAX_TEXT
from unembed.systems import system

STDIN = Path("-")
_PIPE_PATIENCE = 3  # seconds


def name_of(path: Path) -> str:
    return "stdin" if path == STDIN else str(path)


def cannot_read(path: Path, error: OSError) -> InputError:
    return InputError(f"Can't read {name_of(path)}: {error.strerror}.")


def check_utf8(text: str, what: str) -> str:
    """For text that was decoded with bad bytes let through as surrogates."""
    if "\0" in text:
        raise InputError(f"{what} has NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        place = f" in line {line}" if line > 1 else ""
        raise InputError(f"{what} is not valid UTF-8{place}. Save it as UTF-8.") from error
    return text


def read_file(path: Path) -> str:
    what = "The input" if path == STDIN else str(path)
    source = 0 if path == STDIN else path
    try:
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != STDIN) as file:
            text = file.read(MAX_TEXT + 2).removesuffix("\n")
    except OSError as error:
        raise cannot_read(path, error) from error
    if len(text) > MAX_TEXT:
        raise InputError(f"{what} is over the limit of {MAX_TEXT:,} characters. Split it, or use --batch.")
    return check_utf8(text, what)


def paths_of(source: Input) -> list[Path]:
    """The files named, with stdin if TEXT is - or there is nothing else."""
    paths = list(source.file or ())
    if source.text == "-" or (source.text is None and not paths):
        paths.append(STDIN)
    if paths.count(STDIN) > 1:
        raise InputError("Stdin can be read only once, but - is given twice.")
    return paths


def _stdin_is_for_us() -> bool:
    """Whether something is piped or redirected that no option asked for."""
    mode = os.fstat(0).st_mode
    if stat.S_ISREG(mode):
        return os.lseek(0, 0, os.SEEK_CUR) == 0  # or else a shell's loop is reading it, as with `done < list`
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return False
    if system.has_input(0, _PIPE_PATIENCE):
        return True
    tell(f"Stdin was silent for {_PIPE_PATIENCE} seconds, so it is left out. With -f -, it is waited for.")
    return False


def _parse_ids(typed: str) -> list[int]:
    if not re.fullmatch(r"\s*\[?\s*[0-9]{1,10}([\s,]+[0-9]{1,10})*[\s,]*\]?\s*", typed):
        raise InputError(f"--ids takes whole numbers with commas between, such as 464,3797, not {typed[:40]!r}.")
    return [int(number) for number in re.findall("[0-9]+", typed)]


def read_prompt(source: Input, chat: bool) -> str | list[int]:
    """The files in order and then TEXT, with a blank line between. In a chat, piped text goes before TEXT unasked."""
    if source.ids is not None:
        if source.text is not None or source.file:
            raise InputError("--ids is the whole prompt, so it doesn't go with TEXT or --file.")
        return _parse_ids(source.ids)
    if source.text is None and not source.file and system.is_terminal(sys.stdin):
        raise InputError('Give some text, such as "The cat sat on the", or a --file, or pipe it in. See --help.')
    paths = paths_of(source)
    parts = [read_file(path) for path in paths]
    if source.text not in (None, "-"):
        if chat and STDIN not in paths and _stdin_is_for_us() and (piped := read_file(STDIN)):
            tell(f"Read {len(piped):,} characters from stdin, and put them before the text.")
            parts.append(piped)
        parts.append(source.text or "")
    elif chat and STDIN not in paths and stat.S_ISFIFO(os.fstat(0).st_mode) and system.is_terminal(sys.stderr):
        tell("Stdin is not read beside --file, unless you add -f -.")
    return "\n\n".join(filter(None, parts))
