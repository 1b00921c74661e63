"""The views of `inspect-logits` and its neighbours, as whole commands."""

import json
import os
import statistics
import subprocess
import sys
from functools import partial

from common import GPT2, HERE, MANUAL, MEDIUM, SMOL, THREADS, alternate, cold, report, scratch, wall

import unembed
from unembed.interpret.sweeps.neurons import NeuronSweep
from unembed.interpret.sweeps.sweep import SweepInputs
from unembed.settings.call import Settings

PROMPT = "When John and Mary went to the shops, John gave the bag to"
OTHER = "When John and Mary went to the shops, Mary gave the bag to"
QUERIES = ["9.6.q", "9.9.q", "10.0.q"]  # of the name movers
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
    """LENS_PYTHON names a Python that has transformer-lens. Both sides are timed with the model loaded."""
    model = unembed.load(GPT2)
    sweeps = {
        "zeroed_heads": ("Zero each head", {"sweep": "heads"}),
        "patched_heads": ("Patch each head", {"sweep": "heads", "patch_from": OTHER}),
        "patched_positions": ("Patch each layer and position", {"sweep": "positions", "patch_from": OTHER}),
        "patched_paths": ("Patch each head's paths", {"sweep": "heads", "patch_from": OTHER, "to": QUERIES}),
    }
    python = os.environ.get("LENS_PYTHON", sys.executable)
    script = [python, HERE / "lens_script.py", PROMPT, OTHER, *PAIR[1::2], str(THREADS), *QUERIES]
    ours, theirs = {name: [] for name in sweeps}, {name: [] for name in sweeps}
    for _ in range(3):
        peer = json.loads(subprocess.check_output(script, stderr=subprocess.DEVNULL))
        for name, (_, keywords) in sweeps.items():
            run = partial(model.inspect, PROMPT, bos=True, tokens=[PAIR[1]], versus=PAIR[3], **keywords)
            pairs = zip(run().sweep, peer[name]["changes"], strict=True)
            assert max(abs(each.change - change) for each, change in pairs) < 1e-3, name
            ours[name].append(cold(model, run))
            theirs[name].append(peer[name]["seconds"])
    for name, (title, _) in sweeps.items():
        medians = statistics.median(ours[name]), statistics.median(theirs[name])
        report(title, GPT2, *medians, "s", "≤ 0.2", "TransformerLens, batched")


def why():
    """Time `--why`, and count how many of its three heads are those that a sweep of every head finds."""
    passages = [MANUAL[start : start + 1000] for start in (0, 20_000, 40_000, 60_000)]
    ids = unembed.load(SMOL).tokenize(passages[0]).ids[:30]
    command = wall("inspect-logits", "--ids", ",".join(map(str, ids)), "-m", SMOL, "--why")
    report("--why on 30 tokens, a whole command", SMOL, alternate(3, why=command)["why"], 10, "s", "≤ 1", "allowed")
    for name in (SMOL, MEDIUM):
        model, shared = unembed.load(name), 0
        for passage in passages:
            result = model.inspect(model.tokenize(passage).ids[:30], why=True, sweep="heads")
            true = sorted(result.sweep, key=result.followed.effect)[:3]
            shared += len({each.site for each in result.why.heads} & {each.site for each in true})
        report("The heads that --why lists", name, shared, 3 * len(passages), "", "≥ 0.9", "by running all")


def neurons():
    """Count how many of the 20 neurons that matter most a sweep finds. Running every neuron takes minutes a prompt."""
    questions = [("She opened the", " door", None), ("Monday, Tuesday,", " Wednesday", " Friday")]
    for name in (GPT2, SMOL):
        model = unembed.load(name)
        for prompt, token, versus in questions:
            found = model.inspect(prompt, tokens=[token], versus=versus, sweep="neurons")
            every = NeuronSweep(SweepInputs(model, Settings(), found.prompt_ids), candidates=sys.maxsize)
            true = model.engine.run(every.run(found.followed, None)).effects
            shared = {each.site for each in found.sweep[:20]} & {each.site for each in true[:20]}
            report(f"The top neurons for “{prompt}”", name, len(shared), 20, "", "≥ 0.9", "by brute force")
