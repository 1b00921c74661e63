import math

import hypothesis
import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import save_random

import unembed
from unembed.backends.logits import Logits
from unembed.decoding.distribution import Distribution
from unembed.decoding.sampler import Sampler
from unembed.decoding.top_k import TopK
from unembed.settings.call import Settings

PROMPT, GENERATED = [5, 9, 5, 700], [9, 11, 11, 11, 2000, 9, 11]
SETTINGS = st.fixed_dictionaries(
    {
        "temperature": st.floats(0.1, 3),
        "top_k": st.sampled_from([0, 1, 7, 40, 300, 10**6]),
        "top_p": st.sampled_from([1.0, 0.95, 0.5, 0.01]),
        "min_p": st.sampled_from([0.0, 0.02, 0.4]),
        "typical_p": st.sampled_from([1.0, 0.9, 0.3]),
        "no_repeat_ngram": st.sampled_from([0, 1, 2, 3, 4, 50]),
        "repeat_penalty": st.sampled_from([1.0, 0.7, 1.5]),
        "logit_bias": st.sampled_from([{}, {9: 4.0, 30: -math.inf}]),
    }
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """As large as a real one. Token 13 is a line break."""
    words = tokenizers.models.WordLevel({"\n" if i == 13 else f"w{i}": i for i in range(49152)}, "w0")
    folder = save_random(tmp_path_factory.mktemp("large"), tokenizer=tokenizers.Tokenizer(words), vocab_size=49152)
    return unembed.Model(folder).tokenizer


def random_logits(seed, size=49152):
    logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    logits[[5, 9, 11]] = 11, -2, 12
    return logits


def process(tokenizer, logits, **settings):
    return Sampler(Settings(**settings), tokenizer, len(PROMPT)).process(TopK(logits), PROMPT + GENERATED)


def dense(sampling, size):
    probs = np.zeros(size)
    probs[sampling.ids] = np.exp(sampling.logprobs)
    return probs


@hypothesis.settings(max_examples=150)
@given(seed=st.integers(0, 99), settings=SETTINGS)
def test_the_distribution_is_that_of_transformers_processors(tokenizer, seed, settings):
    logits = random_logits(seed)
    steps = {
        "bias": settings["logit_bias"]
        and hf.SequenceBiasLogitsProcessor({(i,): b for i, b in settings["logit_bias"].items()}),
        "penalty": hf.RepetitionPenaltyLogitsProcessor(settings["repeat_penalty"]),
        "no-repeat-ngram": settings["no_repeat_ngram"] and hf.NoRepeatNGramLogitsProcessor(settings["no_repeat_ngram"]),
        "temperature": hf.TemperatureLogitsWarper(settings["temperature"]),
        "top-k": settings["top_k"] and hf.TopKLogitsWarper(settings["top_k"]),
        "top-p": hf.TopPLogitsWarper(settings["top_p"]),
        "min-p": hf.MinPLogitsWarper(settings["min_p"]),
        "typical-p": settings["typical_p"] < 1 and hf.TypicalLogitsWarper(settings["typical_p"]),
    }
    scores, cut_by, watched = (
        torch.tensor(logits)[None].double(),
        {},
        [30, 11, *np.argsort(-logits)[[0, 3, 20, 100, 9000]]],
    )
    for name, step in steps.items():
        scores = step(torch.tensor([PROMPT + GENERATED]), scores) if step else scores
        cut_by = {token: name for token in watched if scores[0, token] == -math.inf} | cut_by
    sampling = process(tokenizer, logits, **settings)
    np.testing.assert_allclose(dense(sampling, len(logits)), scores[0].softmax(0), atol=1e-5)
    assert [sampling.cut_by(token) for token in watched] == [cut_by.get(token) for token in watched]


def test_presence_and_frequency_penalties_follow_their_definition(tokenizer):
    logits = random_logits(0)
    expected = [x - 0.3 * GENERATED.count(i) - 0.8 * (i in GENERATED) for i, x in enumerate(logits.tolist())]
    sampling = process(tokenizer, logits, temperature=1, top_k=0, top_p=1, presence_penalty=0.8, frequency_penalty=0.3)
    np.testing.assert_allclose(dense(sampling, len(logits)), torch.tensor(expected).softmax(0), atol=1e-6)


@given(tokens=st.lists(st.sampled_from([5, 9, 11, 13]), min_size=1, max_size=70) | st.just([5] * 70))
def test_dry_lowers_each_token_by_the_longest_repeat_that_it_would_continue(tokenizer, tokens):
    expected = np.zeros(49152)
    for position in range(1, len(tokens)):
        length = 0
        while length < min(position, 50) and tokens[position - 1 - length] == tokens[-1 - length] != 13:
            length += 1
        if length >= 2 and tokens[position] != 13:
            expected[tokens[position]] = min(expected[tokens[position]], -0.8 * 1.75 ** (length - 2))
    sampling = Sampler(Settings(dry=0.8), tokenizer, 1).process(TopK(np.zeros(49152, np.float32)), tokens)
    np.testing.assert_allclose(sampling.scores, expected, rtol=1e-6)


@pytest.mark.parametrize(("settings", "otherwise"), [({"top_k": 2}, "top-k"), ({"temperature": 0}, "greedy")])
def test_dry_is_the_reason_only_for_a_token_that_would_have_survived_without_it(tokenizer, settings, otherwise):
    sampler = Sampler(Settings(dry=20, **settings), tokenizer, 1)
    logits = random_logits(0)
    logits[11] = 20
    sampling = sampler.process(TopK(logits), [7, 8, 9, 7, 8, 11, 7, 8])
    assert sampling.scores[9] < -20
    assert (sampling.cut_by(11), sampling.cut_by(9)) == ("dry", otherwise)


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_pass_a_frequency_test(tokenizer, vary):
    sampling, draws = process(tokenizer, random_logits(1), temperature=1.5, top_k=20, top_p=1), 20_000
    drawn = [sampling.draw(*((i, 7) if vary == "seed" else (7, i)))[0] for i in range(draws)]
    counts, expected = np.bincount(drawn, minlength=49152)[sampling.ids], draws * np.exp(sampling.logprobs)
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
def test_top_candidates_and_ranks_agree_with_a_full_sort_despite_ties(tokenizer, seed, count, size):
    logits = random_logits(seed, size).round()
    order = np.argsort(-logits, kind="stable")
    ranked = TopK(logits)
    for wanted in (3, count, 7):
        assert ranked.best_first(wanted)[:wanted].tolist() == order[:wanted].tolist()
    assert ranked.peak == logits.max()
    assert Distribution(Logits.of(logits), tokenizer).rank(order[count % size]) == count % size + 1


def test_padding_ids_are_never_sampled_but_can_be_shown(model):
    size = model.tokenizer.size
    assert size < model.backend.spec.vocab
    drawn = model.generate("The", seed=0, temperature=50, top_k=0, top_p=1, max_tokens=390, ignore_eos=True).tokens
    assert size - 10 < max(token.id for token in drawn) < size
    shown = {found.id: found for found in model.inspect("The", top=0, temperature=1).positions[0].top_logprobs}
    assert (shown[size].token, shown[size].cut_by) == (f"<unused {size}>", "padding")
