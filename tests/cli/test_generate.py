import os
import subprocess
import time

import pytest
from support.checkpoints import byte_level_tokenizer, edit_json
from support.running import TIMEOUT_SECONDS, command, cpu_seconds, error_message, json_lines, needs_posix, run, run_json

import unembed

PROMPT = "The cat sat on the"


def test_the_three_formats_agree(smollm):
    options = ("generate", PROMPT, "--seed", 4, "-n", 6)
    whole, (*tokens, summary) = run_json(*options), json_lines(run(*options, "--format", "jsonl").out)
    assert {"model", "prompt", "text", "seed", "finish_reason", "tokens", "usage", "timings"} <= set(whole)
    assert set(tokens[0]) == {"id", "token", "bytes", "logprob", "top_logprobs", "entropy", "sample_logprob"}
    assert set(tokens[0]["top_logprobs"][0]) == {"id", "token", "bytes", "logprob"}
    assert summary | {"tokens": tokens, "timings": None} == whole | {"timings": None}
    assert whole["usage"] == {"prompt_tokens": 5, "completion_tokens": 6, "total_tokens": 11}
    text = run(*options, "--echo", "--stats", env={"FORCE_COLOR": "1"})
    assert text.out == f"{PROMPT}{whole['text']}\n"
    assert "6 tokens" in text.err


def test_a_random_seed_is_reported_and_repeats_the_run(tiny):
    first = run_json("generate", PROMPT, "-m", tiny)
    assert (
        run_json("generate", PROMPT, "-m", tiny, "--seed", first["seed"], "--threads", 1)["tokens"] == first["tokens"]
    )
    assert run_json("generate", PROMPT, "-m", tiny)["seed"] != first["seed"]


@pytest.mark.parametrize("count", [99, 6])
def test_characters_split_over_tokens(scripted, count):
    options = ("generate", "The", "-m", scripted("The", "🙂日本"), "-n", count)
    ids = byte_level_tokenizer().encode("🙂日本").ids[:count]
    assert run(*options).out == byte_level_tokenizer().decode(ids) + "\n"
    assert bytes(byte for token in run_json(*options)["tokens"] for byte in token["bytes"]) == "🙂日本".encode()[:count]


def test_stop_strings(scripted):
    options = ("generate", "The", "-m", scripted("The", "the brown fox plays"))
    assert run(*options, "--stop", "own fox").out == "the br\n"
    assert run_json(*options, "--stop", "zz", "--stop", "own fox")["finish_reason"] == "stop"
    assert run(*options, "--stop", "plays football").out == "the brown fox plays\n"


def test_line_breaks_and_tabs_can_be_typed_as_escapes(scripted):
    folder = scripted("The", "a\\nb\tc\nd")
    for stop, text in ((r"\n", "a\\nb\tc"), (r"\t", "a\\nb"), (r"\\n", "a")):
        assert run("generate", "The", "-m", folder, "--stop", stop).out == f"{text}\n"
    assert run("generate", "The", "-m", folder, "--logit-bias", r"\n=999", "-n", 1).out == "\n\n"
    assert run_json("inspect-logits", "The", "-m", folder, "--token", r"\n")["named"][0]["text"] == "\n"


def test_a_pipe_gets_the_exact_bytes(scripted):
    text = "[/INST] \x1b[1m\r\n" + "the brown fox " * 22
    assert run("generate", "The", "-m", scripted("The", text), env={"COLUMNS": "40", "LC_ALL": "C"}).out == f"{text}\n"


def test_recorded_logprobs_are_the_models_own(tiny, model):
    [token] = run_json("generate", PROMPT, "-m", tiny, "--top-k", 1, "--top", 5, "-n", 1)["tokens"]
    expected = model.inspect(PROMPT, top=5).positions[0].top_logprobs
    assert [found["logprob"] for found in token["top_logprobs"]] == [found.logprob for found in expected]
    assert (token["logprob"], token["sample_logprob"]) == (expected[0].logprob, 0)


def test_the_end_of_gpt2s_context():
    message = error_message("generate", " a" * 1030, "-m", "gpt2")
    assert "1030" in message
    assert "1024" in message
    result = run_json("generate", " a" * 1020, "-m", "gpt2", "-n", 20, "--ignore-eos")
    assert (result["finish_reason"], len(result["tokens"])) == ("context", 4)


def test_an_empty_prompt_starts_from_bos(tiny):
    empty, explicit = (run_json("generate", text, "-m", tiny, "--seed", 1) for text in ("", "<|endoftext|>"))
    assert empty["tokens"] == explicit["tokens"] != []


@pytest.mark.parametrize("data", [b"a\nb\n", b"a\nb", b"\xef\xbb\xbfa\r\nb\r\n"])
def test_files_and_stdin_lose_a_bom_and_one_final_newline(tiny, tmp_path, data):
    (tmp_path / "prompt").write_bytes(data)
    for source in (["-f", tmp_path / "prompt"], ["-"], []):
        assert run_json("generate", *source, "-m", tiny, "-n", 0, stdin=data)["prompt"] == "a\nb"


def test_an_argument_is_verbatim_and_leaves_stdin_alone(tiny):
    assert run_json("generate", "a\r\n", "-m", tiny, "-n", 0, stdin="ignored")["prompt"] == "a\r\n"


