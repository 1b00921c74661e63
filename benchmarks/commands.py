"""Whole commands, as a user runs them."""

import fcntl
import json
import os
import pty
import re
import select
import statistics
import struct
import subprocess
import termios
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import peers
from common import (
    CAT,
    GPT2,
    HERE,
    LARGE,
    MANUAL,
    MEDIUM,
    PROMPTS,
    SMOL,
    THREADS,
    alternate,
    argv,
    cold,
    measure,
    report,
    scratch,
    seconds,
    wall,
)

import unembed

STEADY = ("--seed", 1, "--ignore-eos")


def start_up():
    views = {
        "table": (),
        "--token": ("--token", " matriculate"),
        "--top-p": ("--top-p", 0.5),
        "--positions all": ("--positions", "all"),
        "--layers": ("--layers",),
        "--explain": ("--explain",),
    }
    spent = alternate(
        11,
        torch=wall("python", "-c", "import torch"),
        help=wall("generate", "--help"),
        chat=wall("generate", CAT, "-n", 1, "--chat"),
        plain=wall("generate", CAT, "-n", 1, "-m", "smollm2-instruct"),
        **{name: wall("generate", CAT, "-n", 1, "-m", name) for name in (SMOL, GPT2)},
        **{view: wall("inspect-logits", CAT, *options) for view, options in views.items()},
    )
    for name in (SMOL, GPT2):
        report("generate -n 1", name, spent[name], spent["torch"], "s", "≤ 0.25", "import torch")
    report("generate --help", "", spent["help"], spent["torch"], "s", "≤ 0.25", "import torch")
    report("What --chat adds", "smollm2-instruct", spent["chat"] - spent["plain"], 0.1, "s", "≤ 1", "allowed")
    for view in views:
        report(f"inspect-logits {view}", SMOL, spent[view], spent[SMOL], "s", "≤ 1.5", "generate -n 1")


def whole_command():
    for count, target in ((1, "≤ 1.25"), (128, "≤ 0.667")):
        script = partial(wall, "python", HERE / "llama_script.py", peers.gguf(SMOL), PROMPTS[0], count, THREADS)
        spent = alternate(9, ours=wall("generate", PROMPTS[0], "-n", count, *STEADY), flash=script(1), plain=script(0))
        report(
            f"Whole command, -n {count}", SMOL, spent.pop("ours"), min(spent.values()), "s", target, "llama-cpp-python"
        )


def footprint():
    for name, limit in ((SMOL, 30), (GPT2, 30), (MEDIUM, 30), (LARGE, 90)):
        weights = unembed.Model(name).checkpoint.size / 1e6
        draft = "smollm2-instruct" if name == LARGE else "none"  # the default, which is waited for only if named
        with scratch() as cache:
            first, _ = measure(argv("generate", CAT, "-n", 1, "-m", name, "--draft", draft), UNEMBED_CACHE=cache)
            _, warm = measure(argv("generate", CAT, "-m", name, *STEADY), UNEMBED_CACHE=cache)
            disk = sum(path.stat().st_size for path in Path(cache).glob("*/*")) / 1e6
        report("Very first run", name, first, limit, "s", "≤ 1", "allowed")
        report("Peak memory, warm", name, warm, 1.5 * weights + 150, "MB", "≤ 1", "allowed")
        report("Prepared copy", name, disk, 1.5 * weights + 150, "MB", "≤ 1", "allowed")


@contextmanager
def terminal(command):
    master, slave = pty.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
    env = os.environ | {"TERM": "xterm-256color"}
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env, start_new_session=True):
        os.close(slave)
        yield master
    os.close(master)


def token_seconds(*options, in_terminal=False):
    """Wall time from the first output to the last, over the tokens between."""
    command = argv("generate", *options, "--stats", "--seed", 1)
    output, times = b"", []

    def drain(source):
        nonlocal output
        with suppress(OSError):
            while data := os.read(source, 1 << 16):
                output += data
                if not in_terminal or b"token 1" in output:
                    times.append(time.perf_counter())

    if in_terminal:
        with terminal(command) as master:
            drain(master)
    else:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            drain(process.stdout.fileno())
    return (times[-2] - times[0]) / (int(re.search(rb"generated: (\d+)", output)[1]) - 1)


def overheads():
    prose = (PROMPTS[0], "--ignore-eos", "-n", 256)
    spent = alternate(
        15,
        pipe=partial(token_seconds, *prose),
        live=partial(token_seconds, *prose, in_terminal=True),
        jsonl=partial(token_seconds, *prose, "--format", "jsonl", "--top", 20),
    )
    report("A token in the live view", SMOL, 1e3 * spent["live"], 1e3 * spent["pipe"], "ms", "≤ 1.05", "piped")
    report("A token as jsonl, --top 20", SMOL, 1e3 * spent["jsonl"], 1e3 * spent["pipe"], "ms", "≤ 1.1", "piped")

    model = unembed.load(SMOL)
    person = {"name": {"type": "string"}, "age": {"type": "integer"}, "biography": {"type": "string"}}
    person = {"type": "object", "properties": person, "required": list(person), "additionalProperties": False}
    schema = {"type": "array", "items": person, "minItems": 50}

    def a_token(**options):
        prompt = (
            'Inventors, as JSON: [{"name": "Ada", "age": 36, "biography": "She wrote programs."}]\nPainters, as JSON:\n'
        )
        return 1e3 / model.generate(prompt, seed=1, max_tokens=256, **options).timings.tokens_per_second

    for label, speculate in (("", True), (", no draft", False)):
        spent = alternate(
            9,
            free=partial(a_token, speculate=speculate, ignore_eos=True),
            bound=partial(a_token, speculate=speculate, json_schema=schema),
        )
        report(f"A token under a JSON schema{label}", SMOL, spent["bound"], spent["free"], "ms", "≤ 1.1", "without")


