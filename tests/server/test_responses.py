"""The Responses API with plain text, checked against the types of OpenAI's client. See test_tools.py for the rest."""

import json
import math
from itertools import groupby

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import edit_json, save_random
from support.serving import USER, ask, respond, response_events, serving

import unembed
from unembed.server.errors import ApiError
from unembed.server.responses.store import ResponseStore, StoredResponse

LETTERS = {"regex": "[xyzq]{12}", "seed": 1}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("served"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    )
    edit_json(folder / "generation_config.json", max_new_tokens=50)
    return unembed.load(folder)


@pytest.fixture(scope="module")
def server(local):
    with serving(local.checkpoint.folder, "--alias", "other") as running:
        yield running


def assert_answers(response, local, *turns):
    """Assert that a response has the text and the counts that Python gives for these roles and contents."""
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = local.generate(messages, temperature=1, top_k=0, top_p=1, **LETTERS)
    assert (response.status, response.output_text) == ("completed", expected.text)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        expected.usage.prompt_tokens,
        expected.usage.completion_tokens,
    )


def test_instructions_and_a_developers_message_are_one_system_message(server, local):
    parts = [{"type": "input_text", "text": text} for text in "bc"]
    response = respond(server, instructions="a", input=[{"role": "developer", "content": parts}, *USER], **LETTERS)
    assert_answers(response, local, ("system", "a\n\nb\nc"), ("user", "The cat"))
    assert (response.instructions, response.model, response.temperature) == ("a", local.name, 1)


def test_a_conversation_goes_on_by_id_by_items_or_by_reference_without_the_old_instructions(server, local):
    first = respond(server, instructions="Be brief", input="one", **LETTERS)
    turns = ("user", "one"), ("assistant", first.output_text), ("user", "two")
    one, two = ({"role": "user", "content": text} for text in ("one", "two"))
    for answer in (first.output[0].to_dict(), {"type": "item_reference", "id": first.output[0].id}):
        assert_answers(respond(server, input=[one, answer, two], **LETTERS), local, *turns)
    second = respond(server, previous_response_id=first.id, input="two", **LETTERS)
    assert_answers(second, local, *turns)
    assert "twice" in ask(server, "/v1/responses", {"input": [answer, answer]}).body.decode()

    assert server.client.responses.retrieve(first.id).to_dict() == first.to_dict()
    server.client.responses.delete(first.id)
    third = respond(server, previous_response_id=second.id, input="three", **LETTERS)
    assert_answers(third, local, *turns, ("assistant", second.output_text), ("user", "three"))
    for gone in (first, respond(server, input="one", store=False, **LETTERS)):
        with pytest.raises(openai.NotFoundError) as caught:
            server.client.responses.create(previous_response_id=gone.id, input="two")
        assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize(("most", "status"), [(3, "incomplete"), (50, "completed")])
def test_a_stream_has_the_events_in_order_and_joins_to_the_whole_with_its_logprobs(server, most, status):
    body = {"input": "The cat", "max_output_tokens": most, "top_logprobs": 2, **LETTERS}
    events, whole = response_events(server, **body), respond(server, **body)
    assert [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", status),
    ]
    deltas = [event for event in events if event.type.endswith("delta")]
    final = events[-1].response
    assert "".join(event.delta for event in deltas) == final.output_text == whole.output_text
    assert (events[0].response.output, final.output, final.usage) == ([], [events[-2].item], whole.usage)
    assert (whole.status, whole.output[0].status, bool(whole.incomplete_details)) == (status, status, most == 3)
    logprobs = whole.output[0].content[0].logprobs
    chat = server.chat(max_tokens=most, logprobs=True, top_logprobs=2, extra_body=LETTERS).choices[0]
    assert [entry.to_dict() for entry in logprobs] == [entry.to_dict() for entry in chat.logprobs.content]
    assert [entry.logprob for event in deltas for entry in event.logprobs] == [entry.logprob for entry in logprobs]


def test_an_empty_answer_is_still_a_message(server):
    [message] = respond(server, input="a", logit_bias={"1": 100}).output
    assert message.content[0].text == ""


def test_a_stream_that_fails_says_so(server):
    *_, delta, failed = response_events(server, input="a", regex="xq", logit_bias={"q": -math.inf})
    assert (delta.delta, failed.type, failed.response.status) == ("x", "response.failed", "failed")
    assert "token" in failed.response.error.message


def test_the_clients_helpers_get_structured_output_under_an_alias(server):
    class Pet(pydantic.BaseModel):
        is_cat: bool

    with server.client.responses.stream(model="other", input="a", text_format=Pet, extra_body={"seed": 1}) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)


@pytest.mark.parametrize(
    ("body", "param", "named"),
    [
        *(({"tools": [{"type": kind}]}, "tools", f"not {kind!r}") for kind in ("web_search", "file_search", "mcp")),
        ({"tool_choice": {"type": "code_interpreter"}}, "tool_choice", "code_interpreter"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "text"),
        ({"input": [{"role": ["user"], "content": "a"}]}, "input", "role"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input", "call_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "msg_1"),
        ({"input": []}, "input", "empty"),
        ({"input": 1}, "input", "string"),
        ({"instructions": ["a"]}, "instructions", "string"),
        ({"background": True}, "background", "background"),
        ({"conversation": "conv_1"}, "conversation", "conversation"),
        ({"text": {"format": {"type": "xml"}}}, "text.format", "json_schema"),
        ({"reasoning": {"effort": []}}, "reasoning.effort", "medium"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, body, param, named):
    reply = ask(server, "/v1/responses", {"input": "a"} | body)
    error = json.loads(reply.body)["error"]
    assert (reply.status, error["param"]) == (400, param)
    assert named in error["message"]


@given(st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 20)), max_size=20))
def test_the_store_keeps_the_most_recently_used_that_fit_both_limits(steps):
    store, expected = ResponseStore(max_responses=4, max_bytes=1000), {}
    for number, (size, used) in enumerate(steps):
        stored = StoredResponse([], {"id": str(number), "text": "x" * size})
        store.put(stored)
        if len(json.dumps(stored)) <= 1000:
            expected[str(number)] = stored
        while len(expected) > 4 or sum(len(json.dumps(each)) for each in expected.values()) > 1000:
            del expected[next(iter(expected))]
        if str(used) in expected:
            expected[str(used)] = expected.pop(str(used))
            assert store.get(str(used)) == expected[str(used)]
    for name in map(str, range(len(steps))):
        if name in expected:
            assert store.get(name) == expected[name]
        else:
            with pytest.raises(ApiError):
                store.get(name)
