"""Test that a tokenizer rebuilt from a GGUF file behaves as the tokenizer.json that the file was made from."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer
from support.gguf_text import ROWS, save_gguf, vocabulary
from support.tokenizers import copied, with_tokens
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

import unembed
from unembed.checkpoint import hub
from unembed.checkpoint.files import Parts
from unembed.checkpoint.locate import locate
from unembed.loaded_model import LoadedModel
from unembed.text import tokenizer as text
from unembed.text.gguf_splitting import SPLITTINGS
from unembed.text.gguf_tokenizer import GGUFVocabulary
from unembed.text.partial_tokenizer import PartialTokenizer

BITS = ["The", " cat", " sat", "at", " ", "  ", "\n", "12", "'s", "é", "🦙", "<b>", "<s>", "<|end|>", "▁"]
texts = st.lists(st.sampled_from(BITS) | st.text(max_size=3), max_size=12).map("".join)


def without_leading_space():
    tokenizer = copied(sentencepiece_tokenizer())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    return tokenizer


def opened(path):
    return text.Tokenizer(locate(path))


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "gemma3", "gemma4"])
def pair(request, tmp_path_factory):
    """An original tokenizer, and the one that is rebuilt from it, first from the file and then from the cache."""
    original, model, changes = {
        "bytes": (byte_level_tokenizer(), "gpt2", {}),
        "sentencepiece": (sentencepiece_tokenizer(), "llama", {}),
        "gemma3": (without_leading_space(), "llama", {"add_space_prefix": False}),
        "gemma4": (without_leading_space(), "gemma4", {"bos_token_id": 1}),
    }[request.param]
    original = copied(original)
    original.add_tokens([AddedToken("<b>", normalized=False)])
    path = save_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", vocabulary(original, model, **changes))
    return original, opened(path), opened(path)


@given(texts)
def test_ids_and_bytes_equal_the_originals(pair, sample):
    original, cold, warm = pair
    ids = original.encode(sample, add_special_tokens=False).ids
    assert cold.encode(sample) == warm.encode(sample) == ids
    assert cold.token_bytes.bytes_of(ids) == warm.token_bytes.bytes_of(ids)
    if "▁" not in sample:
        assert cold.token_bytes.bytes_of(ids).replace(b" ", b"") == sample.encode().replace(b" ", b"")


def test_a_second_start_uses_the_cache_and_padding_is_no_token(pair):
    original, cold, warm = pair
    assert isinstance(warm.inner, PartialTokenizer)
    assert cold.size == warm.size == original.get_vocab_size() < ROWS
    assert cold.added_bos_ids == warm.added_bos_ids == original.encode("").ids
    assert cold.token_bytes.table == warm.token_bytes.table


def test_tied_runs_of_spaces_merge_from_the_left_as_in_sentencepiece(tmp_path):
    names = ["</s>", "<s>", "<unk>", "a", "▁a", "▁▁", "▁▁▁▁", "▁▁▁", "▁"]
    scores = [0.0, 0.0, 0.0, -5.0, -1.0, *[-1e9] * 4]
    changes = {"tokens": names, "scores": scores, "token_type": [3, 3, 2, *[1] * 6]}
    inner = GGUFVocabulary(save_gguf(tmp_path / "m.gguf", vocabulary(model="llama", **changes))).build()
    assert inner.encode(" " * 7 + "a").tokens == ["<s>", "▁▁▁▁", "▁▁▁", "▁a"]


@pytest.mark.parametrize(
    ("repo", "name"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "smollm"),
        ("openai-community/gpt2", "gpt-2"),
        pytest.param("HuggingFaceTB/SmolLM3-3B", "smaug-bpe", marks=pytest.mark.large),
        pytest.param("ibm-granite/granite-4.0-350m", "dbrx", marks=pytest.mark.large),
    ],
)
def test_a_named_splitting_is_that_of_a_model_which_has_it(repo, name):
    settings = json.loads((hub.download(repo, parts=Parts.TOKENIZER) / "tokenizer.json").read_bytes())
    settings |= {"model": json.loads(Tokenizer(models.BPE()).to_str())["model"], "added_tokens": []}
    theirs = Tokenizer.from_str(json.dumps(settings)).pre_tokenizer
    ours = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(p), "isolated") for p in SPLITTINGS[name].patterns])
    sample = "He'S paid  12345.6 €\r\n\n  for naïve x\u0301 中文,\t(so)'ll  7 \n"
    assert [span for _, span in ours.pre_tokenize_str(sample)] == [span for _, span in theirs.pre_tokenize_str(sample)]


def test_every_splitting_compiles_and_loses_no_text():
    sample = "He'S paid  12345.6 €\r\n\n  for ÉtéMir x\u0301 中文  "
    for splitting in set(SPLITTINGS.values()):
        steps = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(p), "isolated") for p in splitting.patterns])
        words = [word for word, _ in steps.pre_tokenize_str(sample)]
        assert ("".join(words), " paid" in words) == (sample, True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"add_bos_token": True}, [2]),
        ({"pre": "llama-bpe"}, [2]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
        ({"add_bos_token": True, "bos_token_id": 9999}, []),
    ],
)
def test_the_file_decides_on_bos_and_else_its_kind_of_tokenizer_does(tmp_path, changes, expected):
    path = save_gguf(tmp_path / "m.gguf", vocabulary(**{"bos_token_id": 2} | changes))
    assert unembed.tokenize("!", path).ids == [*expected, byte_level_tokenizer().token_to_id("!")]


def test_end_tokens_are_those_listed_and_those_known_by_name(tmp_path):
    original = with_tokens(byte_level_tokenizer(), ["<one>", "<two>", "<other>"], ["<|im_end|>", "</s>"])
    number = original.token_to_id
    changes = {"eos_token_id": number("<|eot|>"), "eom_token_id": number("<one>"), "eos_token_ids": [number("<two>")]}
    tokenizer = opened(save_gguf(tmp_path / "m.gguf", vocabulary(original, **changes)))
    first, *others = map(original.id_to_token, tokenizer.eos_ids)
    assert (first, set(others)) == ("<|eot|>", {"<one>", "<two>", "<|endoftext|>", "<|end|>", "<|im_end|>"})


def test_phi3s_tokens_take_the_white_space_after_them(tmp_path):
    metadata = vocabulary(with_tokens(sentencepiece_tokenizer(), ["<|user|>"]), "llama")
    for name, expected in (("Phi-3-mini", b"<|user|> cat"), ("Llama", b"<|user|> \ncat")):
        tokenizer = opened(save_gguf(tmp_path / f"{name}.gguf", metadata | {"general.name": name}))
        assert tokenizer.token_bytes.bytes_of(tokenizer.encode("<|user|>\ncat")) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "brand-new"}, "unknown pre-tokenizer 'brand-new'"),
        ({"pre": None}, "doesn't name its pre-tokenizer"),
        ({"model": "t5"}, "unknown tokenizer 't5'"),
        ({"merges": None}, "merges` is missing"),
        ({"tokens": ["a"] * ROWS}, "the same text"),
        ({"tokens": list(range(ROWS))}, "tokens` is missing or has the wrong type"),
        ({"token_type": [1]}, "fewer items"),
        ({"token_type": [5] * ROWS}, "no tokens"),
    ],
)
def test_a_bad_tokenizer_is_rejected_and_another_can_be_borrowed(tmp_path, tiny, changes, message):
    path = save_gguf(tmp_path / "m.gguf", vocabulary(**changes))
    with pytest.raises(unembed.CheckpointError, match=message):
        unembed.tokenize("The cat", path)
    assert unembed.tokenize("The cat", path, tokenizer=tiny).ids == byte_level_tokenizer().encode("The cat").ids


def test_safetensors_can_borrow_a_gguf_files_tokenizer(tmp_path, tiny):
    path = save_gguf(tmp_path / "m.gguf", vocabulary(sentencepiece_tokenizer(), "llama"))
    assert unembed.tokenize("The cat", tiny, tokenizer=path).ids == sentencepiece_tokenizer().encode("The cat").ids


def test_a_constraint_works_on_the_rebuilt_token_bytes(tmp_path):
    path = save_gguf(tmp_path / "m.gguf", vocabulary(sentencepiece_tokenizer(), "llama"))
    result = unembed.load(path, backend="torch").generate("The", regex="( cat é){2}", seed=1)
    assert result.text == " cat é cat é"


KEYS = "model pre tokens merges scores token_type bos_token_id eos_token_id eos_token_ids unknown_token_id"
KEYS += " add_bos_token add_space_prefix metaspace.prepend_scheme suppress_tokens"
ODD_VALUES = [None, True, -1, ROWS - 1, 2**31 - 1, 0.5, "first", "gemma4", ["a", ""], [" ", "a b c"], [-5, 9999]]
ODD_VALUES += [[float("nan")] * ROWS, *([kind] * ROWS for kind in (0, 3, 4, 6))]


@given(st.booleans(), st.dictionaries(st.sampled_from(KEYS.split()), st.sampled_from(ODD_VALUES), max_size=2))
def test_odd_metadata_works_or_is_rejected_clearly(tmp_path_factory, is_bytes, changes):
    metadata = vocabulary() if is_bytes else vocabulary(sentencepiece_tokenizer(), "llama")
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    path = save_gguf(tmp_path_factory.mktemp("odd") / "m.gguf", {k: v for k, v in metadata.items() if v is not None})
    for _ in ("from the file", "from the cache"):
        with suppress(unembed.InputError):
            model = LoadedModel(path)
            ids = model.prompts.encode_text("The cat é", bos=True, heal_space=True).ids
            assert all(0 <= token < ROWS for token in ids + model.tokenizer.eos_ids)