@pytest.mark.parametrize(
    ("options", "stdin", "message"),
    [
        (["a", "--top-p", 1.5], b"", "--top-p"),
        (["a", "--temperature", "nan"], b"", "--temperature"),
        (["a", "-n", -1], b"", "--max-tokens"),
        (["a", "--top-k", "many"], b"", "--top-k"),
        (["a", "--threads", 0], b"", "threads"),
        (["a", "--format", "xml"], b"", "--format"),
        (["a", "--stop", ""], b"", "--stop"),
        (["a", "--logit-bias", "zqx=1"], b"", "single tokens"),
        (["a", "--logit-bias", "9999=1"], b"", "ids run from"),
        (["a", "--logit-bias", "a"], b"", "TOKEN=NUMBER"),
        (["a", "--config", "nope"], b"", "No preset"),
        (["a", "--step"], b"", "needs a terminal"),
        (["a", "cat"], b"", "in quotes"),
        (["- item"], b"", "Put -- before"),
        (["--batch", "--chat"], b"a\nb", "no chat template"),
        (["a", "-m", "other"], b"", "--model takes one value"),
        (["a", "--temp", 1, "--temperature=2"], b"", "--temperature takes one value"),
        (["a", "--nope"], b"", "--nope"),
        (["a", "--ids", "1"], b"", "the whole prompt"),
        (["--ids", "1,x"], b"", "whole numbers"),
        (["--ids", "1,9999"], b"", "No token has the id 9999"),
        (["-", "-f", "-"], b"", "only once"),
        (["a", "--template-var", "name=Ada"], b"", "KEY=JSON"),
        (["-f", "missing.txt"], b"", "Can't read missing.txt"),
        (["caf\udce9"], b"", "UTF-8"),
        ([], b"a\ncaf\xe9", "UTF-8 in line 2"),
        ([], "hi".encode("utf-16"), "UTF-16"),
    ],
)
def test_bad_input(tiny, options, stdin, message):
    assert message in error_message("generate", "-m", tiny, *options, stdin=stdin, start_new_session=True)


def test_an_endless_prompt_is_rejected(tiny):
    with subprocess.Popen(command("python", "-c", "while 1: print('y' * 999)"), stdout=subprocess.PIPE) as endless:
        done = subprocess.run(
            command("generate", "-m", tiny), stdin=endless.stdout, capture_output=True, timeout=TIMEOUT_SECONDS
        )
        endless.kill()
    assert done.returncode == 2
    assert b"over the limit" in done.stderr


@needs_posix
@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_closed_stream_is_no_error(scripted, closed):
    done = run("generate", "The", "-m", scripted("The", " cat"), "--stats", preexec_fn=lambda: os.close(closed))
    assert done.out == " cat\n" * (closed != 1)


@needs_posix
@pytest.mark.parametrize("arguments", [["generate", "--help"], ["unembed", "--version"], ["generate", "a"]])
def test_a_full_disk_behind_stdout_is_one_line(tiny, arguments):
    def fill():
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)

    message = error_message(*arguments, env={"UNEMBED_MODEL": str(tiny)}, preexec_fn=fill, status=1)
    assert message == "Error: No space left on device."


def test_debug_shows_the_traceback():
    assert "Traceback" in run("generate", "a", "-m", "./nope", "--debug", status=2).err


def test_flags_beat_the_environment_then_the_preset_then_the_model(folder, tmp_path):
    unembed.load(folder)
    (tmp_path / "mine.toml").write_text(f"model = '{folder}'\nmax-tokens = 3\nignore_eos = true\n")
    edit_json(folder / "generation_config.json", max_new_tokens=4)
    preset, env = ("--config", tmp_path / "mine.toml"), {"UNEMBED_MAX_TOKENS": "2"}
    runs = [((*preset, "-n", 1), env), (preset, env), (preset, {}), (("-m", folder, "--ignore-eos"), {})]
    assert [len(run_json("generate", "a", *options, env=env)["tokens"]) for options, env in runs] == [1, 2, 3, 4]
    (tmp_path / "mine.toml").write_text("temprature = 1")
    assert "temprature" in error_message("generate", "a", *preset)


def test_bundled_presets_are_valid_and_used(tiny, model):
    from unembed.settings.presets import preset_names, read_preset

    assert preset_names() == ["creative", "greedy", "precise", "raw"]
    for name in preset_names():
        expected = model.generate("a", seed=1, max_tokens=20, **read_preset(name)).text
        assert run("generate", "a", "-m", tiny, "--config", name, "--seed", 1, "-n", 20).out == f"{expected}\n"


def test_json_says_when_the_weights_were_quantised(tiny):
    unembed.load(tiny, quantize="int8")
    for program in (["generate"], ["inspect-logits"], ["unembed", "score"]):
        assert run_json(*program, "a", "-m", tiny, "--quantize", "int8")["quantize"] == "int8"
    assert run_json("generate", "a", "-m", tiny)["quantize"] == "none"


def test_text_is_flushed_as_it_comes(scripted):
    arguments = command("generate", "The", "-m", scripted("The", " cat sat"), "--delay", 3600)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(4) == b" cat"
        process.terminate()


def test_a_stalled_pipe_idles_and_a_closed_one_ends_quietly(tiny):
    arguments = command("generate", "a", "-m", tiny, "-n", 390, "--ignore-eos", "--format", "jsonl", "--top", 300)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.5)
        before = cpu_seconds(process.pid)
        time.sleep(0.5)
        assert cpu_seconds(process.pid) - before < 0.03
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["chat", "smollm2-instruct"], "with -m"),
        (["serve", "gpt2"], "with -m"),
        (["pull", "gpt2"], "unembed models pull"),
        (["ls"], "unembed models list"),
    ],
)
def test_a_command_line_from_another_tool_gets_the_right_advice(arguments, advice):
    assert advice in error_message("unembed", *arguments)


def test_a_prompt_that_is_too_long_names_slide_and_an_absent_model_has_nothing_to_clear(tiny, tmp_path):
    assert "--slide" in error_message("generate", "z" * 500, "-m", tiny)
    assert "nothing to clear" in run("unembed", "models", "clear", "gpt2", env={"HF_HUB_CACHE": str(tmp_path)}).err
