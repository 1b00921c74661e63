"""Starts the server on a free port of this machine, and calls it."""

import http.client
import json
import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from support.running import TIMEOUT_SECONDS, command

USER = [{"role": "user", "content": "The cat"}]
_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@contextmanager
def serving(folder, *options, key="none"):
    with subprocess.Popen(
        command("unembed", "serve", "-m", folder, "--port", 0, *options), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = int(next(m for line in process.stderr if (m := re.search(r":(\d+)/v1", line)))[1])
            http_client = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=http_client
            )
            yield SimpleNamespace(
                process=process,
                port=port,
                client=client,
                complete=lambda prompt, **more: client.completions.create(model=str(folder), prompt=prompt, **more),
                chat=lambda messages=USER, **more: client.chat.completions.create(
                    model=str(folder), messages=messages, **more
                ),
            )
        finally:
            process.kill()


def ask(server, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT_SECONDS)
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request(headers.pop("method", "GET" if body is None else "POST"), path, data, headers)
    response = connection.getresponse()
    return SimpleNamespace(status=response.status, headers=response.headers, body=response.read())


def respond(server, **body):
    """Return a response, which must be valid for the types of OpenAI's client."""
    reply = ask(server, "/v1/responses", body)
    assert reply.status == 200, reply.body
    return Response.model_validate_json(reply.body, strict=True)


def response_events(server, **body):
    """Return the events of a streamed response, which must be valid, named for their types, and numbered in order."""
    reply = ask(server, "/v1/responses", body | {"stream": True})
    named = re.findall(r"^event: (.*)\ndata: (.*)\n\n", reply.body.decode(), re.MULTILINE)
    events = [_EVENT.validate_json(data, strict=True) for _, data in named]
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(name for name, _ in named))
    return events
