"""Tests what Windows does differently. The other tests that run there cover the rest."""

import ctypes
import os
import subprocess

import pytest
from support.running import ON_WINDOWS, TIMEOUT_SECONDS, command, run

from unembed.backends import cache
from unembed.systems import system

pytestmark = pytest.mark.skipif(not ON_WINDOWS, reason="not on Windows")

TYPING = """
import os, subprocess, sys, win32console, win32file
keys = win32file.CreateFile("CONIN$", win32file.GENERIC_READ | win32file.GENERIC_WRITE, 3, None, 3, 0, None)
for key in sys.argv[1]:
    press = win32console.PyINPUT_RECORDType(win32console.KEY_EVENT)
    press.KeyDown, press.RepeatCount, press.Char = True, 1, key
    win32console.PyConsoleScreenBufferType(keys).WriteConsoleInput([press])
sys.exit(subprocess.call(sys.argv[2:], stdin=sys.stdin, stdout=sys.stdout, stderr=sys.stderr))
"""


@pytest.mark.parametrize(("keys", "text"), [("q", " cat"), (" q", " cat sat"), ("c", " cat sat on")])
def test_step_takes_keys_from_the_console_while_stdin_is_a_pipe(scripted, keys, text):
    step = command("generate", "--step", "-m", scripted("The", " cat sat on"))
    done = run("python", "-c", TYPING, keys, *step, stdin="The", creationflags=subprocess.CREATE_NO_WINDOW)
    assert done.out == text + "\n"


def test_chat_is_typed_in_the_console_while_stdout_is_a_pipe(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    chat = command("unembed", "chat", "-m", folder, "-n", 4, "-t", 0)
    typing = TYPING.replace("stdin=sys.stdin", 'stdin=os.open("CONIN$", 2)').replace(
        "=sys.stderr", '=os.open("CONOUT$", 2)'
    )
    done = run("python", "-c", typing, "The cat\r/quit\r", *chat, creationflags=subprocess.CREATE_NO_WINDOW)
    assert done.out.strip() == run("generate", "The cat", "--chat", *chat[2:]).out.strip() != ""


def test_an_error_of_windows_own_is_not_taken_for_a_closed_pipe():
    assert not system.is_broken_pipe(ctypes.WinError(1455))  # out of memory, which Python calls EINVAL too


def test_nul_is_not_taken_for_a_terminal(tiny):
    silent = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
    for arguments in (["generate", "The"], ["inspect-logits", "The"], ["generate", "--batch"]):
        done = subprocess.run(
            command(*arguments, "-m", tiny), stderr=subprocess.PIPE, timeout=TIMEOUT_SECONDS, **silent
        )
        assert (done.returncode, done.stderr) == (0, b"")


def test_pipes_are_utf8_with_plain_newlines_whatever_the_code_page(tiny):
    assert run("generate", "--echo", "-n", 0, "-m", tiny, stdin="é→猫\r\nb").stdout == "é→猫\nb\n".encode()
    assert "猫.txt".encode() in run("generate", "-f", "猫.txt", "-m", tiny, status=2).stderr


def test_the_cache_is_among_the_users_local_data(monkeypatch):
    monkeypatch.delenv("UNEMBED_CACHE")
    assert cache.location().is_relative_to(os.environ["LOCALAPPDATA"])
