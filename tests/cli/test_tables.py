"""Tables in and out, and output files that can be finished."""

import csv
import hashlib
import io
import json
import struct
import subprocess
import time
import zlib

import pytest
from support.running import PATIENCE, command, json_lines, refusal, run

import unembed

HEADER = ["id", "Body", "system"]
CELLS = [["1", "The cat, sat", "mail"], ["-2", 'say "no";\nthen go', "=1+1"], ["3", "café", ""]]


def saved(rows, delimiter=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    return text.getvalue()


FORMS = {
    "plain": saved([HEADER, *CELLS]),
    "excel": "\ufeff" + saved([HEADER, *CELLS], ";", "\r\n"),
    "tabs": saved([HEADER, *CELLS], "\t"),
    "title": saved([["Tickets, week 3", "", ""], [], HEADER, *CELLS]),
    "title named like a column": saved([["Body"], HEADER, *CELLS]),
    "the same, padded": saved([["Body", "", ""], [], HEADER, *CELLS]),
    "fenced": f"```csv\n{saved([HEADER, *CELLS])}```\n",
    "sep line": "sep=;\n" + saved([HEADER, *CELLS], ";"),
    "empty rows and columns": saved(
        [[*row, "", ""] for row in [HEADER, CELLS[0], ["", "", ""], *CELLS[1:], [" "] * 3]]
    ),
    "header again": saved([HEADER, CELLS[0], HEADER, *CELLS[1:]]),
    "padded names": saved([[" id", "Body ", " system"], *CELLS]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_spreadsheets_save_it_gives_its_rows(tmp_path, form):
    (tmp_path / "t.csv").write_bytes(FORMS[form].encode())
    assert list(unembed.read_table(tmp_path / "t.csv", ["body"])) == [
        dict(zip(HEADER, row, strict=True)) for row in CELLS
    ]


@pytest.mark.parametrize("form", ["plain", "excel", "title"])
def test_labelling_a_piped_table_keeps_its_columns(tiny, model, form):
    options = ("--template", r"Ticket: {body}\n{{id}}", "--choice", "A", "--choice", "B", "--format", "csv")
    header, *rows = csv.reader(io.StringIO(run("generate", "--batch", "-m", tiny, *options, stdin=FORMS[form]).out))
    assert header == [*HEADER, "row", "text", "finish_reason", "error"]
    labels = [model.generate(f"Ticket: {row[1]}\n{{id}}", choice=["A", "B"]).text for row in CELLS]
    kept = [[cell.replace("=", "'=") for cell in row] for row in CELLS]
    assert rows == [[*kept[i], str(i), labels[i], "stop", ""] for i in range(3)]


def test_other_columns_and_keys_come_back_as_fields(tiny, model):
    first, *_ = json_lines(run("unembed", "score", "--batch", "--column", "body", "-m", tiny, stdin=FORMS["tabs"]).out)
    assert (first["row"], first["id"], first["fields"]) == (0, "1", {"id": "1", "system": "mail"})
    assert first["logprob"] == model.score("The cat, sat").logprob
    rows = [{"prompt": "a", "topic": 1, "speed": 2, "seed": 3}, {"prompt": "a", "Max-Token": 1, "topic": 2}, "b"]
    good, bad, plain = model.generate_batch(rows, max_tokens=1)
    assert (good.row, good.seed, good.fields, plain.row, plain.fields) == (0, 3, {"topic": 1, "speed": 2}, 2, None)
    assert (bad.row, bad.fields["topic"], "Spell it 'max_tokens'" in str(bad)) == (1, 2, True)


def test_a_table_made_for_a_batch_can_hold_settings_and_a_bad_row_loses_nothing(tiny, tmp_path):
    table = 'Text,max_tokens,ignore_eos,stop\na,2,TRUE,\n,1,,\nb,1,,x,extra\n"c"d,1,,\ne,,,"[""a"", ""b""]"\n'
    (tmp_path / "t.csv").write_text(table)
    done = run("generate", "--batch", tmp_path / "t.csv", "-m", tiny, "-n", 0, status=1)
    first, empty, wide, broken, last = json_lines(done.out)
    assert (len(first["tokens"]), last["tokens"]) == (2, [])
    assert [(row["line"], row["error"][:12]) for row in (empty, wide, broken)] == [
        (3, "The row's 'T"),
        (4, "The row has "),
        (5, "The row isn'"),
    ]
    output = run("generate", "--batch", tmp_path / "t.csv", "-m", tiny, "-n", 0, "--format", "tsv", status=1).out
    assert output.splitlines()[3].startswith("b\t1\t\tx,extra\t2")


def test_keys_that_only_later_rows_have_are_kept_in_a_table(tiny):
    rows = '{"text": "a"}\n{"text": "b", "tags": ["x"]}\n'
    output = run("generate", "--batch", "-m", tiny, "-n", 1, "--format", "csv", stdin=rows).out
    _, second = csv.DictReader(io.StringIO(output))
    assert (second["text"], json.loads(second["other_keys"])) == ("b", {"tags": ["x"]})
    assert "result_text" in second


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FORMS["plain"].encode(), [], "no column called prompt or text"),
        (FORMS["plain"].encode(), ["--template", "{bdy}"], "no column 'bdy'. Its columns are 'id', 'Body'"),
        (FORMS["plain"].encode(), ["--template", "body"], "names no column"),
        (FORMS["plain"].encode("cp1252"), ["--column", "body"], "not valid UTF-8 in line 5"),
        (b"text,text\na,b\n", [], "two columns"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_first(tiny, tmp_path, data, options, message):
    (tmp_path / "t.csv").write_bytes(data)
    assert message in refusal("generate", "--batch", tmp_path / "t.csv", "-m", tiny, *options, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def batch(tiny, tmp_path):
    (tmp_path / "in.csv").write_bytes(saved([["text"], *([f"Row\n{i}"] for i in range(600))]).encode("utf-8-sig"))
    return "generate", "--batch", tmp_path / "in.csv", "-m", tiny, "-n", 9, "-o"


def test_a_killed_run_with_a_random_seed_is_finished_to_an_unbroken_ones_texts(batch, tmp_path):
    out = tmp_path / "out.jsonl"
    with subprocess.Popen(command(*batch, out)) as process:
        deadline = time.monotonic() + PATIENCE
        while not (out.exists() and out.stat().st_size):
            assert time.monotonic() < deadline
            time.sleep(0.002)
        process.kill()
    with out.open("a") as file:
        file.write('{"row": 99, "te')
    assert out.read_text().count("\n") < 600
    assert "--resume" in refusal(*batch, out)
    run(*batch, out, "--resume")
    resumed = json_lines(out.read_text())
    unbroken = json_lines(run(*batch[:-1], "--seed", resumed[0]["seed"]).out)
    assert [row | {"timings": 0} for row in resumed] == [row | {"timings": 0} for row in unbroken]


@pytest.mark.parametrize("keep", [5, 4000, -1, None])
def test_a_table_that_is_torn_anywhere_is_finished_to_the_same_bytes(batch, tmp_path, keep):
    run(*batch, out := tmp_path / "out.csv", "--resume")
    whole = out.read_bytes()
    assert whole.startswith("\ufefftext,row,result_text".encode())
    out.write_bytes(whole[:keep])
    run(*batch, out, "--resume")
    assert out.read_bytes() == whole


def test_a_file_from_other_input_or_settings_or_hands_is_not_resumed(batch, tmp_path):
    run(*batch, out := tmp_path / "out.csv")
    whole, source = out.read_bytes(), tmp_path / "in.csv"

    def refused(*options):
        before = out.read_bytes()
        message = run(*batch, out, "--resume", *options, status=2).err
        assert out.read_bytes() == before
        return message

    assert "another temperature" in refused("-t", 0.5)
    assert "another seed" in refused("--seed", 1)
    for notes in (b"My notes\n", b"My notes"):
        out.write_bytes(whole + notes)
        assert "added to" in refused()
    out.write_bytes(whole.replace(b"Row\n7", b"Row\nX"))
    assert "edited, at row 7" in refused()
    source.write_text(source.read_text().replace("Row\n3", "Row\nX"))
    assert "other input, from row 3" in refused()
    (tmp_path / ".out.csv.resume").unlink()
    assert "journal" in refused()


def test_a_journal_of_version_1_is_resumed(tiny, tmp_path):
    """Written out here by its documented layout, which later releases must go on reading."""
    weights = (tiny / "model.safetensors").stat()
    recipe = {"max_tokens": 0, "command": "generate", "echo": False, "quantize": "none", "format": "text"}
    recipe["model"] = [["model.safetensors", weights.st_size, weights.st_mtime_ns]]
    entry = hashlib.blake2b(b'"a"', digest_size=8).digest() + struct.pack("<QI?", 5, zlib.crc32(b"kept\n"), False)
    (tmp_path / ".out.resume").write_bytes(
        json.dumps({"version": 1, "seed": 7, "recipe": recipe}).encode() + b"\n" + entry
    )
    (tmp_path / "out").write_bytes(b"kept\n")
    run(
        "generate", "--batch", "-m", tiny, "-n", 0, "--format", "text", "-o", tmp_path / "out", "--resume", stdin="a\nb"
    )
    assert (tmp_path / "out").read_text() == "kept\n\n"


@pytest.mark.parametrize("program", [["generate"], ["inspect-logits"], ["unembed", "score"]])
def test_one_result_goes_to_a_new_file_in_its_extensions_format(tiny, tmp_path, program):
    assert run(*program, "The cat", "-m", tiny, "-o", tmp_path / "out.json").out == ""
    before = (tmp_path / "out.json").read_text()
    assert json.loads(before)["model"] == str(tiny)
    assert "never overwritten" in refusal(*program, "The", "-m", tiny, "-o", tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == before


def test_a_stray_quote_spoils_only_its_own_row_and_loses_no_text(tmp_path):
    (tmp_path / "t.csv").write_text('id,text\n1,"Help" he said\n2,"open\n3,three\n4,"fo\nur"\n5,"never closed\n6,six\n')
    found = [(row.line, *row.values(), bool(row.fault)) for row in unembed.read_table(tmp_path / "t.csv")]
    assert found == [
        (2, "1", '"Help" he said', True),
        (3, "2", '"open', True),
        (4, "3", "three", False),
        (5, "4", "fo\nur", False),
        (7, "5", '"never closed', True),
        (8, "6", "six", False),
    ]


def test_a_last_column_with_no_name_is_kept(tmp_path):
    (tmp_path / "t.csv").write_text("id,text,,\n1,hi,note,\n2,yo,,\n")
    assert list(unembed.read_table(tmp_path / "t.csv")) == [
        {"id": "1", "text": "hi", "": "note"},
        {"id": "2", "text": "yo", "": ""},
    ]
