"""The views of `inspect-logits` and its neighbours, as whole commands."""

import json
import os
import statistics
import subprocess
import sys

from common import GPT2, HERE, SMOL, THREADS, alternate, argv, report, scratch, wall

PROMPT = "When John and Mary went to the shops, John gave the bag to"
PAIR = ["--token", " Mary", "--versus", " John"]


def views():
    with scratch() as folder:
        for name in (SMOL, GPT2):
            inspect = ["inspect-logits", PROMPT, "-m", name]
            commands = {
                "--heads": [*inspect, *PAIR, "--heads"],
                "--explain": [*inspect, *PAIR, "--explain"],
                "--attention 9.6": [*inspect, "--attention", "9.6"],
                "--attention all": [*inspect, "--attention", "all"],
                "--attention all, as JSON": [*inspect, "--attention", "all", "--format", "json"],
                "--layers --positions all": [*inspect, "--layers", "--positions", "all"],
                "--ablate": [*inspect, "--ablate", "9.6"],
                "--heads --save, as PNG": [*inspect, "--heads", "--save", f"{folder}/heads.png"],
                "score --by word": ["unembed", "score", PROMPT, "-m", name, "--by", "word"],
                "compare with int8": ["unembed", "compare", PROMPT, "-m", name, "--quantize", "int8"],
                "similar": ["unembed", "similar", " cat", "-m", name],
                "tokenize": ["unembed", "tokenize", PROMPT, "-m", name],
            }
            contestants = {title: wall(*command) for title, command in commands.items()}
            spent = alternate(5, generate=wall("generate", PROMPT, "-n", 1, "-m", name), **contestants)
            for title in commands:
                report(title, name, spent[title], spent["generate"], "s", "≤ 2", "generate -n 1")


def sweep():
    """LENS_PYTHON names a Python that has transformer-lens."""
    command = ["inspect-logits", PROMPT, "-m", GPT2, "--bos", *PAIR, "--sweep", "heads"]
    script = [os.environ.get("LENS_PYTHON", sys.executable), HERE / "lens_script.py", PROMPT, *PAIR[1::2], str(THREADS)]
    runs = []

    def theirs():
        runs.append(json.loads(subprocess.check_output(script, stderr=subprocess.DEVNULL)))
        return runs[-1]["loop"]

    ours = alternate(3, ours=wall(*command), theirs=theirs)["ours"]
    found = json.loads(subprocess.check_output(argv(*command, "--format", "json")))["sweep"]
    assert max(abs(each["change"] - change) for each, change in zip(found, runs[0]["changes"], strict=True)) < 1e-3
    titles = {
        "loop": "its sweep alone, a run a head",
        "batched": "its sweep alone, batched",
        "first": "its first result",
    }
    for part, title in titles.items():
        peer = statistics.median(run[part] for run in runs[1:])
        target = "≤ 0.2" if part == "loop" else ""
        report("Zero 144 heads, a whole command", GPT2, ours, peer, "s", target, f"TransformerLens, {title}")
