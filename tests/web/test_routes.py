"""The page's server, without a browser."""

import asyncio
import threading

import pytest
from support.browser import call
from support.running import TIMEOUT_SECONDS, error_message
from support.serving import ask

from unembed.engine.requests import next_logits
from unembed.errors import UnembedError
from unembed.server.ui.calls import Call, CallSender, ServedModel


def test_only_the_page_itself_may_call_the_server(ui):
    own = f"127.0.0.1:{ui.port}"
    assert ask(ui, "/ui/about", {}, Origin=f"http://{own}").status == 200
    assert ask(ui, "/ui/about", {}, Origin="http://localhost:9", Host="localhost:9").status == 200  # a forwarded port
    for origin in ("https://example.com", "null", "http://127.0.0.1:9", f"http://{own}.example.com"):
        for path in ("/ui/about", "/v1/completions"):
            assert ask(ui, path, {}, Origin=origin).status == 403
    rebound = f"example.com:{ui.port}"
    assert ask(ui, "/ui/about", {}, Origin=f"http://{rebound}", Host=rebound).status == 403
    assert ask(ui, "/", Host=rebound).status == 403
    assert ask(ui, "/ui/about").status == 405  # A browser sends no Origin with a GET.


def test_the_routes_of_serve_are_there_too(ui, tiny):
    assert ask(ui, "/v1/completions", {"prompt": "The", "max_tokens": 1}).status == 200
    assert [each["name"] for each in call(ui, "about")["models"]] == [str(tiny)]


@pytest.mark.parametrize("path", ["/../errors.py", "/%2e%2e/errors.py", "//etc/passwd", "/missing.js"])
def test_no_other_file_is_served(ui, path):
    assert ask(ui, path).status == 404


def test_a_third_model_is_refused():
    assert "one model or two" in error_message("unembed", "ui", "-m", "a", "-m", "b", "-m", "c")


def test_the_page_comes_with_a_strict_policy(ui):
    policy = ask(ui, "/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy


def test_hanging_up_ends_work_that_reports_no_progress(model):
    has_begun, has_ended = threading.Event(), threading.Event()

    def endless():
        while True:
            yield from next_logits([1, 2])
            has_begun.set()

    def handler(call):
        with pytest.raises(UnembedError, match="cancelled"):
            model.engine.run(endless())
        has_ended.set()

    async def hang_up():
        await asyncio.to_thread(has_begun.wait)
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    async def serve():
        await CallSender(Call({}, [ServedModel(model, "tiny")], {}), handler)({}, hang_up, send)

    asyncio.run(serve())
    assert has_ended.wait(TIMEOUT_SECONDS)
