import csv
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.running import error_message, json_lines, needs_posix, run, run_json

PROMPT = "The cat sat on the"
HOSTILE = "=1+1 <script>alert(1)</script> \x1b[2J &amp;"


def csv_rows(*arguments):
    return list(csv.DictReader(io.StringIO(run(*arguments, "--format", "csv").out)))


def test_the_table_json_and_csv_agree(smollm):
    text, found, rows = (
        run("inspect-logits", PROMPT).out,
        run_json("inspect-logits", PROMPT),
        csv_rows("inspect-logits", PROMPT),
    )
    [position] = found["positions"]
    top = position["top_logprobs"]
    assert (len(top), position["position"], len(found["prompt_ids"])) == (10, 4, 5)
    assert [(int(row["id"]), float(row["prob"])) for row in rows] == [(each["id"], each["prob"]) for each in top]
    total = sum(each["prob"] for each in top)
    assert float(rows[-1]["cumulative"]) == pytest.approx(total)
    assert re.search(
        rf"1 +␣bed +{top[0]['id']} +{top[0]['logit']:.2f} +{top[0]['prob']:.1%} +█+ +{top[0]['prob']:.1%}", text
    )
    assert f"entropy {position['entropy'] / np.log(2):.2f} bits · the other 49,142 tokens hold {1 - total:.1%}" in text
    assert "␣cat 2644" in text
    assert "\x1b" not in text


def test_top_zero_is_the_whole_distribution(smollm):
    rows = csv_rows("inspect-logits", PROMPT, "--top", 0)
    assert len({row["id"] for row in rows}) == 49152
    assert float(rows[-1]["cumulative"]) == pytest.approx(1, abs=1e-5)
    assert "limit" in error_message("inspect-logits", PROMPT, "--top", 0, "--layers", "--positions", "all")


def test_sampler_options_show_what_cut_each_candidate(smollm):
    options = ("inspect-logits", PROMPT, "--temp", 1, "--top-k", 8, "--top-p", 0.8, "--min-p", 0.5)
    top = run_json(*options)["positions"][0]["top_logprobs"]
    assert list(dict.fromkeys(each.get("cut_by") for each in top)) == [None, "min-p", "top-p", "top-k"]
    assert sum(each["sample_prob"] for each in top) == pytest.approx(1)
    assert "✕ min-p" in run(*options).out
    assert "sampled" not in run("inspect-logits", PROMPT).out


def test_named_tokens_however_unlikely(smollm):
    text = run("inspect-logits", PROMPT, "--token", " democracy", "--token", " matriculate").out
    assert re.search(r"␣democracy has rank [\d,]{5,}", text)
    assert "␣matriculate is 3 tokens" in text


def test_layers_and_explanations_in_json_and_csv(tiny):
    options = ("inspect-logits", PROMPT, "-m", tiny, "--top", 2)
    deep = (*options, "--layers", "--positions", "all")
    found = run_json(*deep)
    assert [[view["layer"] for view in position["layers"]] for position in found["positions"]] == [[None, 0, 1]] * 5
    assert json_lines(run(*deep, "--format", "jsonl").out)[:-1] == found["positions"]
    assert len(csv_rows(*deep)) == 5 * 3 * 2
    logit = run_json(*options, "--explain")["explanation"]["attributions"][0]["logit"]
    assert sum(float(row["logit"]) for row in csv_rows(*options, "--explain")) == pytest.approx(logit, abs=1e-4)


def test_saved_arrays(tiny, tmp_path):
    path = tmp_path / "out.safetensors"
    for _ in range(2):
        found = run_json("inspect-logits", PROMPT, "-m", tiny, "--positions", "all", "--layers", "--save", path)
    arrays, embedding = load_file(path), load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_allclose(arrays["hidden"] @ embedding.T, arrays["logits"], atol=1e-4)
    assert arrays["logits"].max(1).tolist() == [position["top_logprobs"][0]["logit"] for position in found["positions"]]
    assert arrays["layer_hidden"].shape == (5, 3, 72)
    scored = run_json("unembed", "score", PROMPT, "-m", tiny, "--save", path)
    assert load_file(path)["logprobs"].sum() == pytest.approx(scored["logprob"])


