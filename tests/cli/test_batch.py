import json
import subprocess
import time

import pytest
from support.running import command, cpu_seconds, json_lines, needs_posix, run
from support.terminal import Terminal

from unembed import InputError
from unembed.batch.inputs import BatchInputs


def test_bad_rows_are_reported_by_line_and_lose_no_other(tiny, model, tmp_path):
    lines = [
        b'\xef\xbb\xbf{"prompt": "The cat"}',
        b"",
        b'{"prompt": "the fox", "id": "x", "seed": 99, "max_tokens": 2, "top_p": null, "messages": null}',
        b"{broken",
        b"  ",
        b'{"prompt": "a", "top_p": 9, "id": 7}',
        b"caf\xe9",
        b'{"prompt": "a", "temprature": 1}',
        b'[{"prompt": "a"}]',
        b'"' + b"z" * 500 + b'"',
        b'"the end"',
    ]
    (tmp_path / "rows").write_bytes(b"\r\n".join(lines))
    for source in (["-f", tmp_path / "rows"], [tmp_path / "rows"], []):
        done = run("generate", "--batch", *source, "-m", tiny, "--seed", 10, "-n", 4, stdin=b"\n".join(lines), status=1)
        first, own, *bad, last = json_lines(done.out)
        assert [row["line"] for row in bad if row["error"]] == [4, 6, 7, 8, 9, 10]
        assert (own["id"], bad[1]["id"], done.err.count("Error in line")) == ("x", 7, 6)
        for row, prompt, seed, count in ((first, "The cat", 10, 4), (own, "the fox", 99, 2), (last, "the end", 18, 4)):
            assert (row["prompt"], row["text"]) == (prompt, model.generate(prompt, seed=seed, max_tokens=count).text)


@pytest.mark.parametrize("program", [("generate", "-n", 3), ("unembed", "score")])
def test_a_coprocess_answers_each_row_before_the_next_and_idles_between(tiny, program):
    arguments = command(*program, "--batch", "-m", tiny)
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for i in range(3):
            process.stdin.write(json.dumps({"prompt": "The cat", "id": i}) + "\n\n")
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["id"] == i
        time.sleep(0.2)
        before = cpu_seconds(process.pid)
        time.sleep(0.5)
        assert cpu_seconds(process.pid) - before < 0.03
    assert process.returncode == 0


def test_samples_count_up_from_the_seed(tiny, model):
    options = ("generate", "The cat", "-m", tiny, "--samples", 3, "--seed", 7, "-n", 5)
    expected = [model.generate("The cat", seed=seed, max_tokens=5).text for seed in (7, 8, 9)]
    assert [row["text"] for row in json_lines(run(*options, "--format", "json").out)] == expected
    assert run(*options).out == "".join(f"{text}\n" for text in expected)


@needs_posix
def test_text_format_keeps_a_line_a_row_that_decodes_back_exactly(tiny):
    text = "a\nb C:\\new \x1b\xa0é\u2028"
    rows = '{"prompt": "x"}\n{\n{"prompt": "y"}\n'
    done = run("generate", "--batch", "-m", tiny, "--choice", text, "--format", "text", stdin=rows, status=1)
    first, failed, last = done.out.splitlines()
    assert (first, failed) == (last, "")
    assert subprocess.check_output(["bash", "-c", 'printf %b "$0"', first], env={"LC_ALL": "C.UTF-8"}).decode() == text


ROWS = [{"prompt": "The cat", "id": 1}, {"prompt": 'say "#no"'}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
FORMS = {
    "array on one line": json.dumps(ROWS),
    "array on many": json.dumps(ROWS, indent=2),
    "array with a row a line": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]\n",
    "array of strings": json.dumps([row["prompt"] for row in ROWS], indent=1),
    "as jq prints objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "strings": "\n".join(json.dumps(row["prompt"]) for row in ROWS),
    "comments": f"# my prompts\n\n{JSONL}// the end\n",
    "fenced": f"```jsonl\n{JSONL}```\n",
    "fenced array": f"```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "fenced strings": '```\n"The cat"\n"say \\"#no\\""\n```',
    "lines": 'The cat\r\n\r\nsay "#no"',
}


