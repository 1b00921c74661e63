import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import save_random, sentencepiece_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import unembed
from unembed.analysis.answers import right_choice


def words_of(result):
    return [word.word for word in result.words]


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    return unembed.load(save_random(tmp_path_factory.mktemp("spaced"), tokenizer=sentencepiece_tokenizer()))


@given(st.text(st.sampled_from("The cat. é日\n\t\u00a0"), min_size=1, max_size=40).filter(str.strip), st.booleans())
def test_words_are_the_texts_own_and_add_up_to_it(model, spaced, text, has_context):
    for each in (model, spaced):
        result = each.score(text, context="The " if has_context else None, by="word")
        assert words_of(result) == [text[word.start : word.end] for word in result.words] == text.split()
        assert math.fsum(word.logprob for word in result.words) == pytest.approx(result.logprob)


def test_a_word_is_its_tokens_with_the_space_before_it(smollm):
    result = smollm.score("The zebrafish swam.", by="word")
    expected = smollm.score(" zebrafish", context="<|endoftext|>The")
    assert result.words[1].logprob == pytest.approx(expected.logprob)
    assert result.words[1].surprisal == pytest.approx(-expected.logprob / math.log(2))
    assert result.words[2].logprob == pytest.approx(
        smollm.score(" swam.", context="<|endoftext|>The zebrafish").logprob
    )


def test_a_word_that_nothing_predicts_has_no_surprisal(model):
    first, second = model.score("xyz cat", bos=False, by="word").words
    assert (first.word, first.logprob, first.surprisal) == ("xyz", None, None)
    assert second.logprob == pytest.approx(model.score(" cat", context="xyz").logprob)


def test_words_survive_a_tokenizer_that_rewrites_and_respaces_them(tmp_path):
    names = ["[UNK]", "don", "'", "t", "fi", "##x", "cafe", "it"]
    tokenizer = Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)}))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer()])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    result = unembed.load(save_random(tmp_path, tokenizer=tokenizer)).score("Don't  ﬁx Café", context="it", by="word")
    assert words_of(result) == ["Don't", "ﬁx", "Café"]
    assert result.words[1].logprob == pytest.approx(result.tokens[3].logprob + result.tokens[4].logprob)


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
