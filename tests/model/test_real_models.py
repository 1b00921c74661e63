import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import reference
from support.running import ROOT, RUNTIMES

import unembed

SHORT = "The cat sat on the"
LONG = (ROOT / "src/unembed/backends/calibration.txt").read_text("utf-8") + SHORT * 14
MODELS = ["smollm2", "gpt2"]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("pythia-160m", "EleutherAI/gpt-neo-125m")]
LARGE_NAMES = ["smollm2-360m-instruct", "smollm2-1.7b-instruct", "ibm-granite/granite-4.0-350m", "microsoft/phi-1_5"]
LARGE_NAMES += ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct", "distilgpt2"]
LARGE = [pytest.param(name, marks=pytest.mark.large) for name in LARGE_NAMES]


@pytest.fixture(scope="module", params=MODELS + SLOW + LARGE)
def expected(request):
    folder = unembed.Model(request.param).checkpoint.folder
    # AutoTokenizer would rebuild SmolLM2's tokenizer as GPT-2's, without the splitting of digits it was trained with.
    theirs, tokenizer = reference(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    answers = {}
    for prompt in (SHORT, LONG):
        ids = tokenizer.encode(prompt)
        ends = theirs.generation_config.eos_token_id or tokenizer.eos_token_id  # Phi-1.5's config names none
        settings = {"do_sample": False, "max_new_tokens": 16, "eos_token_id": ends}
        generated = theirs.generate(torch.tensor([ids]), return_dict_in_generate=True, output_logits=True, **settings)
        greedy = tokenizer.decode(generated.sequences[0, len(ids) :].tolist(), skip_special_tokens=True)
        answers[prompt] = ids, generated.logits[0][0].log_softmax(-1).numpy(), greedy
    return request.param, answers


def assert_matches(name, answers, **runtime):
    model = unembed.load(name, **runtime)
    tolerance = 3e-2 if "pythia" in name else 1e-3  # Pythia in float32 is itself 6e-3 from float64
    assert 800 < len(answers[LONG][0]) < 1008
    for prompt, (ids, logprobs, greedy) in answers.items():
        found = model.inspect(prompt, top=20)
        top = found.positions[0].top_logprobs
        assert found.prompt_ids == ids
        np.testing.assert_allclose([t.logprob for t in top], logprobs[[t.id for t in top]], atol=tolerance, rtol=0)
        np.testing.assert_allclose([t.logprob for t in top], np.sort(logprobs)[:-21:-1], atol=tolerance, rtol=0)
        assert model.generate(prompt, temperature=0, max_tokens=16).text == greedy


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_top_logprobs_and_greedy_text_match_transformers(expected, runtime):
    assert_matches(*expected, **runtime)


@pytest.mark.large
def test_kernels_built_for_avx2_match_too(expected, monkeypatch):
    monkeypatch.setenv("UNEMBED_ISA", "avx2")
    assert_matches(*expected, backend="kernels")
