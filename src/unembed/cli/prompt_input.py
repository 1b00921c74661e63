"""Reads a prompt from the command line, either by joining files, stdin and TEXT, or as token ids."""

import os
import re
import stat
import sys
import threading
from pathlib import Path

from unembed.batch.files import STDIN, cannot_read, check_utf8
from unembed.cli.options import InputOptions
from unembed.errors import InputError
from unembed.settings.call import MAX_TEXT_CHARACTERS
from unembed.systems import system
from unembed.views.progress import write_message

_SECONDS_BEFORE_NOTICE = 1
_MAX_WATCH_SECONDS = 3600


def read_file(path: Path) -> str:
    """Read a UTF-8 file, or stdin for `-`, without its BOM and one final newline."""
    what = "The input" if path == STDIN else str(path)
    source = 0 if path == STDIN else path
    try:
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != STDIN) as file:
            text = file.read(MAX_TEXT_CHARACTERS + 2).removesuffix("\n")
    except OSError as error:
        raise cannot_read(path, error) from error
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{what} is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it, or use --batch.")
    return check_utf8(text, what)


def input_paths(options: InputOptions) -> list[Path]:
    """Return the paths of --file, and stdin if TEXT is `-` or there is no other input."""
    paths = list(options.file)
    if options.text == "-" or (options.text is None and not paths):
        paths.append(STDIN)
    if paths.count(STDIN) > 1:
        raise InputError("Stdin can be read only once, but - is given twice.")
    return paths


def _stdin_is_redirected() -> bool:
    """Return whether stdin is a pipe, or a redirected file that nothing has started to read."""
    mode = os.fstat(0).st_mode
    if stat.S_ISREG(mode):
        return os.lseek(0, 0, os.SEEK_CUR) == 0  # Otherwise a shell loop is reading it, as with `done < list`.
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _read_piped_text() -> str:
    """Read stdin to its end, and explain a long wait, since some programs give their children an endless pipe."""
    message = "Waiting for stdin to end. To skip it, add </dev/null."
    notice = threading.Timer(_SECONDS_BEFORE_NOTICE, write_message, [message])
    notice.start()
    try:
        return read_file(STDIN)
    finally:
        notice.cancel()


def _warn_of_unread_stdin(notice: str) -> None:
    """Warn if stdin holds input. Scripts often inherit an idle pipe, so there the warning waits for data."""

    def watch() -> None:
        if system.has_input(0, _MAX_WATCH_SECONDS) and system.holds_data(0):
            write_message(notice)

    status = os.fstat(0)
    if not stat.S_ISFIFO(status.st_mode):
        if _stdin_is_redirected() and status.st_size:
            write_message(notice)
    elif system.has_input(0, 0):
        watch()
    elif system.is_terminal(sys.stderr):  # A later message would break into the live view.
        write_message(notice)
    else:
        threading.Thread(target=watch, daemon=True).start()


def _parse_ids(typed: str) -> list[int]:
    if not re.fullmatch(r"\s*\[?\s*[0-9]{1,10}([\s,]+[0-9]{1,10})*[\s,]*\]?\s*", typed):
        raise InputError(f"--ids takes whole numbers with commas between, such as 464,3797, not {typed[:40]!r}.")
    return [int(number) for number in re.findall("[0-9]+", typed)]


def read_prompt(options: InputOptions, chat: bool) -> str | list[int]:
    """Join the files and then TEXT with blank lines. For a chat, any piped text is also put before TEXT."""
    if options.ids is not None:
        if options.text is not None or options.file:
            raise InputError("--ids is the whole prompt, so it can't be combined with TEXT or --file.")
        return _parse_ids(options.ids)
    if options.text is None and not options.file and system.is_terminal(sys.stdin):
        raise InputError('Give some text, such as "The cat sat on the", or a --file, or pipe it in. See --help.')
    paths = input_paths(options)
    parts = [read_file(path) for path in paths]
    has_text = options.text not in (None, "-")
    if STDIN not in paths and chat and has_text:
        if _stdin_is_redirected() and (piped := _read_piped_text()):
            write_message(f"Read {len(piped):,} characters from stdin, and put them before the text.")
            parts.append(piped)
    elif STDIN not in paths:
        or_chat = ", or --chat to ask a question about it" if has_text else ""
        _warn_of_unread_stdin(f"Stdin is not read. Add -f - to put it in the prompt{or_chat}.")
    if has_text:
        parts.append(options.text or "")
    return "\n\n".join(filter(None, parts))
