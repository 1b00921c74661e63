"""What a person sees, read from an emulated terminal."""

import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.running import run
from support.terminal import Terminal

import unembed
from unembed.views.lines import Flow, length, percent

PROMPT = "The cat sat on the"
HOSTILE = "[/INST] list[str] [red]\x1b]0;title\x07\x1b[2J\x9b1m"
SPELLED = r"[/INST] list[str] [red]\x1b]0;title\x07\x1b[2J\x9b1m"


@pytest.mark.parametrize("columns", [40, 200])
def test_the_final_frame_has_the_text_and_the_panel(smollm, columns):
    options = (PROMPT, "--seed", 2, "-n", 30, "--top-k", 2)
    with Terminal("generate", *options, columns=columns) as terminal:
        assert terminal.finish() == 0
    text, panel = terminal.text.split("── token 30 ")
    assert text.split() == (PROMPT + run("generate", *options).out).split()
    assert (panel.count("▸"), panel.count("drawn")) == (1, 1)
    assert panel.count("✕ top-k") == 3
    assert re.search(r"entropy \d+\.\d\d bits · [\d,]+ tok/s", panel)
    assert b"\x1b[2mThe cat sat on the" in terminal.raw
    assert {b"38;5;32", b"38;5;166"} <= set(re.findall(rb"38;5;\d+", terminal.raw))


def test_no_color_leaves_the_panel_without_colour(tiny):
    with Terminal("generate", PROMPT, "-m", tiny, "-n", 5, env={"NO_COLOR": "1"}) as terminal:
        terminal.finish()
    assert "drawn" in terminal.text
    assert b"38;" not in terminal.raw


@pytest.mark.parametrize("rows", [10, 3])
def test_each_line_appears_once_in_the_scrollback(scripted, rows):
    folder = scripted("The", "".join(f"\n{i}" for i in range(100)))
    with Terminal("generate", "The", "-m", folder, "-n", 999, "--delay", 0.001, rows=rows) as terminal:
        assert terminal.finish() == 0
    assert terminal.lines[:101] == ["The", *map(str, range(100))]
    assert terminal.text.count("entropy") == (rows == 10)


@pytest.mark.parametrize("options", [[], ["--no-live", "--echo"]])
def test_markup_and_escapes_are_shown_literally(scripted, options):
    with Terminal("generate", HOSTILE, "-m", scripted(HOSTILE, HOSTILE), *options, columns=200) as terminal:
        terminal.finish()
    assert terminal.lines[0] == SPELLED * 2
    assert terminal.screen.title == ""


@pytest.mark.parametrize("columns", [40, 120])
@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect-logits", "--top", 0, "--temp", 2, "--token", HOSTILE],
        ["inspect-logits", "--layers", "--explain", "--token", " mat"],
        ["inspect-logits", "--layers", "--positions", "all"],
        ["inspect-logits", "--heads", "--attention", "all", "--sweep", "heads", "--ablate", "0.0"],
        ["inspect-logits", "--attention", "0.0", "--sweep", "blocks", "--patch-from", HOSTILE],
        ["unembed", "compare", "--quantize", "int8"],
        ["unembed", "similar", "a", "--context"],
        ["unembed", "tokenize"],
        ["unembed", "score", "--by", "word"],
        ["unembed", "score"],
        ["unembed", "score", "--choice", HOSTILE, "--choice", "日本語"],
    ],
)
def test_every_view_fits_the_width_and_escapes_control_characters(tiny, arguments, columns):
    unembed.load(tiny, quantize="int8")  # so that no progress is shown
    with Terminal(*arguments, HOSTILE, "-m", tiny, columns=columns) as terminal:
        assert terminal.finish() == 0
    plain = re.sub(r"\x1b\[[\d;]*m", "", terminal.raw.decode())
    plain = re.sub(r"\r[━─]{20} [^\x1b]*\x1b\[J|\r \x1b\[J\r", "", plain)  # a busy machine shows a progress bar
    assert not re.search("[\x1b\x07\x9b]", plain)
    assert 20 < max(length([(line, "")]) for line in plain.split("\r\n")) < columns


def test_step_waits_for_a_key_for_each_token(tiny):
    with Terminal("generate", PROMPT, "-m", tiny, "--step", "--ignore-eos", "-n", 9) as terminal:
        for count, key in ((1, " "), (2, "\x1b[C"), (3, "\n"), (4, "c")):
            terminal.wait_for(f"token {count} ")
            terminal.wait_for("any key")
            terminal.press(key)
        assert terminal.finish() == 0
    assert "token 9 " in terminal.text


def test_ctrl_c_leaves_a_message_and_a_usable_terminal(tiny):
    with Terminal("generate", PROMPT, "-m", tiny, "--delay", 60, "--ignore-eos") as terminal:
        terminal.wait_for("token 1 ")
        terminal.press("\x03")
        assert terminal.finish() == 130
    assert terminal.text.strip().endswith("Interrupted.")
    assert terminal.text.count("entropy") == 1


def test_the_panel_shows_what_a_constraint_ruled_out_and_can_sit_beside_a_pipe(smollm):
    with Terminal("generate", PROMPT, "--choice", " mat", "--live", stdout=subprocess.PIPE) as terminal:
        assert terminal.finish() == 0
        assert terminal.process.stdout.read() == b" mat\n"
    assert re.search("␣bed .* ✕ constraint", terminal.text)
    assert re.search("▸ ␣mat .* drawn", terminal.text)


def test_preparing_shows_a_bar_that_then_goes(tiny, fresh_cache):
    with Terminal("generate", PROMPT, "-m", tiny, "-n", 1, "--no-live", "--echo", columns=200) as terminal:
        terminal.wait_for("% Preparing")
        terminal.finish()
    assert "Preparing" not in terminal.text
    assert terminal.lines[0].startswith(PROMPT)


def test_no_text_on_a_terminal_is_a_hint_and_not_a_hang():
    with Terminal("generate") as terminal:
        assert terminal.finish() == 2
    assert "Give some text" in terminal.text


@given(pieces=st.lists(st.text("ab 日\n\t", max_size=9), max_size=20), width=st.integers(4, 20))
def test_wrapping_keeps_every_character_within_the_width(pieces, width):
    flow = Flow(width)
    for piece in pieces:
        flow.add(piece)
    rows = [*flow.done, flow.row]
    assert max(map(length, rows)) <= width
    assert "".join(text for row in rows for text, _ in row).replace(" ", "") == "".join("".join(pieces).split())


def test_the_live_view_names_each_filter_and_shows_what_the_temperature_alone_does(tiny, model):
    with Terminal("generate", PROMPT, "-m", tiny, "-t", 1.5, "-n", 1, "--seed", 1) as terminal:
        terminal.finish()
    best = model.inspect(PROMPT, temperature=1.5).positions[0].top_logprobs[0]
    assert "sampled with temperature 1.5, top-k 40, top-p 0.95" in terminal.text
    assert re.search(
        rf"model  temp only *sampled\n.* {percent(best.prob)} +{percent(best.sample_prob)} ", terminal.text
    )
