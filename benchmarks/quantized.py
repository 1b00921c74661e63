"""Chat answers and prefill beside llama.cpp on quantised files. For any file: python quantized.py FILE.gguf

To hold both sides to AVX2, set UNEMBED_ISA=avx2, and build llama.cpp with -DGGML_NATIVE=OFF -DGGML_AVX2=ON.
"""

import argparse
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import peers
from common import CAT, LARGE, MANUAL, MEDIUM, THREADS, alternate, argv, cold, measure, report, scratch
from engines import limit
from random_gguf import KV_BYTES_PER_TOKEN, write_llama_8b
from texts import QUESTIONS

import unembed

DRAFT, EXPERTS = "smollm2-instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 64  # at most, after the first; an answer may end sooner
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0}


def _answer(model, prompt, seed, **settings):
    return model.generate(prompt, seed=seed, max_tokens=TOKENS + 1, **SAMPLING | settings)


def _decode_seconds(model, prompt, seed, steps, **settings):
    """Time an answer, and leave its tokens in `steps` for the peer."""
    result = _answer(model, prompt, seed, **settings)
    steps[:] = [[token.id] for token in result.tokens[:-1]]
    return result.timings.decode_seconds


def _decoding(path, variants, prompts, **settings):
    """Return each variant's tokens a second, and llama.cpp's at its best, on the same tokens of the same answers."""
    tokens, totals, first = 0, Counter(), next(iter(variants.values()))[0]
    prompt_ids = [first.inspect(prompt, chat=settings.get("chat", False)).prompt_ids for prompt in prompts]
    with peers.llama_cpp(path, context=max(map(len, prompt_ids)) + 2 * TOKENS) as theirs:
        for peer in theirs.values():
            peers.llama_seconds(peer, [], [[5]] * 8)
        for model, options in variants.values():
            model.generate(CAT, max_tokens=16, **options)
        for seed, (prompt, ids) in enumerate(zip(prompts, prompt_ids, strict=True)):
            steps = []
            ours = {
                label: partial(_decode_seconds, model, prompt, seed, steps, **settings | options)
                for label, (model, options) in variants.items()
            }
            peer = {label: partial(peers.llama_seconds, each, ids, steps) for label, each in theirs.items()}
            totals.update(alternate(1, warm_up=False, **ours, **peer))
            tokens += len(steps)
    return {label: tokens / totals[label] for label in variants}, tokens / min(totals[label] for label in theirs)


def _peer(path):
    return f"llama.cpp {Path(path).stem.rpartition('-')[2]}"


def _answers(path, variants, targets, name):
    for kind, questions in QUESTIONS.items():
        rates, best = _decoding(path, variants, questions, chat=True)
        share = f"memory at {limit('bytes') / 1e9:.0f} GB/s"
        for (label, rate), target in zip(rates.items(), targets, strict=False):
            report(f"Decode {kind}{label}", name, rate, best, "tok/s", target, _peer(path), share=share, chart=True)


def compare_decoding(path, draft=None):
    variants = {", no speculation": (unembed.load(path, draft="none"), {"speculate": False})}
    if draft:
        variants[", with a draft"] = unembed.load(path, draft=draft), {}
    _answers(path, variants, ("≥ 1.5", "≥ 2"), Path(path).stem)


def _prefill(path, models, targets, name, count=512):
    """A run takes many seconds, so one of each counts, after a few tokens that bring the weights into memory."""
    ids = models[""].tokenizer.encode(MANUAL[:60_000])[:count]
    with peers.llama_cpp(path) as theirs:
        for some in (ids[:8], ids):
            spent = alternate(
                1,
                warm_up=False,
                **{label: partial(cold, model, partial(model.inspect, some)) for label, model in models.items()},
                **{label: partial(peers.llama_seconds, peer, [], [some]) for label, peer in theirs.items()},
            )
    best = count / min(spent[label] for label in theirs)
    for label, target in zip(models, targets, strict=True):
        report(f"Prefill {count}{label}", name, count / spent[label], best, "tok/s", target, _peer(path), chart=True)


def compare_prefill(path):
    models = {"": unembed.load(path, draft="none"), ", int8": unembed.load(path, draft="none", quantize="int8")}
    _prefill(path, models, ("≥ 1.2", "≥ 2.5"), Path(path).stem)


def gguf_files():
    for kind in ("Q4_K_M", "Q4_0", "Q8_0"):
        compare_decoding(peers.gguf(LARGE, kind), DRAFT)
        compare_prefill(peers.gguf(LARGE, kind))


