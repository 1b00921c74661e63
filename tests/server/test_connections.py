"""Slow and silent clients, against a server in this process whose limits are shortened."""

import json
import socket
import threading
import time

import pytest
import uvicorn
from support.running import TIMEOUT_SECONDS

import unembed
from unembed.decoding.constraints import grammar
from unembed.server import connections, responding
from unembed.server.app import application
from unembed.server.listening import listen

LARGE_REPLY = {"prompt": "a", "n": 4, "max_tokens": 300, "ignore_eos": True, "logprobs": 20, "seed": 1}


@pytest.fixture
def model(tiny):
    return unembed.load(tiny)


@pytest.fixture
def server(model, monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_TIMEOUT_SECONDS", 2)
    app = application(model, [], {}, [])
    server = uvicorn.Server(uvicorn.Config(app, http=connections.TimeoutProtocol, lifespan="off", log_config=None))
    with listen("127.0.0.1", 0, has_key=False) as listener:
        server.address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield server
        server.should_exit = True
        thread.join()


def request(server, body):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)
    client.settimeout(TIMEOUT_SECONDS)
    client.connect(server.address)
    data = json.dumps(body).encode()
    client.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
    return client


def read_all(client, pause=0):
    with client:
        return b"".join(iter(lambda: time.sleep(pause) or client.recv(1 << 13), b""))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_client_that_sends_half_a_header_is_dropped(server):
    with socket.create_connection(server.address, TIMEOUT_SECONDS) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHo")
        assert client.recv(1) == b""


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(server, stream):
    with request(server, LARGE_REPLY | {"stream": stream}) as client:
        client.recv(1)
        wait_until(lambda: not server.server_state.connections)


def test_a_slow_reader_gets_its_whole_stream(server):
    reply = read_all(request(server, LARGE_REPLY | {"stream": True}), pause=0.03)
    assert len(reply) > 500_000
    assert b"data: [DONE]" in reply[-30:]


def test_a_stream_that_waits_for_the_model_is_kept_alive(server, model, monkeypatch):
    monkeypatch.setattr(responding, "_KEEP_ALIVE_SECONDS", 0.01)
    released, forward = threading.Event(), model.backend.forward
    monkeypatch.setattr(model.backend, "forward", lambda *args: released.wait(TIMEOUT_SECONDS) and forward(*args))
    with request(server, {"prompt": "unseen", "max_tokens": 1, "stream": True}) as client:
        wait_until(lambda: b": keep-alive" in client.recv(1 << 13))
        released.set()
        assert b"[DONE]" in read_all(client)


def test_a_large_schema_is_compiled_once_and_never_for_a_client_that_has_gone(server, monkeypatch):
    def body(name):
        schema = {"type": "object", "properties": {f"{name}{i}": {"type": "null"} for i in range(500)}}
        return {"prompt": "a", "n": 4, "max_tokens": 1, "json_schema": schema}

    def compile_when_released(*args, **options):
        compiled.append(args)
        released.wait(TIMEOUT_SECONDS)
        return matcher(*args, **options)

    compiled, released, matcher = [], threading.Event(), grammar.LLMatcher
    monkeypatch.setattr(grammar, "LLMatcher", compile_when_released)
    first = request(server, body("kept"))
    wait_until(lambda: compiled)
    for number in range(6):
        request(server, body(f"gone{number}")).close()
    assert b" 200 " in read_all(request(server, {"prompt": "a", "max_tokens": 1}))[:20]
    wait_until(lambda: len(server.server_state.connections) == 1)
    released.set()
    for client in (first, request(server, body("kept"))):
        assert b" 200 " in read_all(client)[:20]
    assert len(compiled) == 1
