"""Tests interventions, word surprisal, benchmarks, compare, tokenize and similar from the command line."""

import csv
import io

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from support.running import ON_WINDOWS, error_message, json_lines, run, run_json
from support.terminal import Terminal

PROMPT = "The cat sat on the"


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_json_is_the_apis_result(tiny, model):
    options = ["--token", "a", "--versus", "b", "--heads", "--attention", "1.0", "--sweep", "blocks", "--ablate", "0.1"]
    found = run_json("inspect-logits", PROMPT, "-m", tiny, *options, "--patch-from", "The cat sat on mat")
    keywords = {"versus": "b", "heads": True, "attention": "1.0", "sweep": "blocks", "ablate": "0.1"}
    assert found == model.inspect(PROMPT, tokens="a", patch_from="The cat sat on mat", **keywords).to_dict()
    assert set(found["heads"][0]) == {"layer", "head", "logit"}
    assert np.shape(found["attention"][0]["pattern"]) == (5, 5)
    assert found["sweep"][0]["site"] == "0.attn"
    assert found["interventions"] == ["ablate 0.1"]


def test_a_batchs_sweep_has_the_apis_columns_and_means_from_a_file(tiny, model, tmp_path):
    (tmp_path / "rows.csv").write_text(f"prompt,token\n{PROMPT},a\nThe brown fox,b\n")
    options = ["-m", tiny, "--sweep", "tokens", "--mean-from", tmp_path / "rows.csv", "--format", "csv"]
    found = table(run("inspect-logits", "--batch", tmp_path / "rows.csv", *options).out)
    expected = model.inspect(PROMPT, tokens="a", sweep="tokens", mean_from=[PROMPT, "The brown fox"]).rows()
    assert [{name: row[name] for name in expected[0]} for row in found[:5]] == [
        {name: "" if cell is None else str(cell) for name, cell in row.items()} for row in expected
    ]


def test_vectors_come_from_numpy_torch_or_an_earlier_save(tiny, model, tmp_path):
    vector = torch.linspace(-1, 1, 72).bfloat16()
    with_a_colon = tmp_path / ("b.npy" if ON_WINDOWS else "a:b.npy")  # there, the drive has one
    np.save(with_a_colon, vector.double().numpy()[None])
    save_file({"any": vector}, tmp_path / "v.safetensors")
    run("inspect-logits", "mat", "-m", tiny, "--site", "0", "--site", "1.2", "--save", tmp_path / "own.safetensors")
    own = load_file(tmp_path / "own.safetensors")

    def logprob(*options):
        return run_json("unembed", "score", PROMPT, "-m", tiny, *options, cwd=tmp_path)["logprob"]

    expected = model.score(PROMPT, steer={"0": vector * 2}).logprob
    assert logprob("--steer", f"0:{with_a_colon}:2") == expected
    assert logprob("--steer", "0:v.safetensors:3", "--steer", "0:v.safetensors:-1") == expected
    assert logprob("--replace", "1.2:own.safetensors") == model.score(PROMPT, replace={"1.2": own["site.1.2"]}).logprob


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("0:v.pt:1", "Pickles are never loaded"),
        ("0:objects.npy:1", "plain numbers"),
        ("0:none.npy:1", "Can't read"),
        ("0:two.safetensors:1", "has 2 (a, b)"),
        ("0:short.npy:1", "72 wide, but --steer has 3"),
        ("0:short.npy:x", "SITE:FILE:SCALE"),
    ],
)
def test_a_bad_vector_is_rejected(tiny, tmp_path, value, message):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    np.save(tmp_path / "short.npy", np.ones(3))
    save_file({"a": torch.ones(72), "b": torch.ones(72)}, tmp_path / "two.safetensors")
    assert message in error_message("generate", PROMPT, "-m", tiny, "--steer", value, cwd=tmp_path)


