"""Helpers that run the backends directly, and the commands in a pipe."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from unembed.backends.base import MAX_ROWS, Feed
from unembed.backends.pages import KVSequence
from unembed.decoding.speculative.cost_model import SpeculationCostModel

BIN = Path(sysconfig.get_path("scripts"))
ON_WINDOWS = sys.platform == "win32"
ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300  # A test that hangs fails after this many seconds.
needs_posix = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no such thing")
RUNTIMES = [
    pytest.param({"backend": "kernels"}, id="kernels"),
    pytest.param({"backend": "torch"}, id="torch"),
]
if torch.cuda.is_available():
    RUNTIMES += [pytest.param({"device": "cuda", "backend": name}, id=f"cuda-{name}") for name in ("kernels", "torch")]


def projected(backend, hidden, draft=False):
    return np.stack([row.values for row in backend.project(hidden, draft)])


def feed(backend, sequence, ids, draft=False):
    """Return the logits after each of these further tokens of a sequence."""
    start = len(sequence)
    for i in range(0, len(ids), MAX_ROWS):
        backend.forward([Feed(sequence, ids[i : i + MAX_ROWS])], draft=draft)
    return projected(backend, sequence.hidden(start), draft)


def logits_of(model, ids, draft=False):
    return feed(model.backend, KVSequence(), ids, draft)


def logprobs_of(model, ids, **options):
    return torch.tensor(logits_of(model, ids, **options)).log_softmax(-1).numpy()


def assert_matches(model, ids, expected):
    """Assert that both prefill and decode steps give the `expected` log-probabilities."""
    np.testing.assert_allclose(logprobs_of(model, ids), expected, atol=1e-3, rtol=0)
    backend, sequence = model.backend, KVSequence()
    feed(backend, sequence, ids[:250])
    for position in range(250, 260):
        logits = feed(backend, sequence, [ids[position]])
        np.testing.assert_allclose(torch.tensor(logits[0]).log_softmax(0), expected[position], atol=1e-3, rtol=0)


def count_rows(model, monkeypatch):
    """Clear the prefix cache, and return a list that collects the number of tokens in each exact forward pass."""
    model.engine.cache.clear()
    passes, forward = [], model.backend._forward

    def counted(feeds, sites, edits, draft):
        if not draft:
            passes.append(sum(len(each.tokens) for each in feeds))
        return forward(feeds, sites, edits, draft)

    monkeypatch.setattr(model.backend, "_forward", counted)
    return passes


def command(program, *args):
    return [sys.executable if program == "python" else str(BIN / program), *map(str, args)]


def run(program, *args, stdin=b"", env=None, status=0, **options):
    done = subprocess.run(
        command(program, *args),
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=TIMEOUT_SECONDS,
        **options,
    )
    done.out, done.err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.err
    return done


def _no_constants(name):
    raise AssertionError(f"{name} in JSON")


def json_lines(text):
    return [json.loads(line, parse_constant=_no_constants) for line in text.splitlines()]


def run_json(program, *args, **options):
    [result] = json_lines(run(program, *args, "--format", "json", **options).out)
    return result


def error_message(program, *args, status=2, **options):
    """Run a command that must fail in a line or two with nothing on stdout, and return its message."""
    done = run(program, *args, status=status, **options)
    lines = [line for line in done.err.splitlines() if not line.startswith(("Preparing", "Downloading"))]
    assert done.out == ""
    assert 1 <= len(lines) <= 2, done.err
    assert "This is a bug" not in done.err
    return "\n".join(lines)


def cpu_seconds(pid):
    import psutil

    return sum(psutil.Process(pid).cpu_times()[:2])


def always_speculate(patch):
    """Make the cost model approve every proposal, since a tiny model never gains from speculation."""
    patch.setattr(SpeculationCostModel, "proposal_pays", lambda self, chance: chance > 0)
    patch.setattr(SpeculationCostModel, "request_draft", lambda self, chance: True)
    patch.setattr(SpeculationCostModel, "draft_pass_pays", True)
