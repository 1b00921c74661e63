import json
import math
import runpy

import pytest
from support.chat_styles import (
    CLOCK,
    NATIVE,
    QUESTION,
    STYLES,
    WEATHER,
    calling,
    processor_for,
    scripted_model,
    their_text,
    tool,
)
from support.running import ROOT

import unembed

TOOLS = [WEATHER, CLOCK]
CALL = '<ask>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</ask>'
SCRIPT = f'The cat.\n{CALL}\n<ask>\n{{"name": "clock", "arguments": {{}}}}\n</ask>'
GREEDY = {"tools": TOOLS, "temperature": 0}


@pytest.fixture(scope="module", params=["json", "json, markers in pieces"])
def caller(request, styled, tmp_path_factory):
    """A model that says "The cat." and then calls both tools."""
    return scripted_model(tmp_path_factory.mktemp("caller"), styled[request.param], request.param, SCRIPT, tools=TOOLS)


def names(result):
    return [call.name for call in result.tool_calls or ()]


def result_of(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def test_calls_are_parsed_and_streamed_with_their_log_probabilities(caller):
    *steps, result = caller.stream([QUESTION], seed=1, **GREEDY)
    assert (result.text, result.finish_reason) == ("The cat.", "tool_calls")
    assert "".join(step.text for step in steps) == "The cat."
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("weather", {"city": "Oslo"}), ("clock", {})]
    deltas = [delta for step in steps for delta in step.tool_calls]
    assert len(deltas) > 4
    assert "".join(delta.arguments for delta in deltas) == '{"city": "Oslo"}{}'
    assert [delta.id for delta in deltas if delta.id] == [call.id for call in result.tool_calls]
    assert len({call.id for call in result.tool_calls}) == 2
    assert caller.generate([QUESTION], seed=1, **GREEDY).tool_calls == result.tool_calls

    assert b"".join(token.bytes for token in result.tokens if token.part is None) == b"The cat."
    scored = caller.score(
        [token.id for token in result.tokens], context=processor_for(caller, [QUESTION], **GREEDY).prompt.ids
    )
    assert [token.logprob for token in result.tokens] == pytest.approx(
        [each.logprob for each in scored.tokens], abs=1e-4
    )


def test_parallel_calls_can_be_turned_off(caller):
    result = caller.generate([QUESTION], parallel_tool_calls=False, **GREEDY)
    assert (names(result), result.finish_reason) == (["weather"], "tool_calls")


def test_a_call_that_is_cut_short_is_left_out(caller):
    result = caller.generate([QUESTION], max_tokens=len(caller.tokenizer.encode(SCRIPT)) - 15, **GREEDY)
    assert (result.text, names(result), result.finish_reason) == ("The cat.", ["weather"], "length")


def test_a_stop_string_does_not_cut_a_call(caller):
    result = caller.generate([QUESTION], stop=["Oslo", ".x"], **GREEDY)
    assert (result.text, names(result)) == ("The cat.", ["weather", "clock"])


@pytest.mark.parametrize(
    "choice",
    [
        "clock",
        {"type": "function", "function": {"name": "clock"}},
        {"type": "function", "name": "clock"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}},
    ],
)
def test_a_choice_of_tool_is_obeyed_even_by_a_random_model(styled, choice):
    result = styled["python"].generate([QUESTION], tools=TOOLS, tool_choice=choice, think_tokens=0, seed=0)
    assert (set(names(result)), result.text, result.finish_reason) == ({"clock"}, "", "tool_calls")


@pytest.mark.parametrize("style", ["json", "json, markers in pieces"])
def test_with_the_choice_none_the_tools_are_not_shown_and_no_call_can_start(styled, style, tmp_path):
    model = scripted_model(tmp_path, styled[style], style, CALL)
    assert model.generate([QUESTION], temperature=0).text == CALL
    result = model.generate([QUESTION], tool_choice="none", **GREEDY)
    assert ("weather" in result.prompt, "<ask>" in result.text, result.tool_calls) == (False, False, None)


