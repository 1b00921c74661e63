import math

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from unembed.decoding.distribution import Distribution, best_first
from unembed.decoding.sampler import Sampler
from unembed.decoding.settings import Settings

PROMPT, GENERATED = [5, 9, 5, 700], [9, 11, 11, 11, 2000]
SETTINGS = st.fixed_dictionaries(
    {
        "temperature": st.floats(0.1, 3),
        "top_k": st.sampled_from([0, 1, 7, 40, 300, 10**6]),
        "top_p": st.sampled_from([1.0, 0.95, 0.5, 0.01]),
        "min_p": st.sampled_from([0.0, 0.02, 0.4]),
        "repeat_penalty": st.sampled_from([1.0, 0.7, 1.5]),
        "logit_bias": st.sampled_from([{}, {9: 4.0, 30: -math.inf}]),
    }
)


def random_logits(seed, size=49152):
    logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    logits[[5, 9, 11]] = 11, -2, 12
    return logits


def shape(tokenizer, logits, **settings):
    return Sampler(Settings(**settings), tokenizer, len(PROMPT)).shape(logits, PROMPT + GENERATED)


def dense(shaped, size):
    probs = np.zeros(size)
    probs[shaped.ids] = np.exp(shaped.logprobs)
    return probs


@given(seed=st.integers(0, 99), settings=SETTINGS)
def test_the_distribution_is_that_of_transformers_processors(smollm, seed, settings):
    logits = random_logits(seed)
    steps = {
        "bias": settings["logit_bias"]
        and hf.SequenceBiasLogitsProcessor({(i,): b for i, b in settings["logit_bias"].items()}),
        "penalty": hf.RepetitionPenaltyLogitsProcessor(settings["repeat_penalty"]),
        "temperature": hf.TemperatureLogitsWarper(settings["temperature"]),
        "top-k": settings["top_k"] and hf.TopKLogitsWarper(settings["top_k"]),
        "top-p": hf.TopPLogitsWarper(settings["top_p"]),
        "min-p": hf.MinPLogitsWarper(settings["min_p"]),
    }
    scores, cut_by, watched = torch.tensor(logits)[None].double(), {}, [30, *np.argsort(-logits)[[0, 3, 20, 100, 9000]]]
    for name, step in steps.items():
        scores = step(torch.tensor([PROMPT + GENERATED]), scores) if step else scores
        cut_by = {token: name for token in watched if scores[0, token] == -math.inf} | cut_by
    shaped = shape(smollm.tokenizer, logits, **settings)
    np.testing.assert_allclose(dense(shaped, len(logits)), scores[0].softmax(0), atol=1e-5)
    assert [shaped.cut_by(token) for token in watched] == [cut_by.get(token) for token in watched]


def test_presence_and_frequency_penalties_follow_their_definition(smollm):
    logits = random_logits(0)
    expected = [x - 0.3 * GENERATED.count(i) - 0.8 * (i in GENERATED) for i, x in enumerate(logits.tolist())]
    shaped = shape(
        smollm.tokenizer, logits, temperature=1, top_k=0, top_p=1, presence_penalty=0.8, frequency_penalty=0.3
    )
    np.testing.assert_allclose(dense(shaped, len(logits)), torch.tensor(expected).softmax(0), atol=1e-6)


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_pass_a_frequency_test(smollm, vary):
    shaped, draws = shape(smollm.tokenizer, random_logits(1), temperature=1.5, top_k=20, top_p=1), 20_000
    drawn = [shaped.draw(*((i, 7) if vary == "seed" else (7, i)))[0] for i in range(draws)]
    counts, expected = np.bincount(drawn, minlength=49152)[shaped.ids], draws * np.exp(shaped.logprobs)
    assert counts.sum() == draws
    assert ((counts - expected) ** 2 / expected).sum() < 43.8  # chi-squared with 19 degrees of freedom, at p = 0.001


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 1e-8},
        {"top_k": 1, "top_p": 0.8},
        {"temperature": 1e-9},
        {"temperature": 1e-320, "top_k": 0, "top_p": 1},
    ],
)
def test_extreme_settings_give_the_most_likely_token(model, settings):
    greedy = model.generate("The cat", temperature=0, max_tokens=9).text
    assert model.generate("The cat", max_tokens=9, **settings).text == greedy


@given(seed=st.integers(0, 99), count=st.integers(1, 400), size=st.sampled_from([50, 1024, 5000]))
def test_top_candidates_and_ranks_agree_with_a_full_sort_despite_ties(smollm, seed, count, size):
    logits = random_logits(seed, size).round()
    order = np.argsort(-logits, kind="stable")
    assert best_first(logits, count)[:count].tolist() == order[:count].tolist()
    assert Distribution(logits, smollm.tokenizer).rank(order[count % size]) == count % size + 1


def test_padding_ids_are_never_sampled_but_can_be_shown(model):
    size = model.tokenizer.size
    assert size < model.backend.spec.vocab
    drawn = model.generate("The", seed=0, temperature=50, top_k=0, top_p=1, max_tokens=390, ignore_eos=True).tokens
    assert size - 10 < max(token.id for token in drawn) < size
    shown = {found.id: found for found in model.inspect("The", top=0, temperature=1).positions[0].top_logprobs}
    assert (shown[size].token, shown[size].cut_by) == (f"<unused {size}>", "padding")
