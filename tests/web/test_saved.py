"""Results saved as HTML, and shown in a notebook."""

import math
import re

import pytest
from support.browser import button, percent
from support.checkpoints import MIXTURES, save_random
from support.results import HOSTILE, every_result

import unembed
from unembed.views import page as pages

expect = pytest.importorskip("playwright.sync_api", reason="Playwright isn't installed").expect
BREAKOUT = '</script><!--<script>"></iframe><img src=x>&amp;\u202e'


@pytest.fixture
def show(page, tmp_path):
    def open_saved(result, theme=None):
        result.save(tmp_path / "saved.html", theme)
        page.goto((tmp_path / "saved.html").as_uri())
        return page.locator("main")

    return open_saved


def test_every_result_is_drawn_and_its_hostile_text_stays_text(page, show, model):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for result in every_result(model):
        text = show(result).text_content()
        assert model.name in text
        assert page.locator(".card").count()
        assert not re.search(r"undefined|NaN|null|\[object|\x1b", text)
        assert not page.locator("img").count()
    assert len(set(requests)) == 1
    assert HOSTILE.replace("\x1b", r"\x1b") in show(model.score(HOSTILE)).text_content()
    escaped = BREAKOUT.replace("\u202e", r"\u202e")
    for result in (model.rank("a", [BREAKOUT, "b"]), model.generate(BREAKOUT, max_tokens=1)):
        assert escaped in show(result).text_content().replace("␣", " ")


def test_a_generations_tokens_open_their_candidates(page, show, model):
    result = model.generate("The cat", seed=1, max_tokens=12)
    show(result).locator(".token").first.click()
    page.keyboard.press("End")
    shown = page.locator(".candidate[data-key]").evaluate_all("(all) => all.map((each) => +each.dataset.key)")
    last = result.tokens[-1]
    assert shown == list(dict.fromkeys(each.id for each in [*last.top_logprobs, last]))
    expect(page.locator("aside dd").first).to_have_text(percent(math.exp(last.logprob)))


def test_an_inspection_has_the_output_layer_the_lens_and_each_heads_attention(page, show, model):
    result = model.inspect("The cat sat", explain=True, layers=True, heads=True, attention="all")
    show(result)
    expect(page.locator(".output-layer .overview")).to_contain_text(percent(result.positions[0].top_logprobs[0].prob))
    expect(page.locator("main")).to_contain_text(f"After the blocks it ranks #{result.explanation.input_token.rank:,},")
    expect(page.locator(".list.lens tbody tr")).to_have_count(len(result.positions[0].layers))
    button(page, "Where they look").click()
    last = result.attention[-1]
    page.locator(f'.heads td[title="Head {last.layer}.{last.head}"]').click()
    expect(page.locator(".head > p").first).to_contain_text(percent(last.pattern[-1].max()))
    assert not page.locator("button.switch").count()


def test_a_sweep_has_its_map_and_a_table_that_sorts(page, show, model):
    result = model.inspect("The cat", sweep="heads")
    show(result)
    for each in result.sweep:
        expect(page.locator(f'td[title="{each.site}: {each.logprob_change:+.3f}"]')).to_be_visible()
    button(page, "change").click()
    ordered = sorted(result.sweep, key=lambda each: -each.change)
    expect(page.locator(".rows tbody td:first-child")).to_have_text([each.site for each in ordered])


def test_the_chosen_experts_are_drawn(page, show, tmp_path):
    model = unembed.load(save_random(tmp_path / "moe", next(iter(MIXTURES))), backend="torch")
    result = model.inspect("The cat", experts=True)
    expect(show(result).locator(".grid td")).to_have_text([str(id) for each in result.experts for id in each.ids])


def test_every_view_shows_a_bos_token_that_it_added(show, model):
    results = [model.score("a", context="b"), model.compare(model, "a"), model.rank("", ["a", "b"])]
    for result in [*results, model.generate("a", bos=True, max_tokens=1), model.inspect("a", bos=True)]:
        assert "<|endoftext|>" in show(result).text_content()


def test_a_page_follows_its_readers_theme_unless_one_was_given(page, show, model):
    def paper(theme, system):
        page.emulate_media(color_scheme=system)
        show(model.tokenize("a"), theme)
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert paper(None, "dark") == paper("dark", "light") != paper(None, "light") == paper("light", "dark")


def test_a_batch_rows_own_fields_stay_out_of_its_page(model):
    [result] = model.score_batch([{"text": "a b", "patient": "Lovelace", "seen": object()}])
    assert "Lovelace" not in result._repr_html_().partition("srcdoc=")[2].rpartition('">')[0]


def test_a_notebook_gets_a_sandboxed_frame_that_fits_its_page(page, model):
    page.set_content("".join(model.rank("a", [BREAKOUT, *"bcdefg"[:count]])._repr_html_() for count in (1, 6)))
    tags = page.evaluate("[...document.body.querySelectorAll('*')].map((each) => each.localName)")
    assert tags == ["div", "iframe"] * 2
    for frame in page.frames[1:]:
        expect(frame.locator("main")).to_contain_text("</script><!--")
        frame.wait_for_function("() => innerHeight === Math.ceil(document.body.getBoundingClientRect().height)")
        assert frame.evaluate("origin") == "null"


def test_a_result_that_is_too_large_for_a_notebook_says_how_to_save_it(model, monkeypatch):
    monkeypatch.setattr(pages, "_MAX_NOTEBOOK_CHARACTERS", 1000)
    shown = model.score("a b")._repr_html_()
    assert "save(" in shown
    assert len(shown) < 1000
