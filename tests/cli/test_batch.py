import json
import subprocess
import time

import pytest
from support.running import Terminal, command, cpu_seconds, json_lines, run


def test_bad_rows_are_reported_by_line_and_lose_no_other(tiny, model, tmp_path):
    lines = [
        b"\xef\xbb\xbfThe cat",
        b"",
        b'{"prompt": "the fox", "id": "x", "seed": 99, "max_tokens": 2, "top_p": null, "messages": null}',
        b"{broken",
        b"  ",
        b'{"prompt": "a", "top_p": 9, "id": 7}',
        b"caf\xe9",
        b'{"prompt": "a", "colour": 1}',
        b'[{"prompt": "a"}]',
        b"z" * 500,
        b"the end",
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


def test_text_format_keeps_a_line_a_row(tiny):
    done = run("generate", "--batch", "-m", tiny, "--choice", "a\nb", "--format", "text", stdin="x\n{\ny\n", status=1)
    assert done.out == "a\\nb\n\na\\nb\n"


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
