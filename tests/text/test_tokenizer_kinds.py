"""Nothing is silently lost between a text and its ids, whatever kind of tokenizer a model has."""

import logging
import math
import re
import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.checkpoints import byte_level_tokenizer, edit_json, save_random
from support.running import error_message, run
from support.tokenizers import KINDS, WORDS, copied

import unembed
from unembed.text import long_texts

FRAGMENTS = st.sampled_from([*WORDS, " ", "  ", "\n", "\t", "T", "é", "e\u0301", "日", "\x04", "▁", "<plan>", "<eos>"])
TEXTS = st.lists(FRAGMENTS | st.characters(codec="utf-8"), min_size=1, max_size=8).map("".join)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {kind: save_random(tmp_path_factory.mktemp("kind"), tokenizer=make()) for kind, make in KINDS.items()}
    return {kind: unembed.load(folder) for kind, folder in folders.items()}


@pytest.fixture(scope="module", params=KINDS)
def kind_model(models, request):
    return models[request.param]


def without_whitespace(text):
    return "".join(unicodedata.normalize("NFC", text).split())


@given(text=TEXTS)
def test_a_text_is_scored_whole_or_rejected_by_name(kind_model, text):
    try:
        score = kind_model.score(text, context="to")
    except unembed.InputError as error:
        assert re.search("no token for ['\"]|has no tokens", str(error))
        return
    decoded = b"".join(token.bytes for token in score.tokens).decode()
    assert without_whitespace(decoded) == without_whitespace(text)
    if not kind_model.tokenizer.token_bytes.implies_spaces:
        assert unicodedata.normalize("NFC", decoded) == unicodedata.normalize("NFC", text)
    assert score.bits_per_byte >= -score.logprob / math.log(2) / min(len(decoded.encode()), len(text.encode()))


@given(seed=st.integers(0, 999), prompt=st.sampled_from(["to be", "to be ", "to"]))
def test_generated_text_is_what_the_tokenizers_own_decoder_gives(kind_model, seed, prompt):
    inner = kind_model.tokenizer.inner
    result = kind_model.generate(prompt, seed=seed, max_tokens=8, ignore_eos=True)
    ids = inner.encode(prompt.strip(), add_special_tokens=False).ids + [token.id for token in result.tokens]
    expected = inner.decode(ids, skip_special_tokens=False)
    if inner.decoder is None and inner.pre_tokenizer is None:  # The library would put a space after every letter.
        expected = "".join(map(inner.id_to_token, ids))
    if "\ufffd" not in expected:
        assert prompt + result.text == expected


@given(data=st.data(), temperature=st.sampled_from([None, 1.0]))
def test_any_spellable_string_can_be_a_choice(kind_model, data, temperature):
    tokenizer = kind_model.tokenizer
    ids = st.lists(
        st.sampled_from([i for i in range(tokenizer.size) if i not in tokenizer.eos_ids]), min_size=1, max_size=4
    )
    previous = tokenizer.encode("to")[-1]
    decoded = ids.map(lambda ids: tokenizer.token_bytes.bytes_of(ids, previous)).filter(bytes.isascii).map(bytes.decode)
    if tokenizer.token_bytes.marks_word_ends:
        decoded = st.sampled_from(WORDS).map(" {}".format)
    choices = data.draw(st.lists(decoded, min_size=1, max_size=3))
    result = kind_model.generate("to", choice=choices, temperature=temperature, seed=1)
    assert result.matched
    assert result.text in choices


@pytest.mark.parametrize("kind", ["bytes", "nfc", "sentencepiece"])
@given(text=TEXTS | st.sampled_from(["<plan>go</plan>", "<|end|>", "<|endoftext|>", "a</s>", "<s>"]))
def test_with_bytes_to_fall_back_on_every_string_is_a_choice_and_a_match(models, kind, text):
    pattern = "".join(f"\\x{{{ord(character):x}}}" for character in text)
    for constraint in ({"choice": [text]}, {"regex": pattern}):
        assert models[kind].generate("to", seed=0, **constraint).text == text


def test_an_added_token_is_used_where_a_constraint_names_it(models):
    for constraint in ({"choice": ["<plan>go</plan>"]}, {"regex": "<plan>[a-z]{2}</plan>"}):
        tokens = models["nfc"].generate("to", seed=0, **constraint).tokens
        assert (tokens[0].token, tokens[-1].token) == ("<plan>", "</plan>")


