import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import reference, reference_logprobs, save_random, sentencepiece_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import unembed
from unembed.scoring.answers import right_choice


def words_of(result):
    return [word.word for word in result.words]


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    return unembed.load(save_random(tmp_path_factory.mktemp("spaced"), tokenizer=sentencepiece_tokenizer()))


@given(st.text(st.sampled_from("The cat. é日\n\t\u00a0"), min_size=1, max_size=40).filter(str.strip), st.booleans())
def test_words_are_the_texts_own_and_their_tokens_add_up_to_it(model, spaced, text, has_context):
    for each in (model, spaced):
        result = each.score(text, context="The " if has_context else None, by="word")
        assert words_of(result) == [text[word.start : word.end] for word in result.words]
        assert words_of(result) == text.replace("日", " 日 ").split()
        assert math.fsum(word.token_surprisal for word in result.words) == pytest.approx(-result.logprob / math.log(2))


@pytest.fixture(scope="module")
def gpt2():
    model = unembed.load("gpt2")
    return model, reference(model.checkpoint.folder)


def test_a_word_takes_the_probability_of_the_boundary_after_it_and_gives_up_the_one_before(gpt2):
    model, theirs = gpt2
    text = "After the dog scratched the vet left."
    ids = [50256, *model.tokenizer.encode(text)]
    rows = reference_logprobs(theirs, ids)
    spaced = [token for token in range(50256) if model.tokenizer.inner.decode([token])[0].isspace()]
    boundary = np.log(np.exp(rows[:, [*spaced, 50256]]).sum(1))
    own = rows[range(len(ids) - 1), ids[1:]]
    expected = [
        own[0] + boundary[1],
        *(own[1:6] + boundary[2:7] - boundary[1:6]),
        own[6:].sum() + boundary[8] - boundary[6],
    ]
    words = model.score(text, by="word").words
    assert [word.logprob for word in words] == pytest.approx(expected, abs=1e-3)
    assert (words[5].word, round(words[5].surprisal, 2), round(words[5].token_surprisal, 2)) == ("vet", 12.98, 11.87)


def test_regions_of_a_sentence_add_up_to_it_by_token_and_by_word(smollm):
    rows = [{"text": "The old man"}, {"context": "The old man", "text": " the boats."}, "The old man the boats."]
    first, second, whole = smollm.score_batch(rows, by="word")
    assert first.logprob + second.logprob == pytest.approx(whole.logprob)
    assert [word.surprisal for word in first.words + second.words] == pytest.approx([w.surprisal for w in whole.words])


@pytest.mark.parametrize("text", ["我们明天去北京。", "これはGPUです", "น้ำดี"])
def test_scripts_without_spaces_get_a_value_for_each_character(gpt2, smollm, text):
    for model in (gpt2[0], smollm):
        result = model.score(text, by="word")
        assert words_of(result) == {"我": list(text), "こ": [*"これは", "GPU", *"です"], "น": ["น้", "ำ", "ดี"]}[text[0]]
        assert all(word.surprisal > 0 for word in result.words)
        assert math.fsum(word.logprob for word in result.words) == pytest.approx(result.logprob)


def test_a_token_of_two_characters_is_shared_out_by_the_tokens_that_start_as_it_does(tmp_path):
    tokenizer = Tokenizer(
        models.BPE({"<s>": 0, "我": 1, "们": 2, "我们": 3, "的": 4, "我的": 5}, [("我", "们"), ("我", "的")])
    )
    model = unembed.load(save_random(tmp_path, tokenizer=tokenizer))
    [row] = np.exp(reference_logprobs(reference(tmp_path), [0]))
    first, second = model.score("我们", by="word").words
    assert math.exp(first.logprob) == pytest.approx(row[[1, 3, 5]].sum(), rel=1e-4)
    assert math.exp(second.logprob) == pytest.approx(row[3] / row[[1, 3, 5]].sum(), rel=1e-4)


def test_a_word_that_nothing_predicts_has_no_surprisal(model):
    first, second = model.score("xyz cat", bos=False, by="word").words
    assert (first.word, first.logprob, first.surprisal) == ("xyz", None, None)
    assert second.logprob == pytest.approx(model.score(" cat", context="xyz", bos=False, by="word").words[0].logprob)


def test_words_survive_a_tokenizer_that_rewrites_and_respaces_them(tmp_path):
    names = ["[UNK]", "don", "'", "t", "fi", "##x", "cafe", "it"]
    tokenizer = Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)}))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer()])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    result = unembed.load(save_random(tmp_path, tokenizer=tokenizer)).score("Don't  ﬁx Café", context="it", by="word")
    assert words_of(result) == ["Don't", "ﬁx", "Café"]
    assert -result.words[1].token_surprisal * math.log(2) == pytest.approx(sum(t.logprob for t in result.tokens[3:5]))


def test_words_that_share_a_token_are_one(tmp_path):
    tokenizer = Tokenizer(models.BPE({"x": 0, "a": 1, " ": 2, "b": 3, "a ": 4, "a b": 5}, [("a", " "), ("a ", "b")]))
    tokenizer.decoder = decoders.Fuse()
    model = unembed.load(save_random(tmp_path, tokenizer=tokenizer))
    assert words_of(model.score(" a b x", context="x", by="word")) == ["a b", "x"]


@pytest.mark.parametrize(("normalize", "lengths"), [("tokens", None), ("bytes", [2, 25])])
def test_choices_are_ranked_by_length(smollm, normalize, lengths):
    choices = [" X", " United States of America"]
    plain = smollm.rank("He lives in the", choices)
    result = smollm.rank("He lives in the", choices, normalize=normalize, answer=1)
    lengths = lengths or [len(each.tokens) for each in plain.choices]
    assert [each.normalized for each in result.choices] == [
        c.logprob / n for c, n in zip(plain.choices, lengths, strict=True)
    ]
    assert (result.best, result.answer, result.correct) == (choices[1], choices[1], True)
    assert sum(each.prob for each in result.choices) == pytest.approx(1)


@pytest.mark.parametrize(
    ("answer", "choices", "right"),
    [
        (" No", [" Yes", " No"], " No"),
        ("no", [" Yes", " No"], " No"),
        (1, [" Yes", " No"], " No"),
        ("1", [" Yes", " No"], " No"),
        ("B", [" Yes", " No"], " No"),
        ("A", [" B", " A"], " A"),
        ("1", ["1", "2"], "1"),
        (42, [" 41", " 42"], " 42"),
        (True, [" False", " True"], " True"),
        (1, ["1", "2"], None),
        (1.0, ["1", "2"], None),
        (0, ["only"], None),
        (2, [" Yes", " No"], None),
        (True, [" Yes", " No"], None),
        ("Maybe", [" Yes", " No"], None),
    ],
)
def test_an_answer_is_a_choices_text_number_or_letter(answer, choices, right):
    if right:
        assert right_choice(answer, choices) == right
    else:
        with pytest.raises(unembed.InputError, match="answer"):
            right_choice(answer, choices)
