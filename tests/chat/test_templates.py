import os
from types import MappingProxyType
from unittest.mock import Mock

import numpy as np
import pytest
import transformers
from support.checkpoints import edit_json
from support.running import error_message, json_lines, run, run_json

import unembed
from unembed.chat import sandbox
from unembed.settings.call import Settings

USER = {"role": "user", "content": "Héllo <b>\n there"}
CONVERSATIONS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER],
    [USER, {"role": "assistant", "content": "Hi."}, USER],
]
TEMPLATE = """{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
    {% if loop.index > 9 %}{% break %}{% endif %}
{{ message | tojson }}{% generation %}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and not tools %}{{ strftime_now('%Y') }}:{% endif %}"""


def assert_same_ids(folder, tokenizer):
    for messages in CONVERSATIONS:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert unembed.Model(folder).prompts.encode_for_generation(messages, Settings()).ids == expected


def test_a_real_template_gives_the_ids_transformers_gives():
    folder = unembed.Model("smollm2-instruct").checkpoint.folder
    assert_same_ids(folder, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("place", ["chat_template.jinja", "chat_template.json", "string", "named list"])
def test_templates_are_found_wherever_they_are_kept(folder, place):
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|end|>", "__type": "AddedToken"})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, chat_template=TEMPLATE)
    if place.endswith(".jinja"):
        (folder / place).write_text(TEMPLATE)
    else:
        named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
        path = folder / (place if place.endswith(".json") else "tokenizer_config.json")
        edit_json(path, chat_template=named if place == "named list" else TEMPLATE)
    assert_same_ids(folder, tokenizer)
    with pytest.raises(unembed.InputError, match="no tools"):
        unembed.Model(folder).generate([{"role": "tool", "content": ""}])


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.pop() }}",
        "{% if %}",
        "{{ dict.mro() }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n._x = 1 %}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** 999999999 }}",
        "{{ messages[0].content * 1500000000 }}",
        "{{ 'a' | center(90000000) }}",
        "{% set n = namespace(s='a') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
)
def test_a_template_stays_in_its_sandbox(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(unembed.CheckpointError, match="chat template"):
        unembed.Model(folder).generate([USER])


def test_a_template_that_runs_out_of_memory_takes_none_from_the_next():
    with pytest.raises(unembed.CheckpointError, match="memory"):
        sandbox.render("{{ text * 1500000000 }}", {"text": "a"})
    assert sandbox._sandboxes[os.getpid()]._worker.poll() is not None
    assert sandbox.render("{{ 1 + 1 }}", {}) == "2"


def test_a_template_that_runs_out_of_memory_is_tried_only_once(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content * 1500000000 }}")
    monkeypatch.setattr(sandbox, "render", render := Mock(wraps=sandbox.render))
    with pytest.raises(unembed.CheckpointError, match="memory"):
        unembed.Model(folder).generate([USER])
    assert render.call_count == 1


def test_a_template_sees_plain_data_only(folder, tmp_path):
    message = USER | {"file": tmp_path / "made", "count": np.int64(3), "lookup": MappingProxyType({"a": (1, 2)})}
    (folder / "chat_template.jinja").write_text(
        "{{ messages[0].file }} {{ messages[0].count }} {{ messages[0].lookup }}"
    )
    assert (
        unembed.Model(folder).prompts.encode_for_generation([message], Settings()).text
        == f"<{type(folder).__name__}> 3 {{'a': [1, 2]}}"
    )
    (folder / "chat_template.jinja").write_text("{{ messages[0].file.touch() }}")
    with pytest.raises(unembed.CheckpointError, match="chat template"):
        unembed.Model(folder).generate([message])
    assert not (tmp_path / "made").exists()


def test_chat_without_a_template_is_rejected(tiny):
    assert "no chat template" in error_message("generate", "hi", "--chat", "-m", tiny)


def test_chat_through_every_command():
    chat = ("--chat", "--system", "Answer briefly.")
    question = "What is the capital of France?"
    answer = run_json("generate", *chat, "--temp", 0, stdin=f"{question}\n")
    assert (answer["model"], answer["finish_reason"]) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "eos")
    assert "Paris" in answer["text"]
    assert "Answer briefly." in answer["prompt"]

    first = answer["tokens"][0]
    assert run_json("inspect-logits", question, *chat)["positions"][0]["top_logprobs"][0]["logprob"] == first["logprob"]
    scored = run_json("unembed", "score", first["token"], "--context", question, *chat)
    ranked = run_json("unembed", "score", question, "--choice", first["token"], *chat)
    [row] = json_lines(run("unembed", "score", "--batch", "--choice", first["token"], *chat, stdin=question).out)
    assert scored["logprob"] == ranked["choices"][0]["logprob"] == row["choices"][0]["logprob"] == first["logprob"]

    nulls = f'{{"text": "{question}", "prompt": null, "context": null, "choice": null}}'
    assert json_lines(run("unembed", "score", "--batch", "--choice", first["token"], *chat, stdin=nulls).out) == [row]

    rows = f'"{question}"\n{{"messages": [{{"role": "user", "content": "{question}"}}]}}\n'
    results = json_lines(run("generate", "--batch", *chat, "--temp", 0, stdin=rows).out)
    assert [result["text"] for result in results] == [answer["text"]] * 2