def test_save_never_overwrites_weights(folder):
    weights = folder / "model.safetensors"
    before = weights.read_bytes()
    assert "may be a model's weights" in error_message("inspect-logits", "a", "-m", folder, "--save", weights)
    assert ".svg" in error_message("inspect-logits", "a", "-m", folder, "--save", folder / "picture.jpg")
    assert weights.read_bytes() == before


def test_save_replaces_only_an_unedited_image_of_its_own(tiny, tmp_path):
    essay, picture = tmp_path / "essay.html", tmp_path / "picture.html"
    essay.write_text("<p>The cat</p>")
    score = ("unembed", "score", "-f", essay, "-m", tiny, "--save")
    assert "wasn't saved by unembed" in error_message(*score, essay)
    assert essay.read_text("utf-8") == "<p>The cat</p>"
    picture.touch()  # as mktemp leaves it
    run(*score, picture)
    run(*score, picture)
    picture.write_text(picture.read_text("utf-8").replace("</body>", "My notes</body>"), "utf-8")
    assert "edited since" in error_message(*score, picture)


@needs_posix
@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_save_keeps_the_mode_and_writes_through_links(tiny, tmp_path, link):
    real, other = tmp_path / "real.svg", tmp_path / "other.svg"
    run("inspect-logits", "cat", "-m", tiny, "--save", real)
    before = real.read_text("utf-8")
    real.chmod(0o600)
    getattr(other, link)(real)
    run("inspect-logits", "fox", "-m", tiny, "--save", other)
    assert before != real.read_text("utf-8") == other.read_text("utf-8")
    assert real.stat().st_mode & 0o777 == 0o600
    assert sorted(tmp_path.iterdir()) == [other, real]


def test_hostile_text_stays_text_in_images(smollm, tmp_path):
    choice = HOSTILE.removeprefix("=1+1 ")  # or a figure would shorten its label
    run("unembed", "score", "a", "--choice", choice, "--save", tmp_path / "out.svg")
    svg = ElementTree.parse(tmp_path / "out.svg").getroot()
    assert not any("script" in element.tag for element in svg.iter())
    text = "".join(svg.itertext())
    assert r"<script>alert(1)</script> \x1b[2J &amp;" in text.replace("␣", " ")
    assert "https:" not in text


def test_hostile_text_stays_text_in_csv(smollm):
    [choice] = csv_rows("unembed", "score", "a", "--choice", HOSTILE)
    assert choice["text"] == "'" + HOSTILE.replace("\x1b", r"\x1b")
    tokens = [row["token"] for row in csv_rows("inspect-logits", "x", "--top", 0)]
    assert {"'=", " -", "@", r"\x1b"} <= set(tokens)
    assert not [token for token in tokens if re.match(r"\s*(=|[-+@].*\w)", token) or not token.isprintable()]


def test_score_in_each_format(smollm):
    options = ("unembed", "score", " on the mat", "--context", "The cat sat")
    found = run_json(*options)
    assert {"model", "logprob", "perplexity", "bits_per_byte", "tokens"} <= set(found)
    assert [token["token"] for token in found["tokens"]] == [" on", " the", " mat"]
    assert [int(row["rank"]) for row in csv_rows(*options)] == [token["rank"] for token in found["tokens"]]
    assert json_lines(run(*options, "--format", "jsonl").out)[:-1] == found["tokens"]
    assert f"perplexity {found['perplexity']:.2f}" in run(*options).out


def test_piped_choices_come_best_first(smollm):
    lines = run("unembed", "score", "The sky is", "--choice", " toast", "--choice", " blue").out.splitlines()
    assert [line.split("\t")[0] for line in lines] == [" blue", " toast"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([""], "nothing to score"),
        (["a", "--stride", 0], "--stride"),
        (["a", "--window", 9999], "--window"),
        (["a", "--top", -1], "--top"),
    ],
)
def test_bad_scoring(tiny, options, message):
    assert message in error_message("unembed", "score", "-m", tiny, *options)
