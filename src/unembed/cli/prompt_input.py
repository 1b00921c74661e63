"""A prompt from the command line: files, stdin and TEXT joined, or token ids."""

import os
import re
import stat
import sys
import threading
from pathlib import Path

from unembed.cli.options import Input
from unembed.cli.stderr import tell
from unembed.errors import InputError
from unembed.settings.call import MAX_TEXT
from unembed.systems import system

STDIN = Path("-")
_SECONDS_BEFORE_NOTICE = 1
_LONGEST_WATCH = 3600  # seconds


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
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _read_unasked() -> str:
    """It waits as `cat` does. Some programs leave their children a pipe that never ends, so it says why it waits."""
    notice = threading.Timer(_SECONDS_BEFORE_NOTICE, tell, ["Waiting for stdin to end. To do without, add </dev/null."])
    notice.start()
    try:
        return read_file(STDIN)
    finally:
        notice.cancel()


def _point_out_unread_input(notice: str) -> None:
    """Scripts often inherit an idle pipe, so unless a person is watching, a silent one counts only once it speaks."""

    def watch() -> None:
        if system.has_input(0, _LONGEST_WATCH) and system.holds_data(0):
            tell(notice)

    status = os.fstat(0)
    if not stat.S_ISFIFO(status.st_mode):
        if _stdin_is_for_us() and status.st_size:
            tell(notice)
    elif system.has_input(0, 0):
        watch()
    elif system.is_terminal(sys.stderr):  # where a later message would break into the live view
        tell(notice)
    else:
        threading.Thread(target=watch, daemon=True).start()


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
    has_text = source.text not in (None, "-")
    if STDIN not in paths and chat and has_text:
        if _stdin_is_for_us() and (piped := _read_unasked()):
            tell(f"Read {len(piped):,} characters from stdin, and put them before the text.")
            parts.append(piped)
    elif STDIN not in paths:
        or_chat = ", or --chat to ask a question about it" if has_text else ""
        _point_out_unread_input(f"Stdin is not read. Add -f - to put it in the prompt{or_chat}.")
    if has_text:
        parts.append(source.text or "")
    return "\n\n".join(filter(None, parts))
