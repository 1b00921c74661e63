"""Models load as a training run leaves them."""

import shutil

import pytest
from support.checkpoints import edit_json, random_ids, reference, reference_logprobs, save_random
from support.running import error_message, run, run_json
from tokenizers import Tokenizer, decoders, models

import unembed

WITHOUT_TOKENIZER = shutil.ignore_patterns("tokenizer*")


def test_a_trainers_folder_runs_its_latest_whole_checkpoint_and_says_which(tiny, model, tmp_path):
    save_random(tmp_path / "checkpoint-900", seed=1)
    shutil.copytree(tiny, tmp_path / "checkpoint-1000", ignore=WITHOUT_TOKENIZER)
    (tmp_path / "checkpoint-1000/optimizer.pt").touch()
    (tmp_path / "checkpoint-1100").mkdir()  # still being written
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    done = run("unembed", "score", "The cat", "-m", tmp_path, "--format", "json")
    assert "Using checkpoint-1000, the latest" in done.err
    assert repr(model.score("The cat").logprob) in done.out
    assert unembed.Model(tmp_path).name == str(tmp_path / "checkpoint-1000")
    assert unembed.tokenize("The cat", tmp_path / "checkpoint-1000").ids == model.tokenize("The cat").ids
    save_random(tmp_path, seed=2)  # training has ended
    assert unembed.Model(tmp_path).name == str(tmp_path)


def test_a_checkpoint_without_a_tokenizer_takes_another_models(tiny, model, tmp_path):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=WITHOUT_TOKENIZER)
    assert "Give --tokenizer the model" in error_message("generate", "hi", "-m", bare)
    for source in (tiny, tiny / "tokenizer.json"):
        found = run_json("unembed", "score", "The cat", "-m", bare, "--tokenizer", source)
        assert found["logprob"] == model.score("The cat").logprob
    assert unembed.tokenize("The cat", bare, tokenizer=tiny).ids == model.tokenize("The cat").ids
    with pytest.raises(unembed.CheckpointError, match="bare has neither"):
        unembed.load(tiny, tokenizer=bare)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """Load a character-level model with no special tokens and a context of 16."""
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(" abcdefghijklmnopqrstuvwxyz")}, []))
    tokenizer.decoder = decoders.Fuse()
    folder = save_random(tmp_path_factory.mktemp("letters"), "gpt2", tokenizer=tokenizer, vocab_size=27, n_positions=16)
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, bos_token_id=None, eos_token_id=None)
    return unembed.load(folder)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "seed": 1}])
def test_a_model_without_eos_takes_choices(letters, settings):
    for choices in (["be", "not"], ["be", "bee", "been"], ["a"]):
        result = letters.generate("to ", choice=choices, **settings)
        assert (result.text in choices, result.matched, result.finish_reason) == (True, True, "stop")
    assert letters.generate("to", choice=["be", "go"]).text == letters.rank("to", ["be", "go"]).best


def test_a_choice_that_outgrows_the_context_blames_the_context(letters):
    choices = ["--choice", " a long thing", "--choice", " a longer thing"]
    assert "context of 16" in run("generate", "to be or", "-m", letters.checkpoint.folder, *choices, status=1).err


def test_generation_passes_the_context_limit_only_with_slide(letters):
    assert letters.generate("to be", seed=1).finish_reason == "context"
    result = letters.generate("to be", seed=1, slide=True, max_tokens=60)
    assert (len(result.text), result.finish_reason) == (60, "length")
    assert result.tokens == letters.generate("to be", seed=1, slide=True, max_tokens=60, speculate=False).tokens

    theirs, ids, start = reference(letters.checkpoint.folder), letters.tokenize("to be").ids, 0
    for token in result.tokens:
        start += 8 if len(ids) - start > 16 else 0
        assert token.logprob == pytest.approx(reference_logprobs(theirs, ids[start:])[-1, token.id], abs=1e-3)
        ids.append(token.id)
    assert letters.generate(ids[:-1], seed=1, slide=True, max_tokens=1).tokens == result.tokens[-1:]


def test_a_bos_token_stays_in_a_sliding_window(model):
    ids = [0, *random_ids(450)]
    kept = model.generate([0, *ids[200:]], max_tokens=1, temperature=0)
    assert model.generate(ids, max_tokens=1, temperature=0, slide=True).tokens == kept.tokens
