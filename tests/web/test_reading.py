"""The Reading view: its calls, and the view in a browser."""

import math

import pytest
from support.browser import button, call, json_of, messages, serving_page
from support.checkpoints import save_random

import unembed

expect = pytest.importorskip("playwright.sync_api", reason="Playwright isn't installed").expect
TEXT = "The cat <b>sat</b> on the mat, 猫 and all.\nIt slept."


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def two(tiny, other):
    with serving_page("-m", tiny, "-m", other) as server:
        yield server


@pytest.mark.parametrize("text", [TEXT, "--it's $HOME\n\n", "a\ttab\x1b", "-"])
@pytest.mark.parametrize(("route", "key"), [("read", "score"), ("compare", "comparison")])
def test_the_command_gives_the_same_result(two, capfd, tmp_path, monkeypatch, route, key, text):
    reply = call(two, route, text=text, model=1)
    if "file" in reply:
        monkeypatch.chdir(tmp_path)

        (tmp_path / reply["file"]).write_bytes(text.encode() + b"\n")  # as an editor would save it
    assert reply[key] == json_of(reply["command"], capfd)


def test_a_long_text_reports_progress_and_a_longer_one_is_refused(ui):
    progress = [each["progress"] for each in messages(ui, "read", text="cat " * 400) if "progress" in each]
    assert len(progress) > 1
    assert progress[-1][0] == progress[-1][1]
    assert "at most 100,000" in messages(ui, "read", text="a" * 100_001)[0]["error"]["message"]
    assert "only one model" in messages(ui, "compare", text="a")[0]["error"]["message"]


def read(page, server):
    page.goto(f"{server.url}#view=reading")
    expect(page.locator(".reader")).to_contain_text("Once upon a time")
    page.get_by_label("The text to read").fill(TEXT)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".reader .passage")).to_have_text(TEXT)


def test_a_pasted_text_shows_each_tokens_surprisal_and_a_reload_restores_it(page, ui, model):
    read(page, ui)
    score = model.score(TEXT)
    expect(page.locator(".reader .stats dd").nth(1)).to_have_text(f"{score.perplexity:.1f}")
    page.locator(".reader .token").nth(1).click()
    page.keyboard.press("ArrowRight")
    token, figures = score.tokens[2], page.locator(".reader aside dd:nth-child(2)")
    expect(figures.nth(1)).to_have_text(f"{-token.logprob / math.log(2):.1f} bits")
    page.wait_for_url("**reading-token=2*")
    page.reload()
    expect(page.get_by_label("The text to read")).to_have_value(TEXT)
    expect(figures.nth(2)).to_have_text(str(token.rank))
    button(page, "Write from here instead").click()
    expect(page.locator(".composer .prompt textarea")).to_have_value(score.tokens[0].token + score.tokens[1].token)


def test_two_models_are_compared_and_each_can_read_alone(page, two, model, other):
    read(page, two)
    second = unembed.load(other)
    tokens = model.compare(second, TEXT).tokens
    most = max(range(1, len(tokens)), key=lambda index: tokens[index].kl)
    expect(page.locator(".reader .token").nth(most)).to_have_attribute("aria-selected", "true")
    button(page, "Which expected the text").click()
    for_second = page.locator(".reader .token").evaluate_all("(all) => all.map((each) => each.matches('.cold'))")
    assert for_second == [token.logprobs[1] > token.logprobs[0] for token in tokens]
    page.get_by_role("button", name="B: ").click()
    page.wait_for_url("**reader=1*")
    page.reload()
    expect(page.locator(".reader .stats dd").nth(1)).to_have_text(f"{second.score(TEXT).perplexity:.1f}")


def test_the_text_is_kept_when_the_server_has_gone(page, ui):
    read(page, ui)
    page.route("**/ui/read", lambda route: route.abort("connectionrefused"))
    button(page, "Read").click()
    expect(page.locator(".task.error")).to_contain_text("The server isn't answering")
    expect(page.get_by_label("The text to read")).to_have_value(TEXT)
