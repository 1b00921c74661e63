"""Tests how files, stdin and TEXT make one prompt."""

import subprocess

import pytest
from support.running import BIN, command, json_lines, needs_posix, run, run_json


@pytest.fixture
def chat(prepared_folder):
    (prepared_folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return "--chat", "-m", prepared_folder, "-n", 0


def test_files_come_in_order_and_then_the_text(tiny, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}\n")
    files = ("-f", tmp_path / "b", "-f", "-", "-f", tmp_path / "a")
    assert (
        run_json("generate", "text", *files, "-m", tiny, "-n", 0, stdin="piped\n")["prompt"]
        == "b\n\npiped\n\na\n\ntext"
    )


def test_in_a_chat_piped_text_goes_before_the_text_and_a_line_says_so(chat):
    done = run("generate", "Summarise", *chat, "--format", "json", stdin="notes\n")
    assert json_lines(done.out)[0]["prompt"] == "notes\n\nSummarise"
    assert "Read 5 characters from stdin" in done.err
    assert "stdin" not in run("generate", "Summarise", *chat, stdin="").err
    assert run_json("generate", "Summarise", "-f", "-", *chat, stdin="notes")["prompt"] == "notes\n\nSummarise"


@needs_posix
def test_a_redirected_file_is_read_unless_the_shell_has_begun_it(chat, tmp_path):
    (tmp_path / "list").write_text("one\ntwo\n")
    generate = f"{BIN}/generate {' '.join(map(str, chat))} --echo"
    script = f'{generate} all < list; while read line; do {generate} "$line"; done < list'
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path) == b"one\ntwo\n\nall\none\ntwo\n"


def test_a_slow_pipe_is_waited_for_and_stderr_says_so(chat):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command("generate", "hi", *chat, "--echo"), text=True, **pipes) as process:
        assert process.stderr.readline().startswith("Waiting for stdin")
        assert process.communicate("late")[0] == "late\n\nhi\n"


def test_piped_text_that_a_plain_prompt_leaves_unread_is_pointed_out(tiny):
    options = "generate", "Summarise this", "-m", tiny, "-n", 0
    assert "-f - to put it in the prompt, or --chat" in run(*options, stdin="notes").err
    assert run(*options, stdin="").err == ""
