"""Scoring long texts, continuations and batches."""

import numpy as np
import pytest
import torch
from support.checkpoints import reference, reference_logprobs, save_random, sentencepiece_tokenizer
from support.running import RUNTIMES, count_rows

import unembed

PROMPT = "The cat sat on the mat. 12 or"
BOOK = "the brown fox plays football, yes or no? 12 é " * 50


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("window", "stride", "context"), [(None, None, ""), (50, 49, ""), (64, 10, BOOK[:299])])
def test_a_long_text_is_scored_in_sliding_windows(tiny, runtime, window, stride, context):
    model, theirs, seen = unembed.load(tiny, **runtime), reference(tiny), []
    result = model.score(BOOK, context=context, window=window, stride=stride, progress=lambda *both: seen.append(both))
    before = [0, *model.tokenizer.encode(context)]
    ids, window = before + model.tokenizer.encode(BOOK), window or 400
    expected = {}
    for begin in range(0, len(ids), stride or window // 2):
        part = ids[begin : begin + window]
        rows = reference_logprobs(theirs, part)
        expected = {begin + i: rows[i - 1, part[i]] for i in range(1, len(part))} | expected
    assert len(ids) > 600
    np.testing.assert_allclose(
        [t.logprob for t in result.tokens], [expected[i] for i in range(len(before), len(ids))], atol=1e-3
    )
    assert seen == sorted(seen)
    assert 0 < seen[-1][0] <= seen[-1][1] == len(result.tokens)


def test_every_window_starts_with_the_bos_that_the_tokenizer_adds(tmp_path):
    model = unembed.load(save_random(tmp_path, tokenizer=sentencepiece_tokenizer(), bos_token_id=1))
    theirs, ids = reference(tmp_path), [1, *model.tokenizer.encode("The cat sat " * 7)]
    expected = {}
    for begin in range(0, len(ids), 4):
        part = [1, *ids[begin + 1 : begin + 8]]
        rows = reference_logprobs(theirs, part)
        expected = {begin + i: rows[i - 1, part[i]] for i in range(1, len(part))} | expected
    result = model.score("The cat sat " * 7, window=8)
    np.testing.assert_allclose([t.logprob for t in result.tokens], [expected[i] for i in range(1, len(ids))], atol=1e-3)
    assert (result.start_token, result.window, result.stride) == ("<s>", 8, 4)


def test_the_default_window_is_4096_unless_a_context_needs_more(tmp_path):
    model = unembed.load(save_random(tmp_path, max_position_embeddings=131072))
    assert model.score("The cat").window == 4096
    assert model.rank("z" * 5000, ["a", "zz"]).window == 5002


def test_a_model_with_no_bos_token_scores_from_the_second(tmp_path):
    model = unembed.load(save_random(tmp_path, bos_token_id=None, eos_token_id=None))
    result = model.score("The cat sat")
    assert (result.start_token, result.tokens) == (None, model.score(" cat sat", context="The").tokens)
    assert model.generate("The", choice=["a", "ab"]).text in ("a", "ab")
    assert len(model.generate("The", regex="[a-z]{3}").text) == 3


def test_a_continuation_that_would_merge_with_its_context_is_scored_apart(smollm):
    assert len(smollm.tokenizer.encode("Play football")) == 2
    [token] = smollm.score("ball", context="Play foot").tokens
    assert (token.token, token.logprob) == (
        "ball",
        smollm.inspect("Play foot", tokens=["ball"], bos=True).named[0].logprob,
    )
    assert smollm.score("blue", context="The sky is ").logprob == smollm.score(" blue", context="The sky is").logprob


def test_choices_share_their_context(model, monkeypatch):
    context, choices = BOOK[:300] + "the", [" mat", " mat. the cat", " mat. the fox", "?"]
    alone = [model.score(choice, context=context, bos=False).logprob for choice in choices]
    passes, ranking = count_rows(model, monkeypatch), model.rank(context, choices)
    assert [choice.logprob for choice in ranking.choices] == alone
    np.testing.assert_allclose([choice.prob for choice in ranking.choices], torch.tensor(alone).softmax(0), atol=1e-6)
    assert ranking.best == choices[np.argmax(alone)]
    assert sum(passes) < len(model.tokenizer.encode(context + "".join(choices)))
    assert [count for count in passes if count > 20] == [len(model.tokenizer.encode(context))]


def test_each_row_of_a_scoring_batch_equals_the_same_text_alone(model):
    texts = [BOOK[:size] for size in (40, 90, 40, 1, 2000, 30)] + [PROMPT]
    rows = [*texts, {"text": BOOK[19:90], "context": BOOK[:19]}, BOOK[:90], "", {"text": "a", "choice": ["b", "c"]}]
    *scores, with_context, again, empty, ranking = model.score_batch(rows, top=2)
    assert [*scores, again] == [model.score(text, top=2) for text in [*texts, BOOK[:90]]]
    assert with_context == model.score(BOOK[19:90], context=BOOK[:19], top=2)
    assert isinstance(empty, unembed.InputError)
    assert ranking == model.rank("a", ["b", "c"], top=2)
