"""Fixtures that drive the page in headless Chromium."""

import re
import shutil

import pytest
from support.browser import serving_page

SERVER_GONE = re.compile(
    "Failed to load resource: net::ERR_(CONNECTION|SOCKET_NOT_CONNECTED|EMPTY_RESPONSE|INCOMPLETE_CHUNKED_ENCODING)"
)


@pytest.fixture(scope="package")
def ui(tiny):
    """`unembed ui` on the tiny model, with its `url` and `port`."""
    with serving_page("-m", tiny) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """Playwright holds this thread's event loop while it runs, so it mustn't outlast a file of tests."""
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright isn't installed")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("there is no chromium, chromium-browser or google-chrome on the PATH")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=60_000)
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A new tab. The test fails if a script throws, the policy blocks anything, or a request leaves this machine."""
    problems = []

    def check_message(message):
        if message.type == "error" and not SERVER_GONE.match(message.text):
            problems.append(message.text)

    def check_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:", "about:")):
            problems.append(f"a request to {request.url[:100]}")

    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.on("console", check_message)
        context.on("request", check_request)
        context.on("weberror", lambda error: problems.append(error.error.stack or error.error.message))
        yield context.new_page()
    assert not problems