def read_rows(tmp_path, data, name="rows.txt", input_format=None):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [located.row for located in BatchInputs([tmp_path / name], input_format)]


@pytest.mark.parametrize("name", ["rows.txt", "rows.jsonl", "rows.json"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_batch_gives_its_real_rows(tmp_path, form, name):
    rows = read_rows(tmp_path, FORMS[form], "rows" if form == "lines" else name)
    assert [row if isinstance(row, str) else row["prompt"] for row in rows] == ["The cat", 'say "#no"']


@pytest.mark.parametrize(
    "lines",
    [
        ["# A heading", "[INST] hi [/INST]", "{name} is"],
        ["{name} is", "[1] A reference"],
        ['"To be," he said', '"or not"'],
        ["[1, 2, 3] are numbers"],
        ["Yes, and", "No, but"],
        ["[ ] buy milk", "[x] eggs"],
        ["12", "true"],
        ["Hello, world", "Goodbye, moon", "So long, sun"],
        ["Dear Sam", "hello,text", "bye"],
    ],
)
def test_prompts_that_look_a_little_like_something_else_are_prompts(tmp_path, lines):
    assert read_rows(tmp_path, "\n".join(lines)) == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (JSONL.encode("utf-16"), "UTF-16"),
        ("The cat\nthe fox".encode("utf-16-le"), "UTF-16"),
        (f"Here are the prompts:\n{JSONL}", "holds JSON too"),
        (json.dumps(ROWS, indent=2)[:-9], "not valid JSON.*line"),
        ('# What is a header?\n"To be"', "prompts or comments"),
        (str(ROWS), "not valid JSON"),
    ],
)
def test_a_batch_that_cannot_be_read_for_sure_is_rejected_before_any_row(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path, data)


def test_lines_of_ids_and_strings_with_a_null_are_json(tmp_path):
    assert read_rows(tmp_path, "[4, 5]\n[6]") == [[4, 5], [6]]
    assert read_rows(tmp_path, '"a"\nnull\n"b"') == ["a", None, "b"]


def test_the_input_format_can_be_named(tmp_path):
    assert read_rows(tmp_path, JSONL, input_format="lines") == JSONL.splitlines()


def test_a_piped_array_and_several_files_are_one_batch(tiny, tmp_path):
    (tmp_path / "first").write_text("one\n")
    (tmp_path / "last.jsonl").write_text('{"ids": [5, 6]}\nfour\n')
    files = ("-f", tmp_path / "first", "-f", "-", tmp_path / "last.jsonl")
    done = run("generate", "--batch", *files, "-m", tiny, "-n", 1, stdin=FORMS["array on many"], status=1)
    *good, bad = json_lines(done.out)
    assert [(row["prompt"], row.get("id")) for row in good[:3]] == [("one", None), ("The cat", 1), ('say "#no"', None)]
    assert good[3]["usage"]["prompt_tokens"] == 2
    assert (bad["file"], bad["line"]) == (str(tmp_path / "last.jsonl"), 2)


def test_score_classifies_lines(smollm):
    lines = "The sky is\nThe grass is\n"
    done = run(
        "unembed", "score", "--batch", "--choice", " green", "--choice", " blue", "--format", "text", stdin=lines
    )
    assert done.out == " blue\n green\n"


def test_a_terminal_gets_a_progress_bar_while_the_results_go_elsewhere(tiny, tmp_path):
    (tmp_path / "rows").write_text("The cat\n" * 100_000)
    with Terminal("generate", "--batch", tmp_path / "rows", "-m", tiny, "-n", 2, stdout=subprocess.DEVNULL) as terminal:
        terminal.wait_for("a second")
        terminal.press("\x03")
        assert terminal.finish() == 130
    assert terminal.text.strip() == "Interrupted."
