"""Starts `unembed ui` on a free port of this machine, and calls it as the page does."""

import json
import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from support.running import command
from support.serving import ask


@contextmanager
def serving_page(*options):
    arguments = command("unembed", "ui", "--port", 0, "--no-open", *options)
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