def test_a_token_cannot_run_past_a_marker_into_a_malformed_call(styled):
    model = styled["no tools"]
    processor = processor_for(model, [QUESTION], tools=TOOLS)
    assert processor.allowed(processor.prompt.ids + model.tokenizer.encode("The cat")) is None
    ids = processor.prompt.ids + model.tokenizer.encode("The cat <tool_call")
    forbidden, allowed, then = map(model.tokenizer.inner.token_to_id, (">x", ">\n", "{"))
    assert (~processor.allowed(ids)).nonzero()[0].tolist() == [forbidden]
    assert processor.allowed([*ids, allowed]).nonzero()[0].tolist() == [then]


@pytest.mark.parametrize("style", ["json", "bare json"])
@pytest.mark.parametrize("calls", [True, False])
def test_with_a_schema_the_answer_is_a_call_or_json_as_the_model_prefers(styled, style, calls, tmp_path):
    schema = {"type": "object", "properties": {"name": {"const": "<ask>"}}, "required": ["name"]}
    call = CALL if style == "json" else '{"name": "weather", "with": {"city": "Oslo"}}'
    settings = GREEDY | {"json_schema": schema}
    model = scripted_model(tmp_path, styled[style], style, call if calls else '{"name": "<ask>"}', **settings)
    result = model.generate([QUESTION], **settings)
    assert (names(result), result.text, result.matched) == (
        (["weather"], "", None) if calls else ([], '{"name": "<ask>"}', True)
    )


def test_a_constraint_does_not_push_a_model_that_wants_prose_into_a_call(styled):
    model = styled["json"]
    marker = model.tokenizer.inner.token_to_id("<ask>")
    result = model.generate([QUESTION], choice=["a", "b"], logit_bias={marker: 50}, **GREEDY)
    assert (result.text in ("a", "b"), result.tool_calls) == (True, None)


def test_a_bare_call_may_have_a_tag_before_it_but_no_text(styled, tmp_path):
    call = '{"name": "clock", "with": {}}'
    for index, (before, expected) in enumerate([("<|python_tag|>", ["clock"]), ("Say\n", [])]):
        model = scripted_model(tmp_path / str(index), styled["bare json"], "bare json", before + call, tools=TOOLS)
        assert names(model.generate([QUESTION], **GREEDY)) == expected


@pytest.mark.parametrize("style", NATIVE)
def test_a_tool_loop_is_rendered_as_transformers_renders_it(styled, style):
    answer = calling(("weather", {"city": "Oslo"}))
    expected = their_text(
        styled[style], [QUESTION, answer, result_of("call0", "9")], tools=TOOLS, add_generation_prompt=True
    )
    as_clients_send_it = calling(("weather", '{"city": "Oslo"}'), content=None)
    messages = [QUESTION, as_clients_send_it, result_of("call0", "9")]
    assert processor_for(styled[style], messages, tools=TOOLS).prompt.text == expected


def test_a_template_without_tools_gets_a_generic_form(styled):
    answer = calling(("weather", {"city": "Oslo"}), ("clock", {}), content="Wait.")
    messages = [QUESTION, answer, result_of("call0", "9"), result_of("call1", "10"), QUESTION]
    _, asked, called, told, _ = processor_for(styled["no tools"], messages, tools=TOOLS).prompt.text.split("<|turn|>")
    assert json.dumps(WEATHER) in asked and asked.endswith("\n\nThe cat sat?<|over|>\n")
    assert called.startswith("assistant\nWait.\n" + CALL.replace("ask>", "tool_call>"))
    assert (
        told
        == "user\n<tool_response>\n9\n</tool_response>\n<tool_response>\n10\n</tool_response>\nThe cat sat?<|over|>\n"
    )


@pytest.mark.parametrize("style", STYLES)
def test_descriptions_arguments_and_results_stay_text(styled, style):
    model = styled[style]
    added = {i: each for i, each in model.tokenizer.inner.get_added_tokens_decoder().items() if each.content[0] != ">"}

    def encoded(text):
        tools = [tool("note", text={"type": "string", "description": text})]
        messages = [QUESTION, calling(("note", {"text": text})), result_of("call0", text)]
        return processor_for(model, messages, tools=tools).prompt.ids

    forged = "".join(each.content for each in added.values())
    assert [i for i in encoded(forged) if i in added] == [i for i in encoded("x") if i in added]
    assert model.tokenizer.token_bytes.bytes_of(encoded(forged)).count(forged.encode()) == 3