def test_a_resumed_batch_knows_its_vectors(tiny, tmp_path):
    np.save(tmp_path / "v.npy", np.ones(72))
    command = ["generate", "--batch", "-m", tiny, "-n", 1, "-o", "out.jsonl", "--resume", "--steer"]
    run(*command, "0:v.npy:1", stdin="a\n", cwd=tmp_path)
    run(*command, "0:v.npy:1", stdin="a\nb\n", cwd=tmp_path)
    assert "another steer" in error_message(*command, "0:v.npy:2", stdin="a\nb\n", cwd=tmp_path)


def test_a_csv_of_items_becomes_a_csv_of_words(tiny, model, tmp_path):
    (tmp_path / "in.csv").write_text('item,condition,sentence\n1,plain,The cat sat.\n2,odd,\n3,"a, b",yes no\n')
    command = ["unembed", "score", "--batch", "in.csv", "--column", "sentence", "--by", "word", "-m", tiny]
    run(*command, "-o", "out.csv", cwd=tmp_path, status=1)
    lines = table((tmp_path / "out.csv").read_text())
    assert [(line["item"], line["condition"], line["index"], line["word"]) for line in lines] == [
        ("1", "plain", "0", "The"),
        ("1", "plain", "1", "cat"),
        ("1", "plain", "2", "sat."),
        ("2", "odd", "", ""),
        ("3", "a, b", "0", "yes"),
        ("3", "a, b", "1", "no"),
    ]
    assert "is empty" in lines[3]["error"]
    assert float(lines[2]["surprisal"]) == model.score("The cat sat.", by="word").words[2].surprisal

    whole = (tmp_path / "out.csv").read_bytes()
    (tmp_path / "out.csv").write_bytes(whole[:-70])
    run(*command, "-o", "out.csv", "--resume", cwd=tmp_path, status=1)
    assert (tmp_path / "out.csv").read_bytes() == whole


def test_answers_give_accuracy(smollm):
    rows = "thing,Answer\nsky,blue\ngrass,B\ngrass,0\nsun,\n"
    options = ["--template", "The colour of the {thing} is", "--choice", " blue", "--choice", " green"]
    done = run("unembed", "score", "--batch", *options, "--normalize", "tokens", "--format", "csv", stdin=rows)
    assert [line["correct"] for line in table(done.out)] == ["true", "true", "false", ""]
    assert "accuracy 0.6667 (2 of 3); 1 more failed or had no answer" in done.err


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("text,choice,answer\nGrass is,\"[' blue', ' green']\",0\n", []),
        ("q,choices,answer\nGrass is,[' blue' ' green'],0\n", ["--column", "q"]),
        ('{"q": "Grass is", "choices": [" blue", " green"], "answer": 0}', ["--column", "q"]),
        ("q,A,B,answer\nGrass is,blue,green,A\n", ["--template", "{q}", "--choice", " {A}", "--choice", " {B}"]),
    ],
    ids=["pandas", "numpy", "json", "columns"],
)
def test_choices_come_as_benchmarks_hold_them(smollm, rows, options):
    [line] = table(run("unembed", "score", "--batch", *options, "--format", "csv", stdin=rows).out)
    assert (line["best"], line["correct"]) == ("green", "false")


def test_a_cell_that_could_be_a_choice_or_its_number_is_rejected(tiny):
    done = run("unembed", "score", "--batch", "-m", tiny, stdin="text,choice,answer\na,\"['1', '2']\",1\n", status=1)
    assert "could be the choice" in done.err


def test_a_column_named_like_an_option_is_only_data(tiny):
    rows = "attention,by,choice,sentence\nhigh,me,left,The cat\n"
    options = ["--batch", "--column", "sentence", "-m", tiny, "--format", "csv"]
    assert table(run("inspect-logits", *options, stdin=rows).out)[0]["prob"]
    assert table(run("unembed", "score", *options, stdin=rows).out)[0]["perplexity"]


