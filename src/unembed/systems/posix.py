"""Operating-system services on Linux and macOS."""

import ctypes
import io
import mmap
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from select import select
from typing import Any, BinaryIO, TextIO

assert sys.platform != "win32"

# Memory, processors and processes.

DETACHED: dict[str, Any] = {"start_new_session": True}  # Popen's options for a child that Ctrl-C doesn't reach
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


def private_memory(size: int) -> mmap.mmap:
    """Map zeroed, page-aligned memory that is committed lazily and isn't shared with a forked child."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # only a hint, which not every kernel takes
            memory.madvise(mmap.MADV_HUGEPAGE)


def yield_function() -> Any:
    """Return the C function that yields the CPU to another thread."""
    return ctypes.CDLL(None).sched_yield


def compiler_helpers() -> dict[str, Any]:
    """Return the C functions that compiled code may call by name."""
    return {}


def _sysctl(name: str) -> int:
    """Read an integer sysctl on macOS, or return 0 if there is none of this name."""
    value = ctypes.c_int32(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def has_arm_dot_product() -> bool:
    """Ask the system whether the CPU has Arm's dot product instructions, which LLVM doesn't report."""
    if sys.platform == "darwin":
        return bool(_sysctl("hw.optional.arm.FEAT_DotProd"))
    return bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)


def _core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def cores() -> int:
    """Count the physical cores that this process may use, without Apple's efficiency cores, which slow a pass down."""
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    return len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})


def is_forked() -> bool:
    """Say whether this process was forked. If its parent had used torch's threads, using them here would hang."""
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:  # on macOS, Python starts processes afresh
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def lower_own_priority() -> None:
    os.nice(19)
    # Linux shares the CPU between sessions first, each by its own nice value: see "The autogroup feature" in sched(7).
    if os.getsid(0) != os.getpid():
        return
    with suppress(OSError):
        for _ in range(10):
            try:
                Path("/proc/self/autogroup").write_text("19")
                return
            except BlockingIOError:  # the whole system takes one such change in a tenth of a second
                time.sleep(0.1)


def limit_own_memory(size: int) -> None:
    import resource

    with suppress(ValueError):  # macOS takes no such limit
        resource.setrlimit(resource.RLIMIT_AS, (size, size))


# Files.


def user() -> str:
    return str(os.getuid())


def make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700)


def is_private(folder: Path) -> bool:
    """Say whether this is a real folder that only this user can change."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022


def change_time(path: Path) -> object:
    """Return when a file last changed. Unlike the modification time, this can't be set back."""
    return path.stat().st_ctime_ns


def open_to_map(path: Path) -> BinaryIO:
    """Open a file for reading, leaving other processes free to rename it."""
    return path.open("rb")


def rename(path: Path, new: Path) -> None:
    path.replace(new)


@contextmanager
def lock_folder(folder: Path, seconds: float) -> Iterator[bool]:
    """Lock a folder, and yield whether that worked within `seconds`. Network file systems may refuse."""
    import fcntl

    with ExitStack() as stack:
        is_locked = False
        deadline = time.monotonic() + seconds
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            while not is_locked and time.monotonic() < deadline:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                    is_locked = True
                except BlockingIOError:
                    time.sleep(0.005)
        yield is_locked


# Pipes and terminals.

END_OF_INPUT = "Ctrl-D"


def has_input(pipe: int, seconds: float) -> bool:
    """Wait up to `seconds`, and say whether the pipe can be read or has ended."""
    return bool(select([pipe], [], [], seconds)[0])


def holds_data(pipe: int) -> bool:
    """Say whether a pipe holds unread data, without reading any."""
    import fcntl
    import termios

    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))


def read_some(file: io.FileIO, size: int) -> bytes:
    """Read up to `size` bytes, returning as soon as there are any."""
    return file.read(size)


def is_broken_pipe(error: BaseException) -> bool:
    return isinstance(error, BrokenPipeError)


def is_terminal(file: TextIO | BinaryIO) -> bool:
    return file.isatty()


def allow_escapes(terminal: TextIO) -> bool:
    """Enable a terminal's escape sequences, and say whether that worked."""
    return True


@contextmanager
def keyboard(on_resume: Callable[[], object]) -> Iterator[Callable[[], bytes] | None]:
    """Yield a function that waits for a key, or None without a terminal. Meanwhile typing isn't echoed.

    This works even when stdin is a pipe. `on_resume` is called when the job continues after Ctrl-Z.
    """
    import termios
    import tty

    with ExitStack() as stack:
        wait = None
        with suppress(OSError):
            terminal = os.open("/dev/tty", os.O_RDONLY)
            stack.callback(os.close, terminal)
            if os.tcgetpgrp(terminal) == os.getpgrp():  # a background job would be stopped for changing the mode
                stack.callback(termios.tcsetattr, terminal, termios.TCSADRAIN, termios.tcgetattr(terminal))
                tty.setcbreak(terminal, termios.TCSADRAIN)

                def resume(*_: object) -> None:
                    if os.tcgetpgrp(terminal) == os.getpgrp():
                        tty.setcbreak(terminal, termios.TCSADRAIN)
                    on_resume()

                stack.callback(signal.signal, signal.SIGCONT, signal.signal(signal.SIGCONT, resume))

                def wait() -> bytes:
                    key = os.read(terminal, 1)
                    return key + os.read(terminal, 2) if key == b"\x1b" and has_input(terminal, 0) else key

        yield wait


def take_keys_as_stdin() -> None:
    """Replace a piped stdin, which has been read, by the terminal that stderr is connected to."""
    os.dup2(os.open(os.ttyname(2), os.O_RDONLY), 0)


def edit_lines_on_stderr() -> None:
    """Let prompt_toolkit draw on stderr while stdout is a pipe."""
