"""Decoding, prefill and accuracy, beside llama.cpp and Transformers."""

import json
import os
import subprocess
from functools import partial
from unittest import mock

import numpy as np
import peers
from common import GPT2, HERE, LARGE, MANUAL, MEDIUM, PROMPTS, SMOL, THREADS, alternate, argv, cold, report, seconds

import unembed
from unembed.api.inventory import describe
from unembed.engine.requests import ForwardRequest, forward

TOKENS = 256


def limit(kind):
    """A shared host's memory delivers more at some times than at others, so ask just after the run it is for."""
    return json.loads(subprocess.check_output(argv("python", HERE / "limits.py")))[kind]


def decode_share(name, rate, context, most=None):
    """Of the rate at which memory can deliver the weights and the KV cache once a token."""
    model = describe(name)
    weights = model.parameters * model.head_bytes / model.head_parameters
    most = most or limit("bytes")
    return f"{rate * (weights + context * model.kv_bytes_per_token) / most:.0%} of {most / 1e9:.0f} GB/s"


def prefill_share(name, rate, count, int8):
    """An 8-bit dot product does four times the work of a float32 multiply-add."""
    model = describe(name)
    products = 2 * (model.parameters - model.head_parameters) / (4 if int8 else 1)
    attention = 2 * count * model.attention_layers * model.heads * model.head_dim
    most = limit("flops")
    return f"{rate * (products + attention) / most:.0%} of {most / 1e9:.0f} GFLOP/s"


def compare_decoding(work, name, prompts, variants, threads=THREADS, tokens=TOKENS):
    """`variants` maps a label to a target and settings. Each prompt is run by every contestant in turn."""
    model = unembed.load(name, backend="kernels", threads=threads)
    length, totals = len(model.tokenizer.encode(prompts[0])), {}
    model.generate(prompts[0], max_tokens=8)
    with peers.llama_cpp(name, context=max(1024, length + 2 * tokens), threads=threads) as theirs:
        for peer in theirs.values():
            peers.llama_seconds(peer, [], [[5]] * 8)
        for seed, prompt in enumerate(prompts):
            steps = []

            def ours(options, prompt=prompt, seed=seed, steps=steps):
                result = model.generate(prompt, seed=seed, max_tokens=tokens + 1, ignore_eos=True, **options)
                steps[:] = [[token.id] for token in result.tokens[:tokens]]
                return result.timings.decode_seconds

            contestants = {label: partial(ours, options) for label, (_, options) in variants.items()}
            ids = model.tokenizer.encode(prompt)
            contestants |= {label: partial(peers.llama_seconds, peer, ids, steps) for label, peer in theirs.items()}
            for label, spent in alternate(1, warm_up=False, **contestants).items():
                totals[label] = totals.get(label, 0) + spent
    rates = {label: tokens * len(prompts) / spent for label, spent in totals.items()}
    for label, (target, _) in variants.items():
        share = decode_share(name, rates[label], length + tokens / 2) if threads == THREADS else ""
        best = max(rates[peer] for peer in theirs)
        report(work + label, name, rates[label], best, "tok/s", target, "llama.cpp", share=share)


def compare_prefill(name, count, target, kind=None, label="", threads=THREADS):
    model = unembed.load(name, backend="kernels", threads=threads, quantize="int8" if kind else "none")
    ids = model.tokenizer.encode(MANUAL[:60_000])[:count]
    with peers.llama_cpp(name, kind, context=max(1024, count), threads=threads) as theirs:
        spent = alternate(
            5 if count < 1000 and name != LARGE else 3,
            ours=partial(cold, model, partial(model.inspect, ids)),
            **{label: partial(peers.llama_seconds, peer, [], [ids]) for label, peer in theirs.items()},
        )
    rate, best = count / spent.pop("ours"), count / min(spent.values())
    share = "" if label else prefill_share(name, rate, count, bool(kind))
    work = f"Prefill {count:,}{', int8' if kind else ''}{label}"
    report(work, name, rate, best, "tok/s", target, f"llama.cpp {kind or ''}".strip(), share=share, chart=True)


def long_decode():
    tokenizer = unembed.Model(SMOL).tokenizer
    ids = tokenizer.encode(MANUAL[:200_000])
    prompts = [tokenizer.inner.decode(ids[start : start + 2000]) for start in range(0, 40_000, 5000)]
    compare_decoding(
        "Decode after 2,000 tokens", SMOL, prompts, {"": ("≥ 1.5", {}), ", no draft": ("", {"speculate": False})}
    )


def prefill():
    compare_prefill(SMOL, 512, "≥ 1.1")


def other_prefills():
    for name, count, target in ((SMOL, 4096, "≥ 1.1"), (GPT2, 512, "≥ 0.9"), (MEDIUM, 512, "")):
        compare_prefill(name, count, target)


def prefill_int8():
    compare_prefill(SMOL, 512, "≥ 3", "Q8_0")