def test_rows_are_inspected_with_tokens_of_their_own(tiny, model):
    rows = "prompt,token,versus,ablate\nThe cat,a,b,\nThe mat,b,c,1.1\n"
    command = ["inspect-logits", "--batch", "-m", tiny, "--top", 1]
    expected = [
        model.inspect("The cat", tokens="a", versus="b"),
        model.inspect("The mat", tokens="b", versus="c", ablate="1.1"),
    ]
    differences = [each.logit_difference for each in expected]
    assert [line["logit_difference"] for line in json_lines(run(*command, stdin=rows).out)] == differences
    lines = table(run(*command, "--format", "csv", stdin=rows).out)
    assert [float(line["logit_difference"]) for line in lines if line["kind"] == "top"] == differences
    heads = table(run(*command, "--heads", "--format", "csv", stdin=rows).out)
    assert [(line["row"], line["layer"], line["head"]) for line in heads[11:13]] == [("0", "1", "5"), ("1", "0", "0")]


def test_compare_takes_int8_for_the_second_model_and_rows(tiny, model):
    found = run_json("unembed", "compare", "-m", tiny, "--quantize", "int8", PROMPT)
    assert found["quantize"] == ["none", "int8"]
    assert found["mean_kl"] > 0
    assert [token["logprobs"][0] for token in found["tokens"]] == [t.logprob for t in model.score(PROMPT).tokens]
    batch = "unembed", "compare", "-m", tiny, "-m", tiny, "--batch", "--format", "csv"
    lines = table(run(*batch, stdin="z?\n").out)
    assert [(line["prompt"], line["token"], line["kl"]) for line in lines] == [("z?", "z", "0.0"), ("z?", "?", "0.0")]
    lines = table(run(*batch, "--by", "text", stdin="a b\nc d\n").out)
    assert [(line["prompt"], line["mean_kl"]) for line in lines] == [("a b", "0.0"), ("c d", "0.0")]
    assert "Name two models" in error_message("unembed", "compare", "-m", tiny, PROMPT)


def test_tokenize_needs_no_weights_and_no_room_in_the_context(folder, model, tmp_path):
    (folder / "model.safetensors").unlink()
    env = {"UNEMBED_CACHE": str(tmp_path / "unused")}
    text = "The cat\t日\\n " * 200
    found = run_json("unembed", "tokenize", text, "-m", folder, env=env)
    assert found["ids"] == model.tokenizer.inner.encode(text).ids
    assert run("unembed", "tokenize", "--ids", ",".join(map(str, found["ids"])), "-m", folder).out == f"{text}\n"
    assert len(run("unembed", "tokenize", text, "-m", folder).out.splitlines()) == len(found["ids"]) > 400
    assert not (tmp_path / "unused").exists()


def test_similar_lists_neighbours(tiny, model):
    assert run_json("unembed", "similar", " cat", "-m", tiny) == model.similar(" cat").to_dict()
    assert len(table(run("unembed", "similar", "--ids", 70, "--top", 3, "-m", tiny, "--format", "csv").out)) == 3


def test_the_live_view_shows_the_probabilities_before_after_and_as_sampled(tiny, model):
    with Terminal("generate", PROMPT, "-m", tiny, "-n", 3, "--seed", 1, "--ablate", "1.mlp") as terminal:
        terminal.finish()
    *written, last = model.generate(PROMPT, max_tokens=3, seed=1, ablate="1.mlp").tokens
    ids = model.tokenize(PROMPT).ids + [token.id for token in written]
    before = np.exp(model.score([last.id], context=ids).logprob)
    assert "before   after sampled" in terminal.text
    [drawn] = [line for line in terminal.lines if line.startswith("▸")]
    shown = [float(word[:-1]) / 100 for word in drawn.split() if word.endswith("%") and len(word) > 1]
    assert shown == pytest.approx([before, last.prob, np.exp(last.sample_logprob)], abs=6e-4)
