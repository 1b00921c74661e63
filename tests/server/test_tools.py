"""Reasoning and tool calls, through the chat and Responses APIs."""

import json
from itertools import groupby

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.serving import ask, respond, response_events, serving
from support.thinker import CALLS, FUNCTIONS, QUESTION, REASONING, TEXT, TOOLS, WRITTEN_CALLS

from unembed.server.responses.request import parse_request
from unembed.server.responses.store import ResponseStore, StoredResponse

ASKED = [{"role": "user", "content": QUESTION}]
BODY = {"input": QUESTION, "tools": [{"type": "function", **function} for function in FUNCTIONS], "seed": 1}


@pytest.fixture(scope="module")
def server(thinker):
    with serving(thinker.checkpoint.folder) as running:
        yield running


def chat(server, messages=ASKED, **options):
    reply = server.chat(messages, tools=TOOLS, seed=1, **options)
    return ChatCompletion.model_validate(reply.to_dict(), strict=True)


def as_records(calls):
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]


def spelled(entries):
    return bytes(byte for entry in entries for byte in entry["bytes"]).decode()


def test_a_chat_keeps_reasoning_text_and_calls_apart_with_the_logprobs_of_each(server):
    reply = chat(server, logprobs=True)
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == (REASONING, TEXT)
    assert (as_records(call.function for call in choice.message.tool_calls), choice.finish_reason) == (
        CALLS,
        "tool_calls",
    )
    logprobs = choice.logprobs.to_dict()
    assert spelled(logprobs["content"]) == TEXT + WRITTEN_CALLS
    assert spelled(logprobs["reasoning_content"]) == f"<think>{REASONING}</think>"
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(logprobs["reasoning_content"])


def test_the_client_joins_a_chats_stream_to_the_whole(server):
    [whole] = chat(server, logprobs=True).choices
    with server.client.chat.completions.stream(model="", messages=ASKED, tools=TOOLS, seed=1, logprobs=True) as stream:
        chunks = [ChatCompletionChunk.model_validate(each.chunk.to_dict()) for each in stream if each.type == "chunk"]
        [joined] = stream.get_final_completion().choices
    assert (joined.message.reasoning_content, joined.message.content) == (REASONING, TEXT)
    for call, expected in zip(joined.message.tool_calls, whole.message.tool_calls, strict=True):
        assert (call.id, call.function.arguments) == (expected.id, expected.function.arguments)
    assert as_records(call.function for call in joined.message.tool_calls) == CALLS
    assert (joined.logprobs.content, joined.finish_reason) == (whole.logprobs.content, "tool_calls")
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > len(CALLS)  # as the arguments arrive


@pytest.mark.parametrize(
    ("options", "flat_choice", "names"),
    [
        ({"tool_choice": "none"}, "none", set()),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "required", {"rain", "time"}),
        ({"tool_choice": TOOLS[1]}, {"type": "function", "name": "time"}, {"time"}),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}},
            {"type": "allowed_tools", "mode": "required", "tools": BODY["tools"][1:]},
            {"time"},
        ),
    ],
)
def test_tool_choice_holds_against_the_models_wishes_in_both_apis(server, options, flat_choice, names):
    message = chat(server, **options).choices[0].message
    calls = as_records(call.function for call in message.tool_calls or [])
    assert bool(calls) == bool(names)
    assert {call["name"] for call in calls} <= names
    assert len(calls) == 1 or "parallel_tool_calls" not in options
    assert (message.content is None) == bool(calls)
    output = respond(server, **BODY | options | {"tool_choice": flat_choice}).output
    assert as_records(item for item in output if item.type == "function_call") == calls


def test_the_reasoning_effort_or_a_number_of_tokens_limits_the_thinking(server):
    for effort, expected in (("none", None), ("low", REASONING), ("max", REASONING)):
        message = chat(server, reasoning_effort=effort, max_tokens=25).choices[0].message
        assert message.to_dict().get("reasoning_content") == expected
        first = respond(server, **BODY, reasoning={"effort": effort}, max_output_tokens=25).output[0]
        assert (first.type == "reasoning") == bool(expected)
    message = chat(server, reasoning_effort="high", max_tokens=25, extra_body={"think_tokens": 3}).choices[0].message
    assert REASONING.startswith(message.reasoning_content)
    assert 0 < len(message.reasoning_content) < len(REASONING)


def test_a_responses_stream_has_each_item_in_turn_and_joins_to_the_whole(server):
    events = response_events(server, **BODY)

    def item(*middle):
        return "output_item.added", *middle, "output_item.done"

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call, *call, "completed"]
    assert [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)] == expected
    for response in (respond(server, **BODY), events[-1].response):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text, as_records(calls)) == (REASONING, TEXT, CALLS)
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    for index, (done, whole) in enumerate(
        zip(response.output, [REASONING, TEXT, *(c.arguments for c in calls)], strict=True)
    ):
        deltas = [event for event in events if event.type.endswith("delta") and event.output_index == index]
        assert ("".join(event.delta for event in deltas), {event.item_id for event in deltas}) == (whole, {done.id})


def test_a_call_that_is_cut_short_is_left_out(server):
    most = chat(server).usage.completion_tokens - 4  # which leaves out }, }, </call> and the end token
    [choice] = chat(server, max_tokens=most).choices
    assert (as_records(call.function for call in choice.message.tool_calls), choice.finish_reason) == (
        CALLS[:1],
        "length",
    )
    *_, cut, last = response_events(server, **BODY, max_output_tokens=most)
    assert (cut.item.name, cut.item.status, last.type) == ("time", "incomplete", "response.incomplete")
    assert as_records(last.response.output[2:]) == CALLS[:1]


def test_results_follow_their_calls_in_the_next_prompt_in_both_apis(server):
    message = chat(server).choices[0].message.to_dict()
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Yes<|end|>"} for call in message["tool_calls"]]
    messages = [*ASKED, message, *results]
    ids = json.loads(ask(server, "/tokenize", {"messages": messages, "tools": TOOLS}).body)["tokens"]
    prompt = json.loads(ask(server, "/detokenize", {"tokens": ids}).body)["prompt"]
    assert f"<think>{REASONING}</think>{TEXT}{WRITTEN_CALLS}" in prompt
    assert (prompt.count("tool:Yes<|end|>"), ids.count(1)) == (2, 1)  # Only the template's <|end|> is that token.
    assert chat(server, messages, max_tokens=1).usage.prompt_tokens == len(ids)

    first = respond(server, **BODY)
    outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Yes<|end|>"} for call in first.output[2:]
    ]
    second = BODY | {"previous_response_id": first.id, "input": outputs}
    assert respond(server, **second, max_output_tokens=1).usage.input_tokens == len(ids)
    (store := ResponseStore()).put(StoredResponse(ASKED, first.to_dict()))
    del message["refusal"]
    assert parse_request(second, store).parameters.prompts == [messages]


def test_a_format_applies_after_the_thinking_and_to_no_call(server):
    body = BODY | {"text": {"format": {"type": "json_schema", "name": "n", "schema": {"const": 7}}}}
    response = respond(server, **body, reasoning={"effort": "low"})
    assert (response.output[0].content[0].text, response.output_text) == (REASONING, "7")
    [call] = respond(server, **body, tool_choice={"type": "function", "name": "time"}).output
    assert as_records([call]) == CALLS[1:]
