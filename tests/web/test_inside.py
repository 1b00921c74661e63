"""The Inside view: its call, and the view in a browser."""

from urllib.parse import quote

import numpy as np
import pytest
from support.browser import button, call, json_of, messages, percent

from unembed.results import page_records

expect = pytest.importorskip("playwright.sync_api", reason="Playwright isn't installed").expect
CAT = "The cat sat on the"


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        (CAT, {"layers": True}),
        ("-it's $HOME `x`\n", {"layers": True, "positions": "all", "ablate": ["0.1", "1.n5"]}),
        ("\x1b[2J", {"heads": True, "attention": ["1.0"], "ablate": ["0.mlp"]}),
        (CAT, {"why": True}),
    ],
)
def test_the_command_gives_the_same_result(ui, model, capfd, text, asked):
    ids = model.tokenize(text).ids
    reply = call(ui, "inspect", ids=ids, token=ids[0], **asked)
    shown, printed = reply["inspection"], json_of(reply["command"], capfd)
    for head, whole in zip(shown.pop("attention", []), printed.pop("attention", []), strict=True):
        for row, exact in zip(head["rows"], whole["pattern"], strict=True):
            np.testing.assert_allclose(row + [0] * (len(exact) - len(row)), exact, atol=5.1e-4)
    assert shown == printed
    assert shown["prompt_ids"] == ids
    assert all(name in shown or name in shown["positions"][0] for name in asked.keys() & {"layers", "heads", "why"})


def test_a_long_texts_attention_keeps_its_last_rows(model, monkeypatch):
    result = model.inspect(list(range(1, 21)), attention=["0.0", "1.1"])
    monkeypatch.setattr(page_records, "_MAX_ATTENTION_WEIGHTS", 2 * 20 * 3)
    rows = page_records.page_record(result)["attention"][1]["rows"]
    assert list(map(len, rows)) == [18, 19, 20]
    np.testing.assert_allclose(rows[0], result.attention[1].pattern[17, :18], atol=5.1e-4)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"ids": "The"}, "`ids` must be a list"),
        ({"ids": [10**9]}, "id"),
        ({"token": -1}, "id"),
        ({"ablate": ["9.9"]}, "no site '9.9'"),
        ({"attention": [{}]}, "attention"),
        ({"positions": "some"}, "positions"),
    ],
)
def test_bad_input_gets_a_plain_error(ui, body, words):
    [message] = messages(ui, "inspect", **{"ids": [1, 2], "token": 3} | body)
    assert words in message["error"]["message"]


def open_inside(page, ui, model, part):
    """Open the view on the last token of the prompt, and return the ids before that and its own."""
    *ids, token = model.tokenize(CAT).ids
    page.goto(f"{ui.url}#length=1&prompt={quote(CAT)}")
    page.locator(".composer .primary").click()
    expect(page.locator(".written code")).to_be_visible()
    page.locator(".sheet .token").nth(len(ids)).click()
    button(page, "Inside").click()
    button(page, part).click()
    return ids, token


def reload(page):
    page.evaluate("import('./address.js').then((address) => address.link())")
    page.reload()


def test_the_lens_shows_each_layers_rank_and_follows_what_is_switched_off(page, ui, model):
    ids, token = open_inside(page, ui, model, "Layers")

    def ranks(**settings):
        [position] = model.inspect(ids, tokens=[token], layers=True, **settings).positions
        return [str(view.named[0].rank) for view in reversed(position.layers)]

    shown = page.locator(".list.lens td:nth-child(3)")
    expect(shown).to_have_text(ranks())
    page.get_by_text("Switch off any head or neuron").click()
    page.get_by_label("Name").fill("7.7")
    page.keyboard.press("Enter")
    expect(page.locator(".inside .task.error")).to_contain_text("no site '7.7'")
    page.get_by_label("Name").fill("0.mlp")
    page.keyboard.press("Enter")
    assert ranks(ablate="0.mlp") != ranks()
    expect(shown).to_have_text(ranks(ablate="0.mlp"))
    button(page, "After every token").click()
    reload(page)
    expect(page.locator(".grid.lens").first.locator("td")).to_have_count(len(ids) * len(ranks()))
    expect(page.locator(".switched-off")).to_contain_text("0.mlp")


def test_a_head_is_chosen_by_keyboard_and_switched_off_with_the_odds_before_and_after(page, ui, model):
    ids, token = open_inside(page, ui, model, "Attention")
    page.locator('.heads td[title^="Head 0.0 "]').click()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".pattern code")).to_contain_text("--attention 1.1")
    [head] = model.inspect(ids, attention="1.1").attention
    expect(page.locator(".pattern > p").first).to_contain_text(percent(head.pattern[-1].max()))
    page.locator(".pattern .token").nth(1).click()
    expect(page.locator(".pattern > p").first).to_contain_text(percent(head.pattern[1].max()))

    button(page, "Switch off 1.1").click()
    [position] = model.inspect(ids, tokens=[token], ablate="1.1").positions
    best = next(each for each in position.top_logprobs if each.id != token)
    odds = page.locator(".switched-off tbody tr").nth(1).locator(".number")
    expect(odds).to_have_text([percent(best.prob_before), percent(best.prob)])
    expect(page.locator(".pattern code")).to_contain_text("--ablate 1.1")
    expect(button(page, "Switch on 1.1")).to_be_focused()
    reload(page)
    expect(odds).to_have_text([percent(best.prob_before), percent(best.prob)])
    button(page, "Switch on 1.1").click()
    expect(page.locator(".switched-off")).to_be_hidden()


def test_what_matters_lists_the_heads_and_neurons_of_why(page, ui, model):
    ids, token = open_inside(page, ui, model, "What matters")
    why = call(ui, "inspect", ids=ids, token=token, why=True)["inspection"]["why"]
    sites = [each["site"] for each in why["heads"] + why["neurons"]]
    expect(page.locator(".causes strong")).to_have_text(sites)
    button(page, f"Switch off {sites[-1]}").click()
    expect(page.locator(".switched-off code")).to_contain_text(f"--ablate {sites[-1]}")


def test_slow_work_can_be_cancelled_and_tried_again(page, ui, model):
    held = []
    page.route("**/ui/inspect", lambda route: held.append(route))
    open_inside(page, ui, model, "Layers")
    with page.expect_event("requestfailed"):
        page.locator(".inside").get_by_role("button", name="Cancel").click()
    page.unroute_all(behavior="ignoreErrors")
    button(page, "Try again").click()
    expect(page.locator(".list.lens")).to_be_visible()
