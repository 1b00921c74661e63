"""Starts `unembed ui` on a free port of this machine, and calls it as the page does."""

import json
import logging
import re
import shlex
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from support.running import command
from support.serving import ask
from unembed.cli.main import run


@contextmanager
def serving_page(*options, port=0):
    arguments = command("unembed", "ui", "--port", port, "--no-open", *options)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = next(m for line in process.stderr if (m := re.search(r"http://[\d.]+:(\d+)/", line)))
            yield SimpleNamespace(process=process, url=found[0], port=int(found[1]))
        finally:
            process.kill()


def messages(server, name, **body):
    """Return every line of a call's reply."""
    reply = ask(server, f"/ui/{name}", body)
    assert reply.status == 200, reply.body
    return [json.loads(line) for line in reply.body.splitlines()]


def call(server, name, **body):
    """Return the result of a call that must succeed."""
    last = messages(server, name, **body)[-1]
    assert "result" in last, last
    return last["result"]


def json_of(command_line, capfd):
    """Run a command that the page shows, in this process, and return its result."""
    program, *arguments = shlex.split(command_line)
    at = 1 if program == "unembed" else 0
    log = logging.getLogger("unembed")
    with mock.patch.object(log, "handlers", []):  # A command sets up logging for its whole process.
        try:
            assert run(program, [*arguments[:at], "--format", "json", *arguments[at:]]) == 0
        finally:
            log.setLevel(logging.NOTSET)
    return json.loads(capfd.readouterr().out)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def percent(prob):
    """Write a probability from 0.1% to 99% as the page does."""
    assert 0.001 <= prob < 0.99
    return f"{prob:.1%}" if prob >= 0.01 else f"{prob:.2%}"