def test_a_conversation_takes_the_results_of_its_calls(styled, tmp_path):
    chat = styled["name then json"].chat(tmp_path / "s.json", tools=TOOLS, tool_choice="clock", seed=0)
    with pytest.raises(unembed.InputError, match="no tool calls"):
        chat.give_results({})
    *_, result = chat.say("The time?")
    [call] = result.tool_calls
    with pytest.raises(unembed.InputError, match=call.id):
        chat.give_results({"other": "9"})
    chat.set(tool_choice=None, max_tokens=2)
    *_, answer = chat.give_results({call.id: {"hour": 9}})
    assert '<result>{"hour": 9}</result>' in answer.prompt
    *_, again = chat.retry()
    assert again.prompt == answer.prompt
    expected = [result.message, result_of(call.id, '{"hour": 9}'), again.message]
    assert styled["name then json"].chat(tmp_path / "s.json").messages[1:] == expected


def test_inspection_gives_the_chance_of_a_call_and_of_each_tool(styled):
    model, tools = styled["python"], [*TOOLS, tool("clock2")]
    result = model.inspect([QUESTION], tools=tools)

    def logprob(text):
        return model.score(model.tokenizer.encode(text), context=result.prompt_ids).logprob

    assert result.tool_call.logprob == pytest.approx(logprob("<ask>"), abs=1e-4)
    expected = {name: logprob(f"<ask>[{name}(") for name in ("weather", "clock", "clock2")}
    assert {row["name"]: row["logprob"] for row in result.rows("tools")} == pytest.approx(expected, abs=1e-3)
    assert result.tool_call.tools[0].prob == pytest.approx(math.exp(max(expected.values())), rel=1e-2)
    assert model.inspect([QUESTION]).tool_call is None


@pytest.mark.parametrize(
    ("messages", "settings", "problem"),
    [
        ([], {"tools": [{"type": "web_search"}]}, "not 'web_search'"),
        ([], {"tools": [{"name": "two words"}]}, "name must be"),
        ([], {"tools": [CLOCK, CLOCK]}, "Two tools"),
        ([], {"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "type 'object'"),
        ([], {"tools": "clock"}, "list of tool definitions"),
        ([], {"tools": TOOLS, "tool_choice": "watch"}, "'watch', which isn't"),
        ([], {"tool_choice": "required"}, "no `tools`"),
        ([], {"tools": TOOLS, "ignore_eos": True}, "can't be combined"),
        ([calling(("clock", {}))], {}, "add each result"),
        ([calling(("clock", '{"a": ')), QUESTION], {}, "must be a JSON object"),
    ],
)
def test_bad_tools_and_calls_are_rejected(styled, messages, settings, problem):
    with pytest.raises(unembed.InputError, match=problem):
        styled["json"].generate([QUESTION, *messages], **settings)


@pytest.mark.large
@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_second_turn_of_a_real_tool_loop_computes_only_its_new_tokens(name, monkeypatch):
    model = unembed.load(name)
    chat = model.chat(tool_choice="weather", speculate=False, max_tokens=80, **GREEDY)
    *_, first = chat.say("What is the weather in Oslo?")
    [call] = first.tool_calls

    computed, forward = [], model.backend.forward

    def counted(feeds, *args, **keywords):
        computed.extend(token for _, ids, *_ in feeds for token in ids)
        return forward(feeds, *args, **keywords)

    monkeypatch.setattr(model.backend, "forward", counted)
    chat.set(tool_choice=None, max_tokens=1)
    *_, second = chat.give_results({call.id: "It is sunny."})
    # The first turn's last token was generated but never read.
    assert len(computed) == second.usage.prompt_tokens - first.usage.total_tokens + 1


@pytest.mark.large
def test_the_docs_show_real_output():
    """The page's examples are `py` blocks, which the usual check skips, since their model is a large download."""
    page = (ROOT / "docs/tools.md").read_text().replace("```py\n", "```python\n")
    update = runpy.run_path(str(ROOT / "docs/update.py"))
    examples, variables = update["SCRIPT_EXAMPLE"].findall(page), {}
    assert len(examples) == 3
    assert [update["printed_by"](*example[:2], variables) for example in examples] == [shown for *_, shown in examples]
