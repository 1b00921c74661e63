"""A separate draft model changes only the speed, and the default one never stops a run."""

import random
import time
from dataclasses import replace

import numpy as np
import pytest
from support.checkpoints import random_ids, save_random, sentencepiece_tokenizer
from support.running import TIMEOUT_SECONDS, always_speculate, error_message, feed, run

import unembed
from unembed.api import inventory
from unembed.backends import cache
from unembed.backends.cpu.prepare import has_self_draft
from unembed.backends.pages import KVSequence
from unembed.decoding.speculative.drafts import DraftInput, SeparateDraft
from unembed.decoding.speculative.proposer import Proposer
from unembed.errors import UnembedError

SETTINGS = {"seed": 3, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(autouse=True)
def _speculating(monkeypatch):
    always_speculate(monkeypatch)


def assert_same(found, model, prompt="The cat"):
    assert replace(found, timings=None) == replace(model.generate(prompt, speculate=False, **SETTINGS), timings=None)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_drafts_logits_are_those_of_its_window_whatever_it_ran_before(tmp_path, family):
    backend = unembed.load(save_random(tmp_path, family)).backend
    draft, choices = SeparateDraft(backend), random.Random(0)
    texts = [random_ids(length, seed=length % 2) for length in (1, 30, 250, 330, 600)]
    for _ in range(25):
        batch = choices.sample(texts, choices.randint(1, 3))
        proposals = [random_ids(choices.randint(0, 3), seed=0) for _ in batch]
        found = draft.logits([DraftInput(*each, KVSequence()) for each in zip(batch, proposals, strict=True)])
        for ids, proposed, logits in zip(batch, proposals, found, strict=True):
            window = draft._window(ids)
            assert window[-min(len(ids), 50) :] == ids[-50:]
            np.testing.assert_array_equal(logits.values, feed(backend, KVSequence(), window + proposed, draft=True)[-1])
            ids += [*proposed[: choices.randint(0, 3)], choices.randrange(300)]


def test_a_good_draft_is_accepted_and_a_bad_one_is_not_but_the_text_is_the_same(tiny, folder, tmp_path):
    rates = []
    for draft in (tiny, save_random(tmp_path / "other", seed=1)):
        model = unembed.load(folder, draft=draft)
        assert_same(found := model.generate("The cat", **SETTINGS), model)
        rates.append(found.timings.accepted / len(found.tokens))
    assert rates[0] > 0.6 > 0.3 > rates[1]


def test_runners_up_save_forward_passes_and_change_nothing(folder, tmp_path, monkeypatch):
    model = unembed.load(folder, draft=save_random(tmp_path / "similar", spread=0.13))
    settings = SETTINGS | {"max_tokens": 200}
    with_branches = model.generate("The cat", **settings)
    monkeypatch.setattr(Proposer, "branches", lambda self, costs: {})
    without = model.generate("The cat", **settings)
    assert with_branches.tokens == without.tokens == model.generate("The cat", speculate=False, **settings).tokens
    assert with_branches.timings.accepted > without.timings.accepted  # and every other token takes a pass


def test_rows_that_share_a_draft_equal_the_same_prompts_alone(tiny, folder):
    model, prompts = unembed.load(folder, draft=tiny), ["The cat", "The cat sat", "A dog " * 20]
    rows = model.generate_batch([{"prompt": prompt, "seed": 3} for prompt in prompts], **SETTINGS)
    for prompt, row in zip(prompts, rows, strict=True):
        assert row.tokens == model.generate(prompt, speculate=False, **SETTINGS).tokens
        assert row.timings.accepted > 20


def test_a_model_with_a_draft_stores_none_of_its_own_until_that_is_needed(tiny, folder, fresh_cache):
    def own_drafts(*drafts):
        return [unembed.load(folder, draft=draft).backend.has_draft for draft in drafts]

    assert own_drafts(tiny, "none", tiny) == [False, True, True]
    assert len([path for path in cache.entries() if path.name.startswith("model-")]) == 1


def test_a_default_draft_is_used_and_its_absence_only_warns(tiny, folder, tmp_path, monkeypatch, caplog):
    for name, kind in ((str(tiny), "SeparateDraft"), (str(tmp_path / "gone"), "SelfDraft")):
        monkeypatch.setattr("unembed.draft_models.default_draft", lambda model, name=name: name)
        model = unembed.load(folder)
        assert_same(model.generate("The cat", **SETTINGS), model)
        assert type(model.speculator.draft).__name__ == kind
        assert ("without the draft" in caplog.text) == (kind == "SelfDraft")


def test_a_draft_that_fails_in_the_middle_of_a_text_is_dropped(tiny, folder, monkeypatch, caplog):
    model = unembed.load(folder, draft=tiny)
    steps = model.stream("The cat", **SETTINGS)
    assert [next(steps) for _ in range(3)]

    def fail(*_, **__):
        raise UnembedError("No memory is left.")

    monkeypatch.setattr(model.speculator.draft._backend, "forward", fail)
    assert_same(list(steps)[-1], model)
    assert caplog.text.count("No memory is left") == 1


def test_a_draft_with_another_vocabulary_is_refused(tiny, tmp_path):
    other = save_random(tmp_path, tokenizer=sentencepiece_tokenizer())
    assert "--draft" in error_message("generate", "The cat", "-m", tiny, "--draft", other)


def test_pulling_a_model_fetches_its_draft_too_but_does_not_fail_with_it(tmp_path, monkeypatch):
    asked = []

    def download(repo, *_):
        asked.append(repo)
        if len(asked) > 1:
            raise UnembedError("The Hub can't be reached.")
        return tmp_path

    monkeypatch.setattr(inventory.hub, "download", download)
    monkeypatch.setattr(inventory.hub, "offline", lambda: False)
    assert inventory.pull("smollm2-1.7b-instruct") == tmp_path
    assert asked == ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def test_a_self_draft_reads_only_the_start_and_the_end_of_a_long_kv_cache(tmp_path):
    backend = unembed.load(save_random(tmp_path, max_position_embeddings=2048)).backend
    feed(backend, whole := KVSequence(), random_ids(1280))

    def depends_on(page, draft):
        pages = [whole.pages[3] if index == page else each for index, each in enumerate(whole.pages)]
        found = [feed(backend, KVSequence((), [*whole.tokens], [*each]), [7], draft) for each in (whole.pages, pages)]
        return not np.array_equal(*found)

    assert [depends_on(page, draft=True) for page in (0, 8, 23, 24, 39)] == [True, False, False, True, True]
    assert depends_on(8, draft=False)


@pytest.mark.parametrize("kind", ["SelfDraft", "SeparateDraft"])
def test_a_brief_run_of_a_large_model_goes_without_its_draft_until_that_is_prepared(
    tiny, folder, fresh_cache, monkeypatch, kind
):
    monkeypatch.setattr("unembed.loaded_model._LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr("unembed.draft_models.default_draft", lambda model: kind == "SeparateDraft" and str(tiny))
    first = unembed.Model(folder, is_brief=True)
    found = first.generate("The cat", **SETTINGS)
    assert (first.went_without_draft, first.speculator.draft) == (True, None)
    assert unembed.load(folder).speculator.draft
    later = unembed.Model(folder, is_brief=True)
    assert replace(later.generate("The cat", **SETTINGS), timings=None) == replace(found, timings=None)
    assert (later.went_without_draft, type(later.speculator.draft).__name__) == (False, kind)


def test_the_command_leaves_a_large_models_draft_to_another_process(folder, fresh_cache):
    script = "import unembed.cli.main as cli, unembed.loaded_model as m; m._LARGE_MODEL_BYTES = 0; cli.generate()"
    arguments = "python", "-c", script, "The cat", "-m", folder, "--seed", 1, "-n", 8
    first = run(*arguments)
    assert "in the background" in first.err
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not has_self_draft(unembed.Model(folder).checkpoint):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    later = run(*arguments)
    assert (later.out, later.err) == (first.out, "")
