"""Marked regions and punctuation that is split off, against Transformers."""

import io
import math
import unicodedata

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import reference, reference_logprobs
from support.running import error_message, run

import unembed


def test_punctuation_ends_a_word_as_a_space_does(model, tiny):
    text = 'The cat, ("the dog").'
    ids = [*model.prompts.start_ids, *model.tokenizer.encode(text)]
    rows = reference_logprobs(reference(tiny), ids)
    pieces = [model.tokenizer.inner.decode([token]) for token in range(model.tokenizer.size)]
    spaces = [token for token, piece in enumerate(pieces) if piece[:1].isspace()] + [*model.tokenizer.special_ids]
    marks = [
        token for token, piece in enumerate(pieces) if piece and {unicodedata.category(c)[0] for c in piece} == {"P"}
    ]
    endings = {"word": [*{*spaces, *marks}], "closing": [*{*spaces}], "opening": slice(None)}
    units = {
        "The": "word",
        " cat": "word",
        ",": "closing",
        ' ("': "opening",
        "the": "word",
        " dog": "word",
        '").': "closing",
    }
    expected, done, before, so_far = [], 0, 0.0, ""
    for unit, kind in units.items():
        so_far += unit
        end = len(model.tokenizer.encode(so_far))
        after = np.log(np.exp(rows[end, endings[kind]]).sum())
        expected.append(rows[range(done, end), ids[done + 1 : end + 1]].sum() + after - before)
        done, before = end, after
    words = model.score(text, by="word", split_punctuation=True).words
    assert [word.word for word in words] == [unit.strip() for unit in units]
    assert [word.logprob for word in words] == pytest.approx(expected, abs=1e-3)


@given(st.text(st.sampled_from("The cat.,'(”é日 \n"), min_size=1, max_size=30).filter(str.strip))
def test_splitting_punctuation_loses_no_text_and_no_surprisal(model, text):
    result = model.score(text, by="word", split_punctuation=True)
    assert "".join(word.word for word in result.words) == "".join(text.split())
    assert math.fsum(word.token_surprisal for word in result.words) == pytest.approx(-result.logprob / math.log(2))


def test_punctuation_inside_a_word_stays_and_a_context_changes_no_word(model):
    whole = model.score("don't pay 3.5, cat.", by="word", split_punctuation=True).words
    assert [word.word for word in whole] == ["don't", "pay", "3.5", ",", "cat", "."]
    for context, count in (("don't pay", 4), ("don't pay 3.5,", 2)):
        text = "don't pay 3.5, cat.".removeprefix(context)
        rest = model.score(text, context=context, by="word", split_punctuation=True).words
        assert [word.surprisal for word in rest] == pytest.approx([word.surprisal for word in whole[-count:]])


@pytest.mark.parametrize(
    ("marked", "regions"),
    [
        ("The old | man | the boats.", ["The old", "man", "the boats."]),
        ("The old| man |the boats.", ["The old", "man", "the boats."]),
        ("| The old | | man the boats. |", ["", "The old", "", "man the boats.", ""]),
        ("The old man the boats.", ["The old man the boats."]),
    ],
)
def test_regions_sum_the_words_of_the_text_without_its_marks(model, marked, regions):
    plain = model.score("The old man the boats.", by="word", ablate="0.1")
    result = model.score(marked, by="word", regions="|", ablate="0.1")
    assert result.tokens == plain.tokens
    assert [region.text for region in result.regions] == regions
    words = iter(plain.words)
    for region in result.regions:
        own = [next(words) for _ in region.text.split()]
        for name in ("logprob", "surprisal", "token_surprisal", "surprisal_before"):
            assert getattr(region, name) == pytest.approx(sum(getattr(word, name) for word in own))
    assert all(word.word in regions[word.region] for word in result.words)


def test_a_mark_must_stand_between_words(model):
    with pytest.raises(unembed.InputError, match="inside the word 'boats"):
        model.score("the boats/.", by="word", regions="/")
    split = model.score("the boats/.", by="word", regions="/", split_punctuation=True, bos=False).regions
    assert [(region.text, region.surprisal is None) for region in split] == [("the boats", True), (".", False)]
    assert (
        model.score("/ man", context="old", by="word", regions="/").tokens == model.score(" man", context="old").tokens
    )
    with pytest.raises(unembed.InputError, match="plain text"):
        model.score([5, 6], by="word", regions="/")


def test_a_batch_writes_a_line_for_each_region(model, tiny):
    options = "-m", tiny, "--regions", "|", "--split-punctuation"
    items = "item,text\n1,The old | man|.\n2,A | cat"
    out = run("unembed", "score", "--batch", *options, "--by", "word", "--format", "csv", stdin=items).out
    frame = pandas.read_csv(io.StringIO(items))
    expected = model.score_batch(frame, by="word", regions="|", split_punctuation=True).to_pandas()
    assert expected.result_text.tolist() == ["The old", "man", ".", "A", "cat"]
    table = pandas.read_csv(io.StringIO(out))
    pandas.testing.assert_frame_equal(
        table.drop(columns="error"), expected.drop(columns="error").reset_index(drop=True)
    )
    assert "add --by word" in error_message("unembed", "score", "a | b", *options)