def test_a_special_token_stays_out_of_a_match_that_does_not_name_it(model):
    result = model.generate("to", seed=0, regex=".{30}", logit_bias={"<|end|>": 100})
    assert "<|end|>" not in result.text
    assert model.generate("to", seed=0, regex=r"(<\|end\|>|x)", logit_bias={"<|end|>": 100}).tokens[0].id == 1


@pytest.mark.parametrize("kind", ["words", "bpe after whitespace", "wordpiece"])
def test_whole_word_tokenizers_take_constraints_without_their_implied_space(models, kind):
    assert models[kind].generate("to", choice=["be", "not to be"]).text in ("be", "not to be")
    assert models[kind].generate("to", regex="(be|not) to", seed=0).text in ("be to", "not to")


def test_what_cannot_be_spelled_is_rejected_by_name(models):
    characters = models["characters"]
    with pytest.raises(unembed.InputError, match="no token for 'T', 'B'"):
        characters.score("To Be")
    with pytest.raises(unembed.InputError, match=r"context.*'T'"):
        characters.score("be", context="To ")
    with pytest.raises(unembed.InputError, match="can't spell the choice 'No'"):
        characters.generate("to", choice=["yes", "No"])
    with pytest.raises(unembed.InputError, match="no token for 'B'"):
        characters.inspect("to", tokens=["Be"])
    with pytest.raises(unembed.InputError, match="no token for 'question'"):
        models["words"].score("that is question")
    assert len(models["wordpiece"].score("that is <unk>").tokens) == 3


def test_a_prompt_that_loses_text_is_noticed(models, caplog):
    with caplog.at_level(logging.WARNING):
        models["characters"].generate("to be", max_tokens=1)
        assert not caplog.text
        models["characters"].generate("To be", max_tokens=1)
    assert "won't see 'T'" in caplog.text


def test_the_default_model_drops_some_control_bytes(smollm):
    text = "ab\x04\x06\x13\x14\x16\x1dcd"
    assert r"no token for '\x04', '\x06'" in error_message("unembed", "score", text)
    assert "won't see" in run("generate", "--batch", "-n", 1, stdin=f"{text}\n{text}").err


def test_bpe_dropout_is_off(folder):
    tokenizer = copied(byte_level_tokenizer())
    tokenizer.model.dropout = 0.9
    tokenizer.save(str(folder / "tokenizer.json"))
    text = "the brown fox plays football"
    assert unembed.Model(folder).tokenizer.encode(text) == byte_level_tokenizer().encode(text).ids


def test_a_token_that_only_the_config_calls_special_is_one(tmp_path):
    tokenizer = KINDS["words"]()
    edit_json(save_random(tmp_path, tokenizer=tokenizer) / "tokenizer_config.json", unk_token="<unk>")
    assert unembed.Model(tmp_path).tokenizer.encode("to <unk>") == [tokenizer.token_to_id(w) for w in ("to", "<unk>")]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "words with no unknown"])
@given(runs=st.lists(st.tuples(FRAGMENTS | st.just("the brown fox "), st.integers(1, 90)), max_size=14))
@example(runs=[("日", 1), ("not", 67)])
def test_a_text_has_the_same_ids_in_chunks_as_whole(models, kind, runs):
    inner, text = models[kind].tokenizer.inner, "".join(fragment * count for fragment, count in runs)
    if kind == "wordpiece":  # Its limit on a word's length has to shrink with the overlap.
        inner = copied(inner)
        inner.model.max_input_chars_per_word = 12
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_texts, "CHUNK_CHARACTERS", 200)
        patch.setattr(long_texts, "_OVERLAP_CHARACTERS", 64)
        assert long_texts.encode_in_chunks(inner, text) == inner.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("before_the_end", [4, 100, 300, 1000])
def test_a_word_too_long_for_wordpiece_is_unknown_even_across_chunks(models, before_the_end):
    inner = models["wordpiece"].tokenizer.inner
    text = ("to be " * 20_000)[: long_texts.CHUNK_CHARACTERS - before_the_end - 1] + " " + "that" * 260 + " to be"
    assert long_texts.encode_in_chunks(inner, text) == inner.encode(text, add_special_tokens=False).ids
