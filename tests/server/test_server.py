"""The server, through OpenAI's own client."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.checkpoints import edit_json, save_random, sentencepiece_tokenizer
from support.running import TIMEOUT_SECONDS, cpu_seconds, error_message, needs_posix, run_json
from support.serving import USER, ask, serving

import unembed

UNCUT = {"top_k": 0, "top_p": 1}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("served"), max_position_embeddings=40_000)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    )
    edit_json(folder / "generation_config.json", temperature=1.3, max_new_tokens=21)
    return unembed.load(folder)


@pytest.fixture(scope="module")
def server(local):
    with serving(local.checkpoint.folder) as running:
        yield running


def wait_until_idle(server):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while json.loads(ask(server, "/health").body)["queued"]:
        assert time.monotonic() < deadline


def test_a_text_is_the_commands_for_the_same_seed_with_the_models_own_defaults(server, local):
    options = ("The cat", "-m", local.checkpoint.folder, "--seed", 3, "--top-k", 0, "--top-p", 1)  # as OpenAI has them
    for reply, printed in (
        (server.complete("The cat", seed=3), run_json("generate", *options)),
        (server.chat(seed=3), run_json("generate", *options, "--chat")),
    ):
        type(reply).model_validate(reply.to_dict(), strict=True)
        [choice] = reply.choices
        assert (choice.text if isinstance(reply, Completion) else choice.message.content) == printed["text"]
        assert (reply.usage.to_dict(), choice.finish_reason) == (printed["usage"], "length")
        assert reply.usage.completion_tokens == 21


def test_concurrent_requests_never_change_each_others_text(server, local):
    def served(i):
        chunks = server.complete(
            "The cat " * (i % 5) + str(i), seed=i, top_p=0.9, stream=True, extra_body={"top_k": -1}
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(served, range(48)))
    assert texts == [local.generate("The cat " * (i % 5) + str(i), seed=i, top_p=0.9, top_k=0).text for i in range(48)]


def test_lists_of_prompts_and_n(server, local):
    for prompts in (["a", "b c"], [[5], [6, 7]]):
        reply = server.complete(prompts, n=2, seed=8, max_tokens=4)
        expected = [
            local.generate(prompt, seed=seed, max_tokens=4, **UNCUT).text for prompt in prompts for seed in (8, 9)
        ]
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 16)


@pytest.mark.parametrize(
    ("options", "reason", "count"),
    [
        ({"max_tokens": 3}, "length", 3),
        ({"max_completion_tokens": 2}, "length", 2),
        ({"logit_bias": {"1": 100}}, "stop", 1),
        ({"stop": "qq", "extra_body": {"logit_bias": {"q": 100}}}, "stop", 2),
    ],
)
def test_a_stream_ends_with_the_true_reason_and_usage_and_joins_to_the_whole(server, options, reason, count):
    options |= {"seed": 1, "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(server.chat(**options).to_dict()).choices[0]
    *chunks, usage = server.chat(stream=True, stream_options={"include_usage": True}, **options)
    choices = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert [choice.finish_reason for choice in choices] == [None] * (count + 1) + [reason]
    assert (choices[0].delta.role, usage.choices, usage.usage.completion_tokens) == ("assistant", [], count)
    assert ("".join(choice.delta.content or "" for choice in choices), reason) == (
        whole.message.content,
        whole.finish_reason,
    )
    assert [entry for choice in choices[1:-1] for entry in choice.logprobs.content] == whole.logprobs.content
    spelled = b"".join(bytes(entry.bytes) for entry in whole.logprobs.content)
    assert (spelled.decode(errors="replace"), len(whole.logprobs.content)) == (
        whole.message.content,
        count if reason == "length" else 0,
    )
    assert all(len(entry.top_logprobs) == 2 for entry in whole.logprobs.content)
    assert all(chunk.usage is None for chunk in server.chat(stream=True, **options))


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("text", ["The cat é sat", "The cat "])
def test_echo_has_the_prompts_logprobs_and_the_right_offsets(server, local, text, as_ids, max_tokens):
    prompt = local.tokenizer.encode(text) if as_ids else text
    options = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "seed": 1, "extra_body": {"regex": "[a-z]{9}"}}
    [choice] = server.complete(prompt, **options).choices
    found, scored = choice.logprobs, local.score(text.strip(), bos=False, top=2).tokens
    assert choice.text.startswith(text)
    assert found.token_logprobs[: len(scored) + 1] == [None, *(token.logprob for token in scored)]
    assert found.top_logprobs[1] == {each.token: each.logprob for each in [*scored[0].top_logprobs, scored[0]]}
    for token, offset in zip(found.tokens, found.text_offset, strict=True):
        assert choice.text.startswith("é" if "\\x" in token else token, offset)
    assert choice.text.endswith(found.tokens[-1])
    chunks = [chunk.choices[0] for chunk in server.complete(prompt, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == found.text_offset


def test_echo_offsets_leave_out_a_start_token_and_an_added_space(tmp_path):
    unembed.load(save_random(tmp_path, tokenizer=sentencepiece_tokenizer(), bos_token_id=1))
    with serving(tmp_path) as server:
        [choice] = server.complete("The cat sat", echo=True, logprobs=0, max_tokens=0).choices
        assert (choice.text, choice.logprobs.text_offset) == ("The cat sat", [0, 0, 3, 7])
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.chat()


def test_prompt_logprobs_and_tokenizing_in_vllms_shapes(server, local):
    [choice] = server.complete("The cat", max_tokens=1, extra_body={"prompt_logprobs": 0}).choices
    [cat] = local.score("The cat", bos=False).tokens
    assert choice.prompt_logprobs == [
        None,
        {str(cat.id): {"logprob": cat.logprob, "rank": cat.rank, "decoded_token": " cat"}},
    ]
    tokens = json.loads(ask(server, "/tokenize", {"prompt": "The cat"}).body)["tokens"]
    assert json.loads(ask(server, "/detokenize", {"tokens": tokens}).body) == {"prompt": "The cat"}
    assert json.loads(ask(server, "/tokenize", {"messages": USER}).body)["count"] == server.chat().usage.prompt_tokens
    assert [card.id for card in server.client.models.list()] == [local.name]


def test_response_format_is_enforced_and_content_may_be_parts(server, local):
    class Pet(pydantic.BaseModel):
        is_cat: bool

    reply = server.client.chat.completions.parse(model=local.name, messages=USER, response_format=Pet, max_tokens=50)
    assert isinstance(reply.choices[0].message.parsed, Pet)
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    parts = [{"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]}, *USER]
    expected = local.generate([{"role": "system", "content": "a\nb"}, *USER], seed=1, **UNCUT).text
    assert server.chat(parts, seed=1, tools=[], user="me").choices[0].message.content == expected


@pytest.mark.parametrize(
    ("options", "status", "named"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, 400, "tools"),
        ({"functions": [{"name": "f"}]}, 400, "functions"),
        ({"reasoning_effort": "extreme"}, 400, "reasoning_effort"),
        ({"n": 129}, 400, "n"),
        ({"top_p": 7}, 400, "top_p"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"response_format": {"type": "xml"}}, 400, "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages"),
        ({"extra_body": {"json_schema": "schema.json"}}, 400, "json_schema"),
        ({"extra_body": {"model": "gpt2"}}, 404, "model"),
        ({"extra_body": {"user": "x" * (5 << 20)}}, 413, None),
    ],
)
def test_what_cannot_be_done_is_a_4xx_that_names_it(server, options, status, named):
    with pytest.raises(openai.APIStatusError) as caught:
        server.chat(**options)
    assert (caught.value.status_code, caught.value.param) == (status, named)


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff", b"[" * 99999, {"prompt": [[]]}, {"prompt": [9999]}, {"prompt": "\ud800"}]
)
def test_a_bad_body_is_a_400(server, body):
    reply = ask(server, "/v1/completions", body)
    assert (reply.status, json.loads(reply.body)["error"]["type"]) == (400, "invalid_request_error")
    assert json.loads(ask(server, "/nothing").body)["error"]["message"].startswith("Not Found")


def sent(server, body):
    """A connection whose reply nobody reads."""
    connection, data = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body).encode()
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_clients_that_leave_free_their_rows(server, stream):
    clients = [
        sent(server, {"prompt": "a", "n": 128, "max_tokens": 30_000, "ignore_eos": True, "stream": stream})
        for _ in range(4)
    ]
    while json.loads(ask(server, "/health").body)["queued"] < 512:
        time.sleep(0.01)
    with pytest.raises(openai.RateLimitError):
        server.chat()
    for client in clients:
        client.close()
    wait_until_idle(server)  # which 15 million tokens would not be
    time.sleep(0.2)
    before = cpu_seconds(server.process.pid)
    time.sleep(1)
    assert cpu_seconds(server.process.pid) - before < 0.03


def test_a_reader_that_has_stalled_holds_nobody_up(server):
    with sent(
        server, {"prompt": "a", "n": 8, "max_tokens": 1500, "ignore_eos": True, "logprobs": 20, "stream": True}
    ) as stalled:
        stalled.recv(1)
        assert server.chat().choices
        wait_until_idle(server)


@pytest.mark.parametrize(
    "headers", [{"Host": "rebound.example:8000"}, {"Origin": "https://other.example"}, {"Origin": "null"}]
)
def test_a_web_page_on_another_origin_or_under_a_rebound_name_gets_nothing(server, headers):
    bodies = {"/v1/completions": {"prompt": "a"}, "/v1/responses": {"input": "a"}, "/v1/models": None}
    for reply in (ask(server, path, body, **headers) for path, body in bodies.items()):
        assert (reply.status, list(json.loads(reply.body))) == (403, ["error"])
        assert not [name for name in reply.headers if name.lower().startswith("access-control")]


def test_a_port_out_of_range_is_refused():
    assert "0 to 65535" in error_message("unembed", "serve", "--port", 70_000)


def test_a_key_and_allowed_origins_and_hosts(local):
    assert "--api-key" in error_message("unembed", "serve", "--host", "0.0.0.0", "-m", local.checkpoint.folder)
    page = "https://page.example"
    with serving(
        local.checkpoint.folder, "--api-key", "k", "--allow-origin", page, "--allow-host", "llm.example", key="k"
    ) as server:
        assert server.chat().choices
        assert [ask(server, path).status for path in ("/health", "/v1/models", "/v1/responses/a")] == [200, 401, 401]
        assert ask(server, "/v1/models", Authorization="Bearer wrong").status == 401
        assert ask(server, "/v1/models", Authorization="Bearer k", Host="llm.example").status == 200
        asking = {"method": "OPTIONS", "Origin": page, "Access-Control-Request-Method": "POST"}
        assert ask(server, "/v1/completions", **asking).headers["Access-Control-Allow-Origin"] == page


@needs_posix
def test_sigterm_finishes_running_requests_and_no_prompt_is_logged(local):
    with serving(local.checkpoint.folder) as server:
        stream = server.complete("secret", stream=True, max_tokens=3000, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert len(list(stream)) == 3000
        assert (server.process.wait(TIMEOUT_SECONDS), server.process.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("theirs", "meant"),
    [
        ({"top_p": 0}, {"temperature": 0}),
        ({"do_sample": False, "max_new_tokens": 3}, {"temperature": 0, "max_tokens": 3}),
        ({"n_predict": 2, "stop": [""], "mirostat": 0, "skip_special_tokens": True}, {"max_tokens": 2}),
        tuple({"messages": [*USER, {"role": "assistant", "content": content}, *USER]} for content in (None, "")),
    ],
)
def test_what_other_clients_send_by_default_is_served(server, theirs, meant):
    replies = [ask(server, "/v1/chat/completions", {"messages": USER, "seed": 1} | body) for body in (theirs, meant)]
    assert json.loads(replies[0].body)["choices"] == json.loads(replies[1].body)["choices"]
