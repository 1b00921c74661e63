"""The calls behind Writing and the output layer. Above all, a command that they show gives what the page shows."""

import json
import shlex
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.browser import call, json_of, messages, serving_page
from support.checkpoints import reference, reference_logprobs, save_random, sentencepiece_tokenizer

import unembed
from unembed.server.ui.calls import ServedModel
from unembed.server.ui.commands import command_after, token_options

SAMPLING = {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.01, "repeat_penalty": 1.2, "seed": 7}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"  # noqa: E501
QUESTION = [{"role": "system", "content": "It's a cat."}, {"role": "user", "content": "-a"}]


@pytest.fixture(scope="module")
def opinionated(tiny, tmp_path_factory):
    """A server whose model can chat, and has sampling defaults that only `generate` would apply by itself."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("opinionated") / "a model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    defaults = {"eos_token_id": 0, "presence_penalty": 5, "no_repeat_ngram_size": 2, "suppress_tokens": [0, 40]}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"do_sample": False}))
    with serving_page("-m", folder) as server:
        yield server


def encoded(server, prompt):
    return call(server, "encode", prompt=prompt, chat=not isinstance(prompt, str))["tokens"]


def ids_of(tokens):
    return [token["id"] for token in tokens]


def odds_of(candidates):
    return [[each.get(key) for key in ("id", "token", "logprob", "sample_prob", "cut_by")] for each in candidates]


def written(server, ids, **body):
    return [line["event"] for line in messages(server, "write", ids=ids, **body) if "event" in line]


@pytest.mark.parametrize(
    ("prompt", "more", "option"),
    [("-it's $HOME\nand `more` ", [], "--"), ("The cat", [200, 5, 131], "--ids"), (QUESTION, [], "--system")],
)
def test_the_shown_command_writes_the_same_tokens(opinionated, prompt, more, option, capfd):
    ids = ids_of(encoded(opinionated, prompt)) + more
    body = {"sampling": SAMPLING, "count": 12, "messages": prompt if prompt is QUESTION else None}
    tokens = written(opinionated, ids, **body)
    command = call(opinionated, "write-command", ids=ids, **body)["command"]
    assert option in shlex.split(command)
    result = json_of(command, capfd)
    assert [(each["id"], each["logprob"]) for each in result["tokens"]] == [(t["id"], t["logprob"]) for t in tokens]


@pytest.mark.parametrize(("name", "token"), [("candidates", 131), ("output-layer", 70)])
def test_the_shown_command_gives_the_same_inspection(opinionated, name, token, capfd):
    answer = call(opinionated, name, ids=ids_of(encoded(opinionated, "The cat")), token=token, sampling=SAMPLING)
    assert json_of(answer["command"], capfd) == answer["inspection"]


def test_each_written_token_is_the_winner_of_the_draw_among_the_candidates_shown_for_it(opinionated):
    ids = ids_of(encoded(opinionated, "The cat"))
    records = written(opinionated, ids, sampling=SAMPLING, count=30)
    tokens = ids_of(records)
    assert len(set(tokens)) < len(tokens) == 30  # A presence penalty would change the draws after a repeat.
    for i, token in enumerate(tokens):
        answer = call(opinionated, "candidates", ids=ids + tokens[:i], token=token, sampling=SAMPLING)
        [position] = answer["inspection"]["positions"]
        assert position["draw"][0]["id"] == token
        asked_for = {each["id"]: each for each in position["top_logprobs"] + position["named"]}.values()
        assert odds_of(records[i]["candidates"]) == odds_of(asked_for)


def test_a_template_is_told_from_a_message_and_its_end_token_ends_an_answer(opinionated):
    tokens = encoded(opinionated, [{"role": "user", "content": "a"}])
    assert [token["token"] for token in tokens if not token["is_markup"]] in (["a"], [" a"])
    flat = {"temperature": 100, "top_k": 0, "top_p": 1, "seed": 5}
    plain, answer = (
        written(opinionated, ids_of(tokens), sampling=flat, count=40, chat=is_chat) for is_chat in (False, True)
    )
    assert (answer[-1]["token"], answer[-1]["is_end"]) == ("<|eot|>", True)
    assert ids_of(plain[: len(answer)]) == ids_of(answer) != ids_of(plain)


def test_typed_and_restored_tokens_have_the_references_probabilities(ui, tiny):
    tokens = encoded(ui, "The cat")
    tokens += call(ui, "append", ids=ids_of(tokens), text=" sat on 日")["tokens"]
    ids = ids_of(tokens)
    expected = reference_logprobs(reference(tiny), ids)
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(
        [expected[i, t] for i, t in enumerate(ids[1:])], abs=1e-3
    )
    assert tokens[0]["logprob"] is None
    assert call(ui, "score", ids=ids, start=0)["tokens"] == tokens
    assert bytes(byte for token in tokens for byte in token["bytes"]).decode() == "The cat sat on 日"


@pytest.mark.parametrize(
    ("name", "body", "problem"),
    [
        ("encode", {"prompt": "cat " * 1000}, "context"),
        ("encode", {"prompt": [{"role": "user", "content": "Hi"}]}, "no chat template"),
        ("encode", {}, "A prompt must be"),
        ("append", {"ids": [5] * 400, "text": "more"}, "full"),
        ("append", {"ids": [5], "text": ""}, "empty"),
        ("score", {"ids": [5, 10**6], "start": 0}, "No token has the id"),
        ("score", {"ids": [5, None], "start": 0}, "ids"),
        ("score", {"ids": [{"role": "user", "content": "Hi"}], "start": 0}, "ids"),
        ("write", {"ids": [], "count": 1}, "ids"),
        ("write", {"ids": [5], "count": 1, "sampling": {"top_p": 7}}, "top_p"),
        ("write", {"ids": [5], "count": 1, "sampling": {"regex": "a"}}, "doesn't apply"),
        ("write-command", {"ids": [-1], "count": 1}, "No token has the id"),
        ("candidates", {"ids": [5], "token": 10**6}, "No token has the id"),
    ],
)
def test_bad_input_is_explained(ui, name, body, problem):
    assert problem in messages(ui, name, **body)[-1]["error"]["message"]


@pytest.fixture(scope="module", params=["byte level", "SentencePiece"])
def served(request, tiny, tmp_path_factory):
    if request.param == "byte level":
        return ServedModel(unembed.Model(tiny), "m")
    return ServedModel(
        unembed.Model(save_random(tmp_path_factory.mktemp("pieces"), tokenizer=sentencepiece_tokenizer())), "m"
    )


@given(text=st.text("The cat\n\t-'\\é", min_size=1, max_size=8), more=st.lists(st.integers(0, 270), max_size=2))
def test_a_command_has_text_only_where_that_means_the_same_tokens(served, text, more):
    prompts = served.model.prompts
    ids = prompts.encode_text(text, None, heal_space=False).ids + more
    words = shlex.split(command_after("generate", served, ids))
    if "--ids" in words[3:-1]:
        assert words[-1] == ",".join(map(str, ids))
    else:
        assert [prompts.encode_text(words[-1], None, heals).ids for heals in (False, True)] == [ids, ids]
    flag, name = token_options(served, ids[-1])
    assert ([name] if flag == "--token-id" else served.model.tokenizer.encode_continuation(name)) == ids[-1:]


def test_an_ordinary_prompt_is_shown_as_text(served):
    assert command_after("generate", served, served.model.tokenize("The cat sat").ids) == "generate -m m 'The cat sat'"