def accuracy():
    """Mean KL divergence from Transformers in float32, on the manual and on the model's own text for each prompt."""
    import torch

    for name in (SMOL, MEDIUM, GPT2):
        exact, model = unembed.load(name), unembed.load(name, quantize="int8")
        texts = [MANUAL[start : start + 1500] for start in (0, 50_000, 100_000, 150_000)]
        texts += [prompt + exact.generate(prompt, seed=0, ignore_eos=True).text for prompt in PROMPTS]
        reference, ours, theirs = peers.transformers_model(model.checkpoint.folder), [], {}
        with peers.llama_cpp(name, "Q8_0", logits_all=True) as llamas:
            for ids in map(model.tokenizer.encode, texts):
                expected = reference(torch.tensor([ids])).logits[0].double().log_softmax(-1)

                def divergences(logits, expected=expected):
                    return (
                        (expected.exp() * (expected - torch.tensor(logits).double().log_softmax(-1))).sum(-1).tolist()
                    )

                ours += divergences(model.project(model.engine.run(forward(ForwardRequest(ids, len(ids)))).hidden))
                for label, llama in llamas.items():
                    peers.llama_seconds(llama, [], [ids])
                    theirs.setdefault(label, []).extend(divergences(llama.scores[: len(ids)]))
        best = min(map(np.mean, theirs.values()))
        report("Mean KL from float32, int8", name, np.mean(ours), best, "nats", "≤ 1", "llama.cpp Q8_0")


def hard_for_drafts():
    tokenizer = unembed.Model(SMOL).tokenizer
    long = tokenizer.inner.decode(tokenizer.encode(MANUAL[:60_000])[:6000])
    cases = {
        "4 tokens": (SMOL, PROMPTS * 3, {"max_tokens": 4}),
        "temperature 3, no filters": (SMOL, PROMPTS, {"max_tokens": 64, "temperature": 3, "top_k": 0, "top_p": 1}),
        "after 6,000 tokens": (SMOL, [long] * 3, {"max_tokens": 128}),
        "float16 weights": ("pythia-160m", PROMPTS, {"max_tokens": 64}),
    }
    for label, (name, prompts, options) in cases.items():
        model, spent = unembed.load(name), {True: 0, False: 0}
        model.generate("Warm up")
        for seed, prompt in enumerate(prompts):
            for on in spent:
                spent[on] += model.generate(
                    prompt, seed=seed, speculate=on, ignore_eos=True, **options
                ).timings.decode_seconds
        tokens = len(prompts) * (options["max_tokens"] - 1)
        report(f"Decode, {label}", name, tokens / spent[True], tokens / spent[False], "tok/s", "≥ 0.95", "no draft")


def transformers():
    for name in (SMOL, GPT2):
        _beside_transformers(name)


def _beside_transformers(name):
    import torch

    model = unembed.load(name)
    theirs, ids = peers.transformers_model(model.checkpoint.folder), model.tokenizer.encode(MANUAL[:9000])[:512]
    start = torch.tensor([model.tokenizer.encode(PROMPTS[0])])
    spent = alternate(
        3,
        ours=lambda: cold(model, lambda: model.generate(PROMPTS[0], seed=0, ignore_eos=True)),
        theirs=lambda: seconds(lambda: theirs.generate(start, do_sample=True, min_new_tokens=128, max_new_tokens=128)),
        our_prefill=partial(cold, model, partial(model.inspect, ids)),
        their_prefill=lambda: seconds(lambda: theirs(torch.tensor([ids]), logits_to_keep=1)),
    )
    report("Generate 128", name, 128 / spent["ours"], 128 / spent["theirs"], "tok/s", "", "Transformers")
    report("Prefill 512", name, 512 / spent["our_prefill"], 512 / spent["their_prefill"], "tok/s", "", "Transformers")


def thread_scaling():
    """For a machine with many cores."""
    for threads in (count for count in (2, 4, 8, 16) if count <= THREADS):
        label, no_draft = f", {threads} threads", {", no draft": ("", {"speculate": False})}
        compare_decoding(f"Decode 128{label}", SMOL, PROMPTS[:2], no_draft, threads, tokens=128)
        compare_decoding(f"Decode 16{label}", LARGE, PROMPTS[:1], no_draft, threads, tokens=16)
        compare_prefill(SMOL, 512, "", label=label, threads=threads)


def other_setups():
    both = {"": ("", {}), ", no draft": ("", {"speculate": False})}
    compare_decoding("Decode 64", LARGE, PROMPTS, both, tokens=64)
    compare_prefill(LARGE, 512, "")
    compare_decoding("Decode 128, one thread", SMOL, PROMPTS, both, threads=1, tokens=128)
    compare_prefill(SMOL, 512, "", label=", one thread", threads=1)
    with mock.patch.dict(os.environ, UNEMBED_ISA="avx2"):  # the peer keeps its build for this CPU
        compare_decoding("Decode 128, ours as AVX2", SMOL, PROMPTS, both, tokens=128)
        compare_prefill(SMOL, 512, "", label=", ours as AVX2")
