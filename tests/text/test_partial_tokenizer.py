"""A large tokenizer that starts from the cache gives the same tokens as one that is loaded whole."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import save_random, sentencepiece_tokenizer
from tokenizers import Tokenizer, models

import unembed
from unembed.text import partial_tokenizer, tokenizer_cache

PIECES = [
    *"The cat sat é日🙂\n\t09",
    " the",
    "tion",
    "    ",
    "=====",
    "<|endoftext|>",
    "<s>",
    "</s>",
    "<0x41>",
    "\u0301",
]


def load_both(name):
    """Return a model's tokenizer loaded whole, and then loaded from the cache."""
    with pytest.MonkeyPatch.context() as patch:
        whole = unembed.Model(name).tokenizer
        patch.setattr(tokenizer_cache, "MIN_CACHED_BYTES", 0)
        unembed.Model(name)
        return whole, unembed.Model(name).tokenizer


@pytest.fixture(scope="module", params=["gpt2", "smollm2", "pythia-160m", "bytes-as-fallback", "whole-words-first"])
def pair(request, tmp_path_factory):
    name = request.param
    if name == "bytes-as-fallback":
        name = save_random(tmp_path_factory.mktemp("fallback"), tokenizer=sentencepiece_tokenizer())
    elif name == "whole-words-first":
        name = save_random(tmp_path_factory.mktemp("words"))
        settings = json.loads((name / "tokenizer.json").read_text("utf-8"))
        settings["model"] |= {"ignore_merges": True, "merges": settings["model"]["merges"][:9]}
        (name / "tokenizer.json").write_text(json.dumps(settings))
    return load_both(name)


@given(st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=30).map("".join))
def test_any_text_has_the_same_tokens_and_offsets(pair, text):
    whole, cached = pair
    cached.inner._budget = partial_tokenizer._BUDGET_CHARACTERS
    expected, found = whole.inner.encode(text), cached.inner.encode(text)
    assert (found.ids, found.offsets) == (expected.ids, expected.offsets)
    assert cached.encode_continuation(text) == whole.encode_continuation(text)
    assert "_whole" not in vars(cached.inner)


def test_all_else_is_the_same_and_a_long_text_loads_the_whole(pair):
    whole, cached = pair
    for name in ("size", "special_ids", "eos_ids", "added_bos_ids", "unknown_id"):
        assert getattr(cached, name) == getattr(whole, name)
    assert (cached.token_bytes.table, cached.token_bytes.space_ids) == (
        whole.token_bytes.table,
        whole.token_bytes.space_ids,
    )
    assert cached.encode("The cat sat. " * 9000) == whole.encode("The cat sat. " * 9000)


def test_other_kinds_are_loaded_whole(tmp_path):
    _, again = load_both(save_random(tmp_path, tokenizer=Tokenizer(models.WordLevel({"a": 0}, "a"))))
    assert isinstance(again.inner, Tokenizer)


def test_a_changed_file_is_read_again(tmp_path, monkeypatch):
    load_both(save_random(tmp_path))
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(tokenizer_cache, "MIN_CACHED_BYTES", 0)
    assert unembed.tokenize("The cat", tmp_path).ids == sentencepiece_tokenizer().encode("The cat").ids


def test_an_added_letter_is_spelled_in_bytes_where_it_does_not_count_as_added(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["€"])
    whole, again = load_both(save_random(tmp_path, tokenizer=tokenizer))
    assert again.encode("at€") == whole.encode("at€") == tokenizer.encode("at€").ids[1:]
