"""Operating-system services on Windows."""

import ctypes
import errno
import io
import math
import mmap
import msvcrt
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pywintypes  # first, since it finds the DLL that the others need
import win32api
import win32console
import win32event
import win32file
import win32job
import win32pipe
import win32process
import win32security

assert sys.platform == "win32"

# Memory, processors and processes.

DETACHED: dict[str, Any] = {"creationflags": win32process.CREATE_NEW_PROCESS_GROUP}


def private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Do nothing, since large pages need a privilege that users don't have."""


def yield_function() -> Any:
    return ctypes.windll.kernel32.SwitchToThread


def compiler_helpers() -> dict[str, Any]:
    """A function whose frame is over a page calls this probe, since the stack grows only a page at a time."""
    return {"__chkstk": ctypes.windll.ntdll["__chkstk"]}


def has_arm_dot_product() -> bool:
    """Always say no, since there are no kernels for Windows on Arm."""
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

_SYSTEM = "S-1-5-18"
_ADMINISTRATORS = "S-1-5-32-544"  # these two can change anything anyway
_HARMLESS_RIGHTS = 0xA01200A9  # to read and to execute, both generic and particular to files
_SHARE_ALL = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_WRITE | win32file.FILE_SHARE_DELETE


def _call(path: Path, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a pywin32 function, and raise its errors as OSError."""
    try:
        return function(*arguments)
    except pywintypes.error as error:
        raise OSError(None, error.strerror, str(path), error.winerror) from None


def _own_sid() -> str:
    token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32security.TOKEN_QUERY)
    sid, _ = win32security.GetTokenInformation(token, win32security.TokenUser)
    return str(win32security.ConvertSidToStringSid(sid))


def user() -> str:
    return str(win32api.GetUserName())


def make_private_folder(folder: Path) -> None:
    """Python's `mkdir` would, by its version, inherit others' rights or name only the owner, who may be a group."""
    full_access = "".join(f"(A;OICI;FA;;;{sid})" for sid in (_own_sid(), _SYSTEM, _ADMINISTRATORS))
    attributes = win32security.SECURITY_ATTRIBUTES()
    attributes.SECURITY_DESCRIPTOR = win32security.ConvertStringSecurityDescriptorToSecurityDescriptor(
        f"D:P{full_access}", win32security.SDDL_REVISION_1
    )
    _call(folder, win32file.CreateDirectoryW, str(folder), attributes)


def is_private(folder: Path) -> bool:
    wanted = win32security.OWNER_SECURITY_INFORMATION | win32security.DACL_SECURITY_INFORMATION
    security = _call(folder, win32security.GetNamedSecurityInfo, str(folder), win32security.SE_FILE_OBJECT, wanted)
    access = security.GetSecurityDescriptorDacl()
    if access is None or folder.lstat().st_reparse_tag:  # with no list, as on FAT, all may do anything
        return False
    writers = [security.GetSecurityDescriptorOwner()]
    for (kind, _), rights, *_, who in map(access.GetAce, range(access.GetAceCount())):
        if kind != win32security.ACCESS_DENIED_ACE_TYPE and rights & 0xFFFFFFFF & ~_HARMLESS_RIGHTS:
            writers.append(who)
    return set(map(win32security.ConvertSidToStringSid, writers)) <= {_own_sid(), _SYSTEM, _ADMINISTRATORS}


def open_to_map(path: Path) -> BinaryIO:
    """Python's own `open` would forbid renaming."""
    how = win32file.GENERIC_READ, _SHARE_ALL, None, win32file.OPEN_EXISTING, 0, None
    handle = _call(path, win32file.CreateFile, str(path), *how)
    return os.fdopen(msvcrt.open_osfhandle(handle.Detach(), os.O_RDONLY | os.O_NOINHERIT), "rb")


def change_time(path: Path) -> object:
    """On Windows, st_ctime is when the file was created, so the change time has to be asked for."""
    with open_to_map(path) as file:
        handle = msvcrt.get_osfhandle(file.fileno())
        about = _call(path, win32file.GetFileInformationByHandleEx, handle, win32file.FileBasicInfo)
    return about["ChangeTime"].isoformat()


def rename(path: Path, new: Path) -> None:
    """Retry for a few seconds, since a virus scanner may hold a new file open."""
    for pause in (0.1, 0.3, 1, 3):
        with suppress(PermissionError):
            path.replace(new)
            return
        time.sleep(pause)
    path.replace(new)


@contextmanager
def lock_folder(folder: Path, seconds: float) -> Iterator[bool]:
    """Windows can't lock a folder, so a mutex that is named after it stands in."""
    mutex = win32event.CreateMutex(None, False, f"unembed-{zlib.crc32(os.fsencode(os.path.normcase(folder))):08x}")
    is_locked = win32event.WaitForSingleObject(mutex, int(1000 * seconds)) != win32event.WAIT_TIMEOUT
    try:
        yield is_locked
    finally:
        if is_locked:
            win32event.ReleaseMutex(mutex)


# Pipes and terminals.

END_OF_INPUT = "Ctrl-Z and Enter"
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4


def has_input(pipe: int, seconds: float) -> bool:
    """Poll the pipe, since on Windows `select` takes only sockets."""
    began = time.monotonic()
    try:
        while not win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(pipe), 0)[1]:
            if (waited := time.monotonic() - began) >= seconds:
                return False
            time.sleep(min(0.001 + waited / 20, 0.05))
    except pywintypes.error:  # it has ended, or is no pipe
        return not os.isatty(pipe)
    return True


def holds_data(pipe: int) -> bool:
    try:
        return bool(win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(pipe), 0)[1])
    except pywintypes.error:  # it has ended
        return False


def read_some(file: io.FileIO, size: int) -> bytes:
    """A read that waits on stdin holds up every other use of it, and some DLLs look at it as they load."""
    has_input(file.fileno(), math.inf)
    return file.read(size)


def is_broken_pipe(error: BaseException) -> bool:
    """Writing to a closed pipe gives EINVAL. So do Windows errors that Python doesn't know, but with a `winerror`."""
    if isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.winerror is None and error.filename is None
    return isinstance(error, BrokenPipeError)


def _console(file: TextIO | BinaryIO) -> Any:
    return win32console.PyConsoleScreenBufferType(msvcrt.get_osfhandle(file.fileno()))


def is_terminal(file: TextIO | BinaryIO) -> bool:
    """Ask the console too, since `isatty` is true for NUL."""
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
    return True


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


def edit_lines_on_stderr() -> None:
    """Whatever stream prompt_toolkit is given, it takes the console from this handle. Python has its own copy."""
    win32api.SetStdHandle(win32api.STD_OUTPUT_HANDLE, win32api.GetStdHandle(win32api.STD_ERROR_HANDLE))
