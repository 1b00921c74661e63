"""The files in 0.2.0/ were written by that release, with the model `tiny`. Every later one has to open them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.running import run

import unembed

WEIGHTS_MODIFIED = 1_700_000_000  # as they were for that release. A journal of version 1 knows a model by this.


@pytest.fixture
def files(folder, tmp_path):
    os.utime(folder / "model.safetensors", (WEIGHTS_MODIFIED, WEIGHTS_MODIFIED))
    unembed.load(folder)  # which is quicker here than in a command
    return shutil.copytree(Path(__file__).with_name("0.2.0"), tmp_path / "files")


def with_a_third_row(files):
    with (files / "rows.csv").open("a") as file:
        file.write("3;a mat\n")
    return "--batch", files / "rows.csv", "--resume"


@pytest.mark.parametrize(
    ("name", "options", "start"),
    [("texts.csv", ["-n", 3], b"3,a mat,2,"), ("texts.jsonl", ["-n", 1, "--top", 1], b'{"row": 2')],
)
def test_generated_rows_are_kept_and_the_rest_follow_in_their_format(files, folder, name, options, start):
    before = (files / name).read_bytes()
    run("generate", *with_a_third_row(files), "-m", folder, *options, "-o", files / name)
    assert (files / name).read_bytes().startswith(before + start)


@pytest.mark.parametrize(("name", "options"), [("scores.csv", []), ("words.csv", ["--by", "word"])])
def test_scores_are_made_again_rather_than_mixed_with_an_older_versions(files, folder, name, options):
    before = (files / name).read_bytes()
    arguments = "unembed", "score", *with_a_third_row(files), "-m", folder, *options, "-o"
    run(*arguments, files / name)
    run(*arguments, files / "fresh.csv")
    assert (files / name).read_bytes() == (files / "fresh.csv").read_bytes()
    assert (files / name.replace(".", "-old.")).read_bytes() == before


def test_a_session_goes_on(files, folder):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    before = json.loads((files / "session.json").read_bytes())
    run("unembed", "chat", "-m", folder, "--session", files / "session.json", "-n", 1, stdin="More\n")
    after = json.loads((files / "session.json").read_bytes())
    assert (after[:5], after[5]["content"], len(after)) == (before, "More", 7)
