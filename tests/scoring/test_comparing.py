"""Comparing two models on one text."""

import numpy as np
import pytest
import torch
from support.checkpoints import (
    VOCAB,
    edit_json,
    edit_weights,
    random_ids,
    reference,
    reference_logprobs,
    save_random,
    sentencepiece_tokenizer,
)
from support.running import RUNTIMES
from tokenizers import Tokenizer

import unembed

IDS = random_ids(330)


@pytest.fixture(scope="module")
def rival(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("rival"), "gpt2", seed=1)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_divergence_and_agreement_match_transformers(tiny, rival, runtime):
    result = unembed.load(tiny, **runtime).compare(unembed.load(rival, **runtime), IDS)
    first, second = (reference_logprobs(reference(folder), [0, *IDS])[:-1] for folder in (tiny, rival))
    kl = (np.exp(first) * (first - second)).sum(-1)
    np.testing.assert_allclose([token.kl for token in result.tokens], kl, atol=1e-3)
    expected = np.stack([first[range(330), IDS], second[range(330), IDS]], 1)
    np.testing.assert_allclose([token.logprobs for token in result.tokens], expected, atol=1e-3)
    assert result.mean_kl == pytest.approx(kl.mean(), abs=1e-3)
    assert result.agreement == (first.argmax(-1) == second.argmax(-1)).mean()
    assert [token.top_logprobs[1][0].id for token in result.tokens] == second.argmax(-1).tolist()


def test_a_model_agrees_with_itself_and_its_int8_copy_nearly_does(model, tiny):
    same = model.compare(model, IDS, window=100)
    assert (same.mean_kl, same.agreement) == (0, 1)
    assert [token.logprobs[0] for token in same.tokens] == [t.logprob for t in model.score(IDS, window=100).tokens]
    assert 0 < model.compare(unembed.load(tiny, quantize="int8"), IDS).mean_kl < 0.1


def test_rows_give_what_lone_texts_do(model, rival):
    other = unembed.load(rival)
    rows = ["The cat", None, {"text": " sat", "context": "The cat", "id": 7}, IDS, "on the mat"]
    first, bad, third, long, last = model.compare_batch(other, rows, window=64)
    assert isinstance(bad, unembed.InputError)
    assert (third.row, third.fields) == (2, {"id": 7})
    assert third == model.compare(other, " sat", context="The cat", window=64)
    assert [first, long, last] == [model.compare(other, rows[i], window=64) for i in (0, 3, 4)]


def test_another_vocabulary_is_rejected_by_name(model, tmp_path):
    other = unembed.load(save_random(tmp_path / "spaced", tokenizer=sentencepiece_tokenizer()))
    with pytest.raises(unembed.InputError, match=r"tiny0 and .*spaced have different vocabularies"):
        model.compare(other, "The cat")


def test_rows_that_pad_an_embedding_and_tokens_that_only_one_model_has_are_left_out(model, folder):
    name = "model.embed_tokens.weight"
    edit_weights(folder, lambda tensors: tensors | {name: torch.cat([tensors[name], tensors[name][:64]])})
    edit_json(folder / "config.json", vocab_size=VOCAB + 64)
    padded = unembed.load(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<new>", "<newer>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    extended = unembed.load(folder)
    for other in (padded, extended):
        for result in (model.compare(other, "The cat sat"), other.compare(model, "The cat sat")):
            assert (result.mean_kl, result.agreement) == (0, 1)
    with pytest.raises(unembed.InputError, match="Only one of the models has the token '<new>'"):
        extended.compare(model, "a <new>")