def full_precision():
    """Ours runs the checkpoint as it was published, and llama.cpp its 4-bit file."""
    _answers(peers.gguf(LARGE, "Q4_0"), {"": (unembed.load(LARGE, draft=DRAFT), {})}, ["≥ 1.4"], LARGE)


def long_context():
    model = unembed.load(MEDIUM)
    ids = model.tokenizer.encode(MANUAL[:200_000])
    prompts = [model.tokenizer.inner.decode(ids[start : start + 4096]) for start in (0, 20_000)]
    rates, best = _decoding(peers.gguf(MEDIUM, "Q4_0"), {"": (model, {})}, prompts, ignore_eos=True)
    report("Decode after 4,096 tokens", MEDIUM, rates[""], best, "tok/s", "≥ 2", "llama.cpp Q4_0", chart=True)


def experts():
    model, path = unembed.load(EXPERTS), peers.gguf(EXPERTS)
    _answers(path, {"": (model, {})}, ["≥ 1.5"], "Granite MoE")
    _prefill(path, {"": model}, ["≥ 1"], "Granite MoE")


def _chat(port, question, seed):
    """Return the timings that llama.cpp's server gives for its answer."""
    body = {"messages": [{"role": "user", "content": question}], "seed": seed, "max_tokens": TOKENS + 1} | SAMPLING
    address, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(address, json.dumps(body).encode(), headers)) as response:
        return json.load(response)["timings"]


@contextmanager
def _server(path, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = os.environ.get("LLAMA_SERVER", "llama-server"), "-m", path, "-t", THREADS, "-c", 1024, "-np", 1, *options
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)], **quiet) as process:
        try:
            while True:
                with suppress(OSError):  # until it has loaded the model
                    _chat(port, "Say hello.", 0)
                    break
                assert process.poll() is None, command
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def llama_server():
    """llama.cpp with its own speculation. LLAMA_SERVER names a `llama-server` that was built for this CPU."""
    path, draft = peers.gguf(LARGE, "Q4_K_M"), peers.gguf(DRAFT, "Q8_0")
    model = unembed.load(path, draft=DRAFT)
    model.generate(CAT, max_tokens=16)
    setups = {
        "no speculation": (),
        "n-grams": ("--spec-type", "ngram-mod"),
        "the same draft": ("--spec-type", "draft-simple", "-md", draft),
    }
    for label, options in setups.items():
        with _server(path, *options) as port:
            for kind, questions in QUESTIONS.items():
                totals = Counter()
                for seed, question in enumerate(questions):  # each side writes an answer of its own
                    ours, theirs = _answer(model, question, seed, chat=True), _chat(port, question, seed)
                    totals.update(tokens=len(ours.tokens) - 1, seconds=ours.timings.decode_seconds)
                    totals.update(their_tokens=theirs["predicted_n"] - 1, their_seconds=theirs["predicted_ms"] / 1e3)
                rates = totals["tokens"] / totals["seconds"], totals["their_tokens"] / totals["their_seconds"]
                report(f"Decode {kind}, with a draft", Path(path).stem, *rates, "tok/s", "", f"llama-server, {label}")


def large_file(tokens=300):
    """The memory and disk that a Q4_K_M file of 8B takes. It needs 11 GB of disk while it runs."""
    name = "Llama-3-8B's shape, Q4_K_M"
    with scratch() as folder:
        path, cache = Path(folder, "random.gguf"), Path(folder, "cache")
        write_llama_8b(path)
        size = path.stat().st_size / 1e6
        first, preparing = measure(argv("generate", CAT, "-n", 1, "-m", path), UNEMBED_CACHE=str(cache))
        prompt = "a" * (tokens - 16)  # of a token each
        _, running = measure(argv("generate", prompt, "-n", 16, "--ignore-eos", "-m", path), UNEMBED_CACHE=str(cache))
        disk = sum(each.stat().st_size for each in cache.glob("*/*")) / 1e6
    allowed = 1.3 * size + 300 + tokens * KV_BYTES_PER_TOKEN / 1e6
    report(f"Peak memory, a very first run of {first:.0f} s", name, preparing, allowed, "MB", "≤ 1", "allowed")
    report(f"Peak memory, {tokens} tokens", name, running, allowed, "MB", "≤ 1", "allowed")
    report("Prepared copy", name, disk, size, "MB", "≤ 1.2", "the file")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--draft", help="a smaller model with the same vocabulary")
    parser.add_argument("--only", choices=["decode", "prefill"])
    arguments = parser.parse_args()
    if arguments.only != "prefill":
        compare_decoding(arguments.file, arguments.draft)
    if arguments.only != "decode":
        compare_prefill(arguments.file)
