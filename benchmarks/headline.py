"""Decoding, batches and scoring beside llama.cpp, with ours timed from outside the command where it can be."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import peers
from common import GPT2, MANUAL, MEDIUM, SMOL, alternate, cold, report, scratch, seconds, wall
from engines import limit
from texts import EDITS, OPENINGS, PEOPLE, PERSON

import unembed

TOKENS = 128
ROUNDS = 3


def _repeats_itself(ids):
    """Whether over a twentieth of its runs of four tokens have come before."""
    runs = list(zip(ids, ids[1:], ids[2:], ids[3:], strict=False))
    return len(set(runs)) < 0.95 * len(runs)


def _decoding(name, prompts, variants, options, kind=None, **settings):
    """For each prompt, the ids written and each contestant's seconds for all but the first of them.

    Each runs once a prompt. Ours is a fresh command less one that stops after a token.
    `options` are the `settings` as the command takes them.
    """
    model = unembed.load(name, quantize="int8" if kind else "none")
    options = ("-m", name, *options, *(("--quantize", "int8") if kind else ()))
    found = []
    with peers.llama_cpp(name, kind) as theirs:
        for peer in theirs.values():
            peers.llama_seconds(peer, [], [[5]] * 8)
        for seed, prompt in enumerate(prompts):
            written = [
                token.id for token in model.generate(prompt, seed=seed, max_tokens=TOKENS + 1, **settings).tokens
            ]
            ids = model.inspect(prompt, chat=settings.get("chat", False)).prompt_ids
            command = partial(wall, "generate", prompt, "--seed", seed, *options)
            steps = [[token] for token in written[:-1]]
            spent = alternate(
                1,
                warm_up=False,
                start=command("-n", 1, status=1 if "json_schema" in settings else 0),
                **{label: command("-n", TOKENS + 1, *more) for label, more in variants.items()},
                **{label: partial(peers.llama_seconds, peer, ids, steps) for label, peer in theirs.items()},
            )
            found.append((written, spent | {label: spent[label] - spent["start"] for label in variants}))
    return found


def _report_decoding(work, name, found, label, target, kind=None, share=""):
    tokens = sum(len(written) - 1 for written, _ in found)
    totals = sum((Counter(spent) for _, spent in found), Counter())
    peer = min(spent for each, spent in totals.items() if each.startswith("flash"))
    against = f"llama.cpp {kind or ''}".strip()
    report(work, name, tokens / totals[label], tokens / peer, "tok/s", target, against, share=share, chart=True)


def decode(names=(SMOL, MEDIUM, GPT2), kind=None):
    work, target = ("Decode, int8", "≥ 1.8") if kind else ("Decode", "≥ 2.5")
    for name in names:
        variants = {"usual": (), "plain": ("--no-speculate",)}
        found = _decoding(name, OPENINGS, variants, ["--ignore-eos"], kind, ignore_eos=True)
        _report_decoding(work, name, found, "usual", target, kind, f"memory at {limit('bytes') / 1e9:.0f} GB/s")
        if fresh := [each for each in found if not _repeats_itself(each[0])]:
            _report_decoding(
                f"{work}, the {len(fresh)} of {len(found)} that don't repeat", name, fresh, "usual", "", kind
            )
        _report_decoding(f"{work}, no speculation", name, found, "plain", "", kind)


def decode_int8():
    decode([SMOL], "Q8_0")


def repeating():
    found = _decoding(MEDIUM, EDITS, {"usual": ()}, ["--chat", "--temperature", 0], chat=True, temperature=0)
    _report_decoding("Correct, edit or extract", MEDIUM, found, "usual", "≥ 3.5")


def schema():
    with scratch() as folder:
        path = Path(folder, "person.json")
        path.write_text(json.dumps(PERSON))
        found = _decoding(
            MEDIUM, PEOPLE, {"usual": ()}, ["--chat", "--json-schema", path], chat=True, json_schema=PERSON
        )
    _report_decoding("JSON under a schema", MEDIUM, found, "usual", "≥ 3.5")


def rows(counts=(2, 4, 8, 64), kind=None):
    """Prompts of 16 tokens, which are included, and 64 new tokens each. Only ours samples."""
    model = unembed.load(SMOL, quantize="int8" if kind else "none")
    ids = model.tokenizer.encode(MANUAL[:200_000])
    with peers.llama_cpp(SMOL, kind, context=64) as theirs:
        for count in counts:
            totals = Counter()
            batches = max(1, 8 // count)
            for batch in range(batches):
                prompts = [ids[start : start + 16] for start in range(600 * count * batch, len(ids), 600)[:count]]
                lines = [{"ids": prompt} for prompt in prompts]

                def ours(lines=lines):
                    list(model.generate_batch(lines, max_tokens=64, seed=1, ignore_eos=True))

                peer = partial(peers.batched_seconds, theirs["flash_True"], prompts, 64)
                totals.update(
                    alternate(ROUNDS, ours=partial(cold, model, ours), on=partial(peer, True), off=partial(peer, False))
                )
            rate, best = (64 * count * batches / spent for spent in (totals.pop("ours"), min(totals.values())))
            target = "≥ 1.3" if count == 64 and not kind else "≥ 2"
            against = f"llama.cpp {kind or ''}".strip() + ", batched"
            report(f"{count} rows{', int8' if kind else ''}", SMOL, rate, best, "tok/s", target, against, chart=True)


def rows_int8():
    rows([64], "Q8_0")


def score():
    model = unembed.load(SMOL)
    ids = model.tokenizer.encode(MANUAL[50_000:70_000])[:2000]
    text = model.tokenizer.inner.decode(ids)
    with peers.llama_cpp(SMOL, context=2048, logits_all=True) as theirs:
        spent = alternate(
            ROUNDS,
            ours=partial(cold, model, partial(model.score, text)),
            **{label: partial(peers.llama_seconds, peer, [], [ids]) for label, peer in theirs.items()},
        )
    rate, best = 2000 / spent.pop("ours"), 2000 / min(spent.values())
    report("Score 2,000 tokens", SMOL, rate, best, "tok/s", "≥ 1.7", "llama.cpp's logits", chart=True)


def torch_back_end():
    import torch

    model = unembed.load(SMOL, backend="torch")
    theirs = peers.transformers_model(model.checkpoint.folder)
    start = torch.tensor([model.tokenizer.encode(OPENINGS[0])])
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
    spent = alternate(
        5,
        ours=lambda: cold(model, lambda: model.generate(OPENINGS[0], seed=0, ignore_eos=True)),
        theirs=lambda: seconds(
            lambda: theirs.generate(start, min_new_tokens=TOKENS, max_new_tokens=TOKENS, **sampling)
        ),
    )
    report("Decode on torch", SMOL, TOKENS / spent["ours"], TOKENS / spent["theirs"], "tok/s", "≥ 1.3", "Transformers")
