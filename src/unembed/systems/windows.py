"""Windows."""

import ctypes
import errno
import mmap
import msvcrt
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pywintypes  # first, since it finds the DLL that the others need
import win32api
import win32console
import win32file
import win32job
import win32pipe
import win32process
import win32security

assert sys.platform == "win32"

# Memory, processors and processes.

APART: dict[str, Any] = {"creationflags": win32process.CREATE_NEW_PROCESS_GROUP}


def private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """They take a privilege that users don't have."""


def yield_function() -> Any:
    return ctypes.windll.kernel32.SwitchToThread


def compiler_helpers() -> dict[str, Any]:
    """A function whose frame is over a page calls this probe, since the stack grows only a page at a time."""
    return {"__chkstk": ctypes.windll.ntdll["__chkstk"]}


def has_arm_dot_product() -> bool:
    """There are no kernels for Windows on Arm to use it."""
    return False


def cores() -> int:
    import psutil

    allowed = len(psutil.Process().cpu_affinity())
    return min(psutil.cpu_count(logical=False) or allowed, allowed)


def is_forked() -> bool:
    return False


def lower_own_priority() -> None:
    win32process.SetPriorityClass(win32api.GetCurrentProcess(), win32process.IDLE_PRIORITY_CLASS)


def limit_own_memory(size: int) -> None:
    job = win32job.CreateJobObject(None, "")
    limits = win32job.QueryInformationJobObject(job, win32job.JobObjectExtendedLimitInformation)
    limits["ProcessMemoryLimit"] = size
    limits["BasicLimitInformation"]["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_PROCESS_MEMORY
    win32job.SetInformationJobObject(job, win32job.JobObjectExtendedLimitInformation, limits)
    win32job.AssignProcessToJobObject(job, win32api.GetCurrentProcess())


# Files.

# SYSTEM and the administrators, who can change anything anyway, and two names for whoever owns the folder.
_TRUSTED = ("S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4")
_HARMLESS_RIGHTS = 0xA01200A9  # to read and to execute, both generic and particular to files
_SHARE_ALL = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_WRITE | win32file.FILE_SHARE_DELETE


@contextmanager
def _as_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        raise OSError(None, error.strerror, str(path), error.winerror) from error


def user() -> str:
    return str(win32api.GetUserName())


def is_private(folder: Path) -> bool:
    wanted = win32security.OWNER_SECURITY_INFORMATION | win32security.DACL_SECURITY_INFORMATION
    with _as_os_errors(folder):
        security = win32security.GetNamedSecurityInfo(str(folder), win32security.SE_FILE_OBJECT, wanted)
    access = security.GetSecurityDescriptorDacl()
    if access is None or folder.lstat().st_reparse_tag:  # with no list, as on FAT, all may do anything
        return False
    writers = [security.GetSecurityDescriptorOwner()]
    for (kind, _), rights, *_, who in map(access.GetAce, range(access.GetAceCount())):
        if kind != win32security.ACCESS_DENIED_ACE_TYPE and rights & 0xFFFFFFFF & ~_HARMLESS_RIGHTS:
            writers.append(who)
    token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32security.TOKEN_QUERY)
    own, _ = win32security.GetTokenInformation(token, win32security.TokenUser)
    return all(who == own or win32security.ConvertSidToStringSid(who) in _TRUSTED for who in writers)


def open_to_map(path: Path) -> BinaryIO:
    """Python's own `open` would forbid renaming."""
    with _as_os_errors(path):
        handle = win32file.CreateFile(
            str(path), win32file.GENERIC_READ, _SHARE_ALL, None, win32file.OPEN_EXISTING, 0, None
        )
    return os.fdopen(msvcrt.open_osfhandle(handle.Detach(), os.O_RDONLY | os.O_NOINHERIT), "rb")


def change_time(path: Path) -> object:
    """Here, st_ctime is when the file was made."""
    with open_to_map(path) as file, _as_os_errors(path):
        about = win32file.GetFileInformationByHandleEx(msvcrt.get_osfhandle(file.fileno()), win32file.FileBasicInfo)
    return about["ChangeTime"].isoformat()


# Pipes and terminals.

_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4
_POLL_SECONDS = 0.002


def has_input(pipe: int, seconds: float) -> bool:
    """Here, `select` takes only sockets."""
    deadline = time.monotonic() + seconds
    try:
        while not win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(pipe), 0)[1]:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
    except pywintypes.error:  # it has ended, or is a console
        return not os.isatty(pipe)
    return True


def is_broken_pipe(error: BaseException) -> bool:
    is_invalid_write = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return is_invalid_write or isinstance(error, BrokenPipeError)


def _console(file: TextIO | BinaryIO) -> Any:
    return win32console.PyConsoleScreenBufferType(msvcrt.get_osfhandle(file.fileno()))


def is_terminal(file: TextIO | BinaryIO) -> bool:
    """NUL claims to be one too."""
    try:
        return file.isatty() and _console(file).GetConsoleMode() is not None
    except pywintypes.error:
        return False


def allow_escapes(terminal: TextIO) -> bool:
    try:
        console = _console(terminal)
        console.SetConsoleMode(console.GetConsoleMode() | _ENABLE_VIRTUAL_TERMINAL_PROCESSING)
    except pywintypes.error:
        return False
    return os.environ.get("TERM") != "dumb"


def _wait_for_key() -> bytes:
    key = msvcrt.getch()
    if key == b"\x03":
        raise KeyboardInterrupt
    return key + msvcrt.getch() if key in b"\x00\xe0" else key  # an arrow, for one, comes as two


@contextmanager
def keyboard(on_resume: Callable[[], object]) -> Iterator[Callable[[], bytes] | None]:
    yield _wait_for_key if win32console.GetConsoleCP() else None


def take_keys_as_stdin() -> None:
    os.dup2(os.open("CONIN$", os.O_RDWR), 0)
