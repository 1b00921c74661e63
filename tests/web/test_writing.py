"""The Writing view and the output layer, in a browser."""

import math
import re
import shlex
from urllib.parse import quote

import pytest
from support.browser import serving_page
from support.checkpoints import reference, reference_logprobs
from support.running import run

expect = pytest.importorskip("playwright.sync_api", reason="Playwright isn't installed").expect
CAT = "The cat sat on the"
TEMPLATE = (
    "{% for m in messages %}<|end|>{{ m.content }}<|eot|>{% endfor %}{% if add_generation_prompt %}<|end|>{% endif %}"
)


def start(page, server, prompt=CAT, length=8):
    page.goto(f"{server.url}#length={length}&prompt={quote(prompt)}")
    page.locator(".composer .primary").click()
    settle(page)


def settle(page):
    """Wait until the text is written and has its command, and the candidates are there."""
    expect(page.locator(".written code")).to_be_visible()
    expect(page.locator(".tab-candidates .candidates")).to_be_attached()


def expect_text(page, text):
    """The page escapes control characters, and waits for the rest of an incomplete one."""
    shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text.rstrip("\ufffd"))
    page.wait_for_function(
        "(text) => document.querySelector('.text').textContent.replace(/\ufffd+$/, '') === text", arg=shown
    )


def candidate_ids(page):
    return [int(each.get_attribute("data-key")) for each in page.locator("button.candidate").all()]


def test_the_page_opens_on_an_example_that_its_command_writes_too(page, ui):
    page.goto(f"{ui.url}#length=8")
    settle(page)
    expect(page.locator(".drawn")).to_have_count(8)
    written = run(*shlex.split(page.locator(".written code").text_content())).out
    expect_text(page, CAT + written.removesuffix("\n"))


def test_choosing_a_candidate_branches_and_a_link_restores_the_whole_tree(page, ui, model):
    start(page, ui)
    ids, first = model.tokenize(CAT).ids, model.generate(CAT, seed=1, max_tokens=8)
    page.locator(".drawn").nth(2).click()
    before = ids + [token.id for token in first.tokens[:2]]
    likeliest = model.inspect(before).positions[-1].top_logprobs
    expect(page.locator("button.candidate").nth(9)).to_have_attribute("data-key", str(likeliest[9].id))
    assert candidate_ids(page)[:10] == [each.id for each in likeliest]
    other = next(each for each in likeliest if each.id != first.tokens[2].id)
    page.locator(f'.candidate[data-key="{other.id}"]').click()
    second = model.generate([*before, other.id], seed=1, max_tokens=8)
    second_text = model.tokenize([*before, other.id, *(token.id for token in second.tokens)]).text
    expect_text(page, second_text)
    page.get_by_label("Top-k").fill("4")
    page.get_by_role("button", name="Output layer").click()
    expect(page.locator(".overview")).to_be_visible()

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy link").click()
    copy = page.context.new_page()
    copy.goto(page.evaluate("navigator.clipboard.readText()"))
    expect(copy.locator(".overview")).to_be_visible()
    expect(copy.locator(".written code")).to_have_text(page.locator(".written code").text_content())
    for part in (".text", ".branches", ".place", ".tab-output"):
        assert copy.locator(part).inner_html() == page.locator(part).inner_html()

    copy.locator('.branch[aria-current="false"]').click()
    expect_text(copy, CAT + first.text)
    copy.locator('.branch[aria-current="true"] + .prune').click()
    expect_text(copy, second_text)
    expect(copy.locator(".outline")).to_be_hidden()


def test_writing_while_a_link_is_being_restored_keeps_its_branches(page, ui):
    start(page, ui)
    page.wait_for_url(re.compile("tree="))
    held = []
    page.route("**/ui/score", lambda route: held.append(route), times=1)
    page.reload()
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    page.locator(".composer textarea").first.fill("A dog")
    page.locator(".composer .primary").click()
    held[0].continue_()
    expect(page.locator(".text")).to_contain_text("A dog")
    expect(page.locator(".branches")).to_contain_text(CAT)


def test_the_controls_reshape_the_bars_and_name_what_cuts(page, ui, model):
    start(page, ui)
    page.get_by_label("Top-k").fill("2")  # the third stop
    expect(page.locator('[data-filter="top-k"]')).to_have_text(re.compile("Keeps 3 of"))
    expected = model.inspect(CAT, temperature=0.8, top_k=3, top_p=0.95).positions[-1].top_logprobs
    for row, each in zip(page.locator("button.candidate > :last-child").all(), expected, strict=False):
        expect(row).to_have_text(f"cut by {each.cut_by}" if each.cut_by else f"{each.sample_prob:.1%}")
    page.get_by_label("Temperature").fill("0")
    expect(page.locator("button.candidate > :last-child").first).to_have_text("100%")
    page.get_by_role("button", name="Draw again from here").click()
    expect_text(page, CAT + model.generate(CAT, temperature=0, max_tokens=8).text)