def explore():
    model, steps, tokens = unembed.load(SMOL), [], []
    with terminal(argv("unembed", "explore", CAT)) as master:

        def wait_for(text):
            seen = b""
            while text not in seen:
                seen += os.read(master, 1 << 16)

        wait_for(b"token 1")
        for count in range(2, 42):
            time.sleep(0.15)  # about as fast as a person presses a key
            tokens.append(
                1 / model.generate(CAT, max_tokens=6, speculate=False, ignore_eos=True).timings.tokens_per_second
            )
            time.sleep(0.05)
            while select.select([master], [], [], 0)[0]:
                os.read(master, 1 << 16)
            os.write(master, b"\x1b[C")
            steps.append(seconds(partial(wait_for, b"token %d" % count)))
        os.write(master, b"q")
        wait_for(b"\x1b[?1049l")
    ours, token = (1e3 * statistics.median(values) for values in (steps, tokens))
    report("explore, from key to screen", SMOL, ours, token, "ms", "≤ 2", "a token, no draft")


def scoring():
    for name in (SMOL, GPT2):
        model = unembed.load(name)
        with scratch() as folder:
            path = Path(folder, "text")
            path.write_text(model.tokenizer.inner.decode(model.tokenizer.encode(MANUAL[:90_000])[:10_000]).rstrip())
            commands = {
                "ours": argv("unembed", "score", "-f", path, "-m", name),
                "theirs": argv("python", HERE / "transformers_score.py", model.checkpoint.folder, path),
                "their_start": argv("python", HERE / "transformers_score.py", model.checkpoint.folder, os.devnull),
            }
            runs = [{label: measure(command) for label, command in commands.items()} for _ in range(3)]
        spent, peak = ({label: statistics.median(run[label][i] for run in runs) for label in commands} for i in (0, 1))
        peer = 1e4 / (spent["theirs"] - spent["their_start"])
        report("Score 10,000 tokens", name, 1e4 / spent["ours"], peer, "tok/s", "≥ 1.5", "Transformers, less its start")
        report("Peak memory, scoring", name, peak["ours"], peak["theirs"], "MB", "≤ 0.5", "Transformers")


def batches():
    import torch

    model = unembed.load(SMOL)
    ids, theirs = model.tokenizer.encode(MANUAL[:90_000]), peers.transformers_model(model.checkpoint.folder)
    rows = [ids[200 * i : 200 * i + 4 + i * 37 % 45] for i in range(64)]  # from 4 to 48 tokens
    padded = torch.tensor([[0] * (48 - len(row)) + row for row in rows])
    settings = {
        "do_sample": True,
        "min_new_tokens": 64,
        "max_new_tokens": 64,
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
    }
    prompts = [model.tokenizer.inner.decode(row) for row in rows]
    with scratch() as folder:
        path = Path(folder, "rows")
        path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        spent = alternate(
            3,
            api=lambda: cold(model, lambda: list(model.generate_batch(prompts, max_tokens=64, ignore_eos=True))),
            command=wall("generate", "--batch", path, "-n", 64, *STEADY),
            theirs=lambda: seconds(
                lambda: theirs.generate(padded, attention_mask=padded > 0, pad_token_id=0, **settings)
            ),
        )
    for label, name in {"api": "Python", "command": "whole command"}.items():
        rates = (64 * 64 / spent[each] for each in (label, "theirs"))
        report(f"64 prompts × 64 tokens, {name}", SMOL, *rates, "tok/s", "≥ 1.5", "Transformers, batched")


def many_rows():
    """Memory over 100,000 rows, from CSV to CSV. They are short, and the model small, to keep it to minutes."""
    with scratch() as folder:
        peaks = []
        for count in (10_000, 100_000):
            rows = Path(folder, "rows.csv")
            rows.write_text("id,prompt\n" + "".join(f"{i},{i % 500}\n" for i in range(count)))
            options = ("-m", "distilgpt2", "--quantize", "int8", "-n", 1)
            measure(argv("generate", CAT, *options))
            peaks.append(measure(argv("generate", "--batch", rows, "-o", Path(folder, f"{count}.csv"), *options))[1])
    report("Peak memory, 100,000 rows", "distilgpt2", peaks[1], peaks[0], "MB", "≤ 1.05", "10,000 rows")


def neighbours():
    command = argv("generate", PROMPTS[0], "-n", 256, *STEADY)

    def at_once(count):
        for process in [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(count)]:
            process.wait()

    def beside_a_busy_process():
        with subprocess.Popen(argv("python", "-c", "while True: pass")) as busy:
            spent = seconds(partial(at_once, 1))
            busy.kill()
        return spent

    spent = alternate(
        5,
        together=lambda: seconds(partial(at_once, 4)),
        in_turn=lambda: seconds(lambda: [at_once(1) for _ in range(4)]),
        beside=beside_a_busy_process,
    )
    report("Four commands at once", SMOL, spent["together"], spent["in_turn"], "s", "≤ 1.3", "in sequence")
    report("Beside a busy process", SMOL, spent["beside"], spent["in_turn"] / 4, "s", "≤ 2.5", "alone")
