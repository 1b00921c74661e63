"""Tests reading and writing tables, and resuming a batch's output file."""

import csv
import io
import json
import re
import shutil
import subprocess
import time

import pytest
from support.checkpoints import edit_json
from support.running import TIMEOUT_SECONDS, command, error_message, json_lines, needs_posix, run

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
def test_a_table_that_cannot_be_read_is_rejected_first(tiny, tmp_path, data, options, message):
    (tmp_path / "t.csv").write_bytes(data)
    assert message in error_message(
        "generate", "--batch", tmp_path / "t.csv", "-m", tiny, *options, "-o", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


@pytest.fixture
def batch(tiny, tmp_path):
    (tmp_path / "in.csv").write_bytes(saved([["text"], *([f"Row\n{i}"] for i in range(600))]).encode("utf-8-sig"))
    return "generate", "--batch", tmp_path / "in.csv", "-m", tiny, "-n", 9, "-o"


def test_a_killed_run_with_a_random_seed_is_finished_to_an_unbroken_ones_texts(batch, tmp_path):
    out = tmp_path / "out.jsonl"
    with subprocess.Popen(command(*batch, out)) as process:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (out.exists() and out.stat().st_size):
            assert time.monotonic() < deadline
            time.sleep(0.002)
        process.kill()
    with out.open("a") as file:
        file.write('{"row": 99, "te')
    assert out.read_text().count("\n") < 600
    assert "--resume" in error_message(*batch, out)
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


def test_a_file_from_other_input_or_settings_or_edited_by_hand_is_not_resumed(batch, tmp_path):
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


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("end", [b"\n", b""])
def test_a_last_row_that_was_edited_to_be_shorter_is_not_overwritten(tiny, tmp_path, name, end):
    arguments = "generate", "--batch", "-m", tiny, "-n", 2, "-o", (out := tmp_path / name), "--resume"
    run(*arguments, stdin="The cat\nthe fox")
    start, _, rest = out.read_bytes().rpartition(b"the fox")
    out.write_bytes(edited := start + b"dog" + rest.removesuffix(b"\n") + end)
    assert "edited" in run(*arguments, stdin="The cat\nthe fox", status=2).err
    assert out.read_bytes() == edited


def test_a_model_is_known_by_the_content_of_all_that_decides_its_output(folder, tmp_path):
    def resumed(model, status):
        unembed.load(model)  # which is quicker here than in a command
        options = "-m", model, "-n", 1, "-o", tmp_path / "out", "--resume"
        return run("generate", "--batch", *options, stdin="a", status=status)

    resumed(folder, 0)
    resumed(shutil.copytree(folder, tmp_path / "fetched again", copy_function=shutil.copy), 0)
    for file, change, named in (
        ("config.json", {"rms_norm_eps": 0.1}, "model config"),
        ("generation_config.json", {"top_k": 2}, "generation config"),
        ("tokenizer_config.json", {"add_bos_token": True}, "tokenizer config"),
    ):
        edit_json(folder / file, **change)
        assert named in resumed(folder, 2).err


@pytest.mark.parametrize("program", [["generate"], ["inspect-logits"], ["unembed", "score"]])
def test_one_result_goes_to_a_new_file_in_its_extensions_format(tiny, tmp_path, program):
    assert run(*program, "The cat", "-m", tiny, "-o", tmp_path / "out.json").out == ""
    before = (tmp_path / "out.json").read_text()
    assert json.loads(before)["model"] == str(tiny)
    assert "never overwritten" in error_message(*program, "The", "-m", tiny, "-o", tmp_path / "out.json")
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


def tsv_rows(tmp_path, *lines, **options):
    (tmp_path / "t.tsv").write_text("".join(f"{line}\n" for line in ("id\ttext", *lines)))
    return [row["text"] for row in unembed.read_table(tmp_path / "t.tsv", **options)]


def test_a_tsv_keeps_its_quotes_unless_it_shows_that_they_enclose_cells(tmp_path):
    texts = ['"Open', "plain", 'shut"', '"Stop," he said.']
    assert tsv_rows(tmp_path, *(f"{i}\t{text}" for i, text in enumerate(texts))) == texts
    assert tsv_rows(tmp_path, '1\t"two', 'lines"', '2\t"a, b"') == ["two\nlines", "a, b"]
    assert tsv_rows(tmp_path, '1\t"say ""no"""') == ['say "no"']


def test_a_tsv_that_can_be_read_in_both_ways_is_rejected_until_told_which(tmp_path):
    lines = "0\tfirst", '1\t"Open', "2\tplain", '3\tshut"'
    with pytest.raises(unembed.InputError, match="line 3 of"):
        tsv_rows(tmp_path, *lines)
    for others in (['4\t""'], []):
        with pytest.raises(unembed.InputError, match="line 2 of"):
            tsv_rows(tmp_path, '1\t"Open', "", "2", '3\tshut"', *others)
    assert tsv_rows(tmp_path, *lines, input_format="plain-tsv") == ["first", '"Open', "plain", 'shut"']
    assert tsv_rows(tmp_path, *lines, input_format="quoted-tsv") == ["first", "Open\n2\tplain\n3\tshut"]


def test_no_row_vanishes_without_a_warning(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("My words\n\ntext\nword\ntext\n```\n")
    assert [row["text"] for row in unembed.read_table(tmp_path / "t.csv")] == ["word", "text", "```"]
    assert "'My words'" in caplog.text
    (tmp_path / "t.csv").write_text("id,kind\n1,image\n2,text\n3,audio\n")
    with pytest.raises(unembed.InputError, match="above line 3"):
        list(unembed.read_table(tmp_path / "t.csv"))


def test_a_spreadsheet_gets_its_table_back_as_it_wrote_it(tiny, model, tmp_path):
    kept = ["+44 20 7946 0958", "-.5", "-", "+1 (555) 010-9999", "@sam hi", "\u202b123\u202c"]
    formulas = ["=A1", "-1+A1", "@SUM(A1)"]
    table = saved([["text", "note"], *(["a", each] for each in kept + formulas)], ";")
    (tmp_path / "in.csv").write_text(table, "utf-8-sig")
    run("unembed", "score", "--batch", tmp_path / "in.csv", "-m", tiny, "--choice", " x", "-o", tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_text("utf-8")
    assert text.startswith("\ufefftext;note;")
    rows = list(csv.DictReader(io.StringIO(text), delimiter=";"))
    assert [row["note"] for row in rows] == [*kept, *(f"'{each}" for each in formulas)]
    logprob = str(model.rank("a", [" x"]).choices[0].logprob)
    assert (rows[0]["best"], rows[0]["logprob"]) == ("x", logprob.replace(".", ","))


def test_settings_are_read_as_a_spreadsheet_writes_them(model, tmp_path):
    (tmp_path / "t.csv").write_text("Text;Temperature;MAX_TOKENS;Ignore EOS;top_p\nThe cat;0,5;3,0;YES;NA\n")
    [row] = model.generate_batch(unembed.read_table(tmp_path / "t.csv"), seed=1)
    assert row.tokens == model.generate("The cat", temperature=0.5, max_tokens=3, ignore_eos=True, seed=1).tokens


def test_a_column_is_used_where_it_applies_and_is_data_where_it_does_not(model, tmp_path):
    (tmp_path / "t.csv").write_text("context,region,patch_from\nThe, cat,the fox\n")
    [scored] = model.score_batch(unembed.read_table(tmp_path / "t.csv", "region"), column="region")
    assert scored.logprob == model.score(" cat", context="The").logprob
    [inspected] = model.inspect_batch(unembed.read_table(tmp_path / "t.csv", "region"), column="region", heads=True)
    assert inspected.heads
    assert inspected.fields["patch_from"] == "the fox"


def test_by_token_gives_a_line_a_token(tiny, model):
    output = run("unembed", "score", "--batch", "--by", "token", "--format", "csv", "-m", tiny, stdin="The cat").out
    found = [(row["token"], float(row["logprob"])) for row in csv.DictReader(io.StringIO(output))]
    assert found == [(token.token, token.logprob) for token in model.score("The cat").tokens]


@pytest.mark.parametrize("name", ["out.xlsx", "out.parquet", "out.csv.gz", "out.html"])
def test_a_format_that_is_not_written_is_rejected(tiny, tmp_path, name):
    assert ".csv and .tsv" in error_message("generate", "--batch", "-m", tiny, "-o", tmp_path / name, stdin="a")
    assert not list(tmp_path.iterdir())


def test_a_text_of_thousands_of_lines_gets_both_its_result_and_a_figure(tiny, tmp_path):
    arguments = "-m", tiny, "-o", tmp_path / "r.json", "--save", tmp_path / "p.png"
    run("unembed", "score", *arguments, stdin="a\n" * 3000)
    assert len(json.loads((tmp_path / "r.json").read_text())["tokens"]) == 5999
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@needs_posix
def test_an_output_that_hits_the_limit_on_file_size_is_named_in_one_line_and_can_be_finished(batch, tmp_path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    out = tmp_path / "out.jsonl"
    assert error_message(*batch, out, status=1, preexec_fn=limit) == f"Error: File too large: {out}."
    run(*batch, out, "--resume")
    assert len(json_lines(out.read_text())) == 600


def test_the_accuracy_of_a_resumed_run_counts_the_earlier_rows(tiny, tmp_path):
    arguments = "unembed", "score", "--batch", "-m", tiny, "--choice", "a", "--choice", "b", "-o", tmp_path / "out"
    rows = [json.dumps({"text": "The", "answer": answer}) + "\n" for answer in "ab"]
    run(*arguments, stdin=rows[0])
    assert "accuracy 0.5000 (1 of 2)" in run(*arguments, "--resume", stdin="".join(rows)).err


def test_a_resumed_table_goes_on_as_it_began(tiny, tmp_path):
    arguments = "unembed", "score", "--batch", "-m", tiny, "-o", tmp_path / "out.csv", "--resume"
    run(*arguments, stdin="id;text\n1;a\n")
    run(*arguments, stdin="id,text\n1,a\n2.5,b\n")
    assert re.match(r"2\.5;b;1;-\d+,\d+;", (tmp_path / "out.csv").read_text().splitlines()[-1])
