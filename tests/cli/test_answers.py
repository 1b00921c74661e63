"""Reasoning and tool calls on the command line: in a pipe, a terminal, a batch and a chat."""

import csv
import json
import re

import pytest
from support.running import error_message, json_lines, run, run_json
from support.terminal import Terminal
from support.thinker import CALLS, FUNCTIONS, QUESTION, REASONING, TEXT, TOOLS

from unembed.cli.setting_options import parse_settings
from unembed.settings.call import SETTINGS, checked
from unembed.views.lines import percent

SHOWN = [r"(thinking) I must \x1b[2J ask.", "", TEXT, '→ rain {"city": "Köln"}', "→ time {}"]


@pytest.fixture
def options(thinker, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    return "-m", thinker.checkpoint.folder, "--tools", tmp_path / "tools.json"


def test_a_pipe_gets_the_text_and_a_line_for_each_call_and_json_has_the_reasoning_too(options):
    text, *calls = run("generate", QUESTION, *options).out.splitlines()
    assert (text, list(map(json.loads, calls))) == (TEXT, CALLS)
    result = run_json("generate", QUESTION, *options)
    assert (result["reasoning"], result["text"], result["finish_reason"]) == (REASONING, TEXT, "tool_calls")
    assert [call["arguments"] for call in result["tool_calls"]] == [call["arguments"] for call in CALLS]


def test_a_limit_that_ends_the_thinking_is_explained(options):
    done = run("generate", QUESTION, *options, "-n", 4)
    assert (done.out, "--think-tokens" in done.err) == ("\n", True)


@pytest.mark.parametrize("live", ["--live", "--no-live"])
def test_a_terminal_shows_each_part_and_only_the_reasoning_is_dim(options, live):
    with Terminal("generate", QUESTION, *options, live, env={"NO_COLOR": "1"}) as terminal:
        assert terminal.finish() == 0
    assert "\n".join(SHOWN) in terminal.text
    dim = "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", terminal.raw.decode()))
    assert (SHOWN[0] in dim, TEXT in dim) == (True, False)


def test_a_tools_file_may_hold_a_request_or_one_tool_and_anything_else_is_refused(tmp_path):
    for content, expected in (({"tools": TOOLS, "model": "m"}, TOOLS), (FUNCTIONS[0], TOOLS[:1])):
        (tmp_path / "tools.json").write_text(json.dumps(content))
        assert checked(parse_settings({"tools": str(tmp_path / "tools.json")})) == checked({"tools": expected})
    assert "--tools must be a list" in error_message("generate", "a", "--tools", '{"city": 1}')


def test_a_table_has_columns_for_reasoning_and_calls_and_can_be_resumed(thinker, tmp_path):
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "tools"], *[[QUESTION, json.dumps(TOOLS)]] * 2])
    batch = "generate", "--batch", tmp_path / "in.csv", "-m", thinker.checkpoint.folder, "-o", tmp_path / "out.csv"
    run(*batch)
    whole = (tmp_path / "out.csv").read_bytes()
    for row in csv.DictReader(whole.decode().splitlines()):
        assert (row["text"], row["reasoning"]) == (TEXT, REASONING.replace("\x1b", r"\x1b"))
        assert json.loads(row["tool_calls"]) == CALLS
    (tmp_path / "out.csv").write_bytes(whole[:-30])
    run(*batch, "--resume")
    assert (tmp_path / "out.csv").read_bytes() == whole
    plain = run("generate", "--batch", "-m", thinker.checkpoint.folder, "-n", 1, "--format", "csv", stdin="a").out
    assert plain.startswith("prompt,row,text,finish_reason,error\n")


def test_a_chat_takes_results_and_can_be_cleared_and_left(options, tmp_path):
    lines = [
        QUESTION,
        "/set max_tokens 1",
        "/result yes",
        "/result noon",
        "/set max_tokens",
        "/clear",
        QUESTION,
        "/bye",
        "more",
    ]
    first, second, again = json_lines(run("unembed", "chat", *options, "--format", "json", stdin="\n".join(lines)).out)
    assert second["prompt"].index("tool:yes") < second["prompt"].index("tool:noon")
    assert (again["prompt"], again["reasoning"]) == (first["prompt"], REASONING)
    assert "No tool call is waiting" in error_message("unembed", "chat", *options, stdin="/result yes")


def test_a_chat_in_a_terminal_asks_for_results_and_lists_settings_in_whole_words(options):
    with Terminal("unembed", "chat", *options, columns=50) as terminal:
        for line, awaited in ((QUESTION, "what rain"), ("/result yes", "what time"), ("/set", "speculate.")):
            terminal.wait_for_prompt()
            terminal.press(f"{line}\r")
            terminal.wait_for(awaited)
    assert "\n".join(SHOWN) in terminal.text
    assert all(name in terminal.text for name in SETTINGS)


def test_inspect_logits_shows_how_likely_a_call_is(options, thinker):
    chance = thinker.inspect(QUESTION, tools=TOOLS).tool_call
    shown = run("inspect-logits", QUESTION, *options).out.partition("── Tool call")[2].splitlines()
    assert percent(chance.prob) in shown[1]
    assert [line.split()[:2] for line in shown[3:]] == [[tool.name, percent(tool.prob)] for tool in chance.tools]
    table = run("inspect-logits", "--batch", *options, "--format", "csv", "--top", 1, stdin=QUESTION).out
    assert [float(row["call_prob"]) for row in csv.DictReader(table.splitlines())] == [chance.prob]
