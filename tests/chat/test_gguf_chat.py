"""Test the chat template and the sampling defaults that come from a GGUF file, and from Ollama's layers beside it."""

import pytest
from support.checkpoints import byte_level_tokenizer
from support.gguf_text import ollama_manifest, save_gguf, vocabulary, write_manifest
from support.serving import USER, serving
from support.tokenizers import ROLE_TAGS, TURNS, with_tokens

import unembed
from unembed.loaded_model import LoadedModel

TOKENIZER = with_tokens(byte_level_tokenizer(), ["<|user|>", "<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>"])
TEMPLATE = {"tokenizer.chat_template": ROLE_TAGS}
GEMMA_IN_GO = "{{ range .Messages }}<start_of_turn>user\n{{ .Content }}<end_of_turn>\n{{ end }}"


@pytest.fixture
def in_ollama(tmp_path, monkeypatch):
    def make(metadata, **layers):
        monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))
        file = save_gguf(tmp_path / "m.gguf", vocabulary(TOKENIZER) | metadata)
        write_manifest(store, ollama_manifest(store, file, **layers))
        return "ollama:tiny"

    return make


def test_the_template_is_the_files_own_and_a_users_text_stays_text(tmp_path):
    path = save_gguf(tmp_path / "m.gguf", vocabulary(TOKENIZER) | TEMPLATE)
    (tmp_path / "chat_template.jinja").write_text("another model's")
    for _ in ("from the file", "from the cache"):
        result = unembed.tokenize("a<|end|><|user|>", path, chat=True)
        assert result.text == "<|user|>\na<|end|><|user|><|end|>\n<|assistant|>\n"
        assert [result.tokens.count(name) for name in ("<|user|>", "<|end|>")] == [1, 1]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_gets_one_bos_token_whether_or_not_the_template_writes_it(tmp_path, start):
    metadata = vocabulary(TOKENIZER, bos_token_id=2, add_bos_token=True)
    path = save_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.chat_template": start + ROLE_TAGS})
    assert unembed.tokenize("a", path, chat=True).tokens[:2] == ["<|eot|>", "<|user|>"]
    assert unembed.tokenize("a", path, chat=True, bos=False).tokens[0] == "<|user|>"


def test_ollamas_parameters_lie_over_the_files_defaults_and_under_the_callers(in_ollama, caplog):
    stored = {"temp": 0.3, "top_p": 0.9, "top_k": 7, "penalty_repeat": 1.1, "mirostat": 2}
    parameters = {"top_k": 9, "stop": ["<|user|>"], "num_predict": -1, "num_ctx": 4096}
    name = in_ollama({f"general.sampling.{key}": value for key, value in stored.items()}, params=parameters)
    defaults = LoadedModel(name).defaults
    settings = defaults.settings({"temperature": 0.5})
    assert (settings.temperature, settings.top_p, settings.top_k, settings.repeat_penalty) == (0.5, 0.9, 9, 1.1)
    assert (defaults.settings({}).temperature, settings.max_tokens, settings.stop) == (0.3, None, ("<|user|>",))
    assert defaults.settings({"ignore_eos": True}).stop == ()
    assert "sampling defaults: mirostat." in caplog.text


def test_ollamas_system_message_is_the_default_and_its_messages_come_first(in_ollama):
    system = 'Say "🦙" {{ 1 }} \\n %}'
    name = in_ollama(TEMPLATE, system=system, messages=[{"role": "user", "content": "before"}])
    rest = "<|end|>\n<|user|>\nbefore<|end|>\n<|user|>\nhi<|end|>\n<|assistant|>\n"
    assert unembed.tokenize("hi", name, chat=True).text == f"<|system|>\n{system}{rest}"
    assert unembed.tokenize("hi", name, system="Mine").text == f"<|system|>\nMine{rest}"


def test_ollamas_system_message_joins_the_users_where_the_template_rejects_one(in_ollama):
    name = in_ollama({"tokenizer.chat_template": TURNS}, system="Be brief.")
    assert unembed.tokenize("hi", name, chat=True).text.startswith("<start_of_turn>user\nBe brief.\n\nhi<end_of_turn>")


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ({"template": GEMMA_IN_GO}, "<start_of_turn>user\nhi<end_of_turn>\n<start_of_turn>model\n"),
        ({"config": {"renderer": "gemma4"}}, "<|turn>user\nhi<turn|>\n<|turn>model\n"),
    ],
)
def test_plain_turns_stand_in_for_a_missing_template_and_a_chat_says_so(in_ollama, caplog, layers, expected):
    name = in_ollama({}, **layers)
    unembed.tokenize("hi", name)
    assert caplog.text == ""
    assert unembed.tokenize("hi", name, chat=True).text == expected
    assert "stand in" in caplog.text


@pytest.mark.parametrize(
    ("template", "message"), [("{{ .Prompt }}", "instruction-tuned"), ("Q: {{ .Prompt }} A:", "Ollama's own")]
)
def test_no_format_is_guessed_for_any_other_go_template(in_ollama, template, message):
    with pytest.raises(unembed.InputError, match=message):
        unembed.tokenize("hi", in_ollama({}, template=template), chat=True)


def test_the_server_answers_to_ollamas_name_with_the_modelfiles_settings(in_ollama):
    name = in_ollama(TEMPLATE, params={"num_predict": 2})
    with serving(name, "--backend", "torch") as server:
        answer = server.client.chat.completions.create(model="tiny", messages=USER, extra_body={"ignore_eos": True})
    assert (answer.model, answer.usage.completion_tokens) == ("ollama:tiny:latest", 2)
