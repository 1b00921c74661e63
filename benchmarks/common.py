"""Timing, inputs and the table of results that the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from unembed.systems.resources import usable_cores

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
THREADS = usable_cores()
WORK = Path(os.environ.get("BENCH_DIR", Path.home() / ".cache" / "unembed-benchmarks"))
SMOL, GPT2, MEDIUM, LARGE = "smollm2", "gpt2", "smollm2-360m-instruct", "smollm2-1.7b-instruct"
CAT = "The cat sat on the"
# Nothing was tuned on these.
PROMPTS = [
    "The lighthouse keeper had not spoken to anyone in three weeks when",
    "Volcanoes form where",
    "City council members voted on Tuesday to",
    "import csv\n\n\ndef average_by_column(path):\n",
    "public class Stack<T> {\n    private",
    "User: What should I pack for a week of hiking?\nAssistant:",
    "Der Zug nach Hamburg hatte Verspätung, und",
    "Ayer por la tarde fuimos al mercado para",
]
MANUAL = "\n".join(dict.fromkeys(topics.values()))  # Python's reference manual: prose and code, on every machine
RESULTS = []


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def cold(model, work):
    """The seconds for work on a model that remembers nothing of earlier calls."""
    model.engine.cache.clear()
    vars(model).pop("scoring", None)
    return seconds(work)


def alternate(rounds, warm_up=True, **contestants):
    """The median of what each contestant returns, run in turns."""
    found = {name: [] for name in contestants}
    for _ in range(rounds + warm_up):
        for name, contestant in contestants.items():
            time.sleep(0.05)  # lets the last one's threads stop spinning
            found[name].append(contestant())
    return {name: statistics.median(values[warm_up:]) for name, values in found.items()}


def report(work, model, ours, peer, unit, target="", against="", **more):
    """`target` is a bound on ours ÷ peer, such as "≥ 2". A miss is told on stderr, apart from the table."""
    ratio = ours / peer
    RESULTS.append({"work": work, "model": model, "ratio": ratio} | more)
    shown = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (ours, peer)]
    cells = [work, model, f"{shown[0]} {unit}", f"{shown[1]} {against}", f"{ratio:.2f}", more.get("share", "")]
    print(f"| {' | '.join(cells)} |", flush=True)
    if target and not (ratio >= float(target[1:]) if target[0] == "≥" else ratio <= float(target[1:])):
        print(f"Missed: {work}, {model}, is {ratio:.3f} and should be {target}", file=sys.stderr, flush=True)


def argv(program, *arguments):
    return [str(BIN / program), *map(str, arguments)]


# A child's peak memory starts at its parent's, so a small process stands in between.
_MEASURE = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([time.perf_counter() - started, peak / 1e6]))
sys.exit(status)
"""


def measure(command, status=0, **env):
    """A whole command's seconds, and its largest process's peak memory in MB."""
    done = subprocess.run([sys.executable, "-c", _MEASURE, *command], capture_output=True, env=os.environ | env)
    if done.returncode != status:
        raise RuntimeError(done.stderr.decode())
    return json.loads(done.stdout)


def wall(*command, status=0):
    return lambda: measure(argv(*command), status)[0]


def scratch():
    WORK.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=WORK)