def test_the_keyboard_alone_chooses_a_token_and_branches(page, ui):
    start(page, ui)
    page.locator(".text").focus()
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".token").nth(1)).to_have_attribute("aria-selected", "true")
    expect(page.locator('.candidate[aria-current="true"] .chip')).to_have_text(
        page.locator(".place .chip").text_content()
    )
    for key in ("Enter", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".branch")).to_have_count(3)
    expect(page.locator(".token").nth(1)).to_have_class(re.compile("chosen"))
    settle(page)
    page.keyboard.press("Escape")
    expect(page.locator(".text")).to_be_focused()
    page.keyboard.press("Home")
    expect(page.get_by_text("This is the first token.")).to_be_visible()


def test_the_output_layer_has_the_references_numbers(page, ui, tiny, model):
    start(page, ui)
    page.get_by_role("button", name="Output layer").click()
    ids, token = model.tokenize(CAT).ids, model.generate(CAT, seed=1, max_tokens=1).tokens[0].id
    theirs = reference(tiny)
    logit = theirs(theirs.lm_head.weight.new_tensor([ids]).long()).logits[0, -1, token].item()
    product, softmax, draw = (page.locator(".outcome").nth(i) for i in range(3))
    expect(product).to_contain_text(f"products add up to {logit:.2f}. That is the logit of")
    expect(softmax).to_contain_text(f"= {math.exp(reference_logprobs(theirs, ids)[-1, token]):.1%}")
    expect(draw).to_contain_text("wins, and is added to the text")
    page.get_by_label("Which pair of numbers to read").press("End")
    expect(page.locator(".lane b").last).to_have_text(f"{logit:.2f}")

    page.get_by_role("button", name="Race again").click()
    page.get_by_role("button", name="Write on from").click()
    expect_text(page, CAT + model.generate(CAT, seed=2, max_tokens=9).text)


def test_markup_stays_text_and_nothing_overflows_a_narrow_window(page, ui):
    hostile = '<img src=x onerror="alert(1)"></div><b>&amp; 日本\u202e' + "w" * 60
    page.set_viewport_size({"width": 340, "height": 700})
    start(page, ui, hostile)
    expect(page.locator(".text")).to_contain_text(hostile.replace("\u202e", "\\u202e"))
    page.get_by_label("Your own text").fill("<i>x</i>")
    page.keyboard.press("Enter")
    expect(page.locator(".text")).to_contain_text("w<i>x</i>")
    for tab in ("Candidates", "Output layer"):
        page.get_by_role("button", name=tab).click()
        expect(page.locator(".tab:visible .command")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert page.locator("img").count() == 0


def test_an_error_or_a_bad_link_is_explained_and_keeps_the_prompt(page, ui):
    page.goto(f"{ui.url}#prompt=Mine&tree=eyJtb2Rl")
    expect(page.locator(".task.error")).to_contain_text("This link is incomplete or damaged")
    box = page.locator(".composer textarea").first
    expect(box).to_have_value("Mine")
    box.fill("dog " * 500)
    box.press("Enter")
    expect(page.locator(".task.error")).to_contain_text("context holds 400")
    expect(box).to_have_value("dog " * 500)


def test_waiting_can_be_cancelled_and_tried_again(page, ui):
    unanswered = []
    page.route("**/ui/write", lambda route: unanswered.append(route), times=1)
    page.goto(f"{ui.url}#length=4")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("button", name="Continue")).to_be_enabled()
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".drawn")).to_have_count(4)
    unanswered[0].abort()


def test_a_chat_goes_on_after_its_server_has_gone_and_come_back(page, prepared_folder):
    (prepared_folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving_page("-m", prepared_folder) as server:
        start(page, server, "Hi", length=3)
        assert "--chat" in page.locator(".written code").text_content()
        assert "".join(page.locator(".typed").all_text_contents()) == "Hi"
    page.get_by_label("Reply").fill("More")
    page.keyboard.press("Enter")
    expect(page.locator(".task.error")).to_contain_text("The server isn't answering")
    expect(page.get_by_label("Reply")).to_have_value("More")
    expect(page.locator(".drawn")).to_have_count(3)
    with serving_page("-m", prepared_folder, port=server.port):
        page.get_by_role("button", name="Try again").click()
        expect(page.locator(".text")).to_contain_text("<|eot|><|end|>More<|eot|><|end|>")
        expect(page.get_by_label("Reply")).to_have_value("")
        settle(page)
