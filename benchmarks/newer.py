"""Models with large vocabularies and heads, hybrids, and adapters."""

from functools import partial

from common import (
    CAT,
    LARGE,
    MANUAL,
    MEDIUM,
    PROMPTS,
    SMOL,
    WORK,
    alternate,
    argv,
    cold,
    measure,
    report,
    scratch,
    seconds,
    wall,
)
from engines import decode_share, limit, prefill_share
from shapes import SHAPES, shaped

import unembed

STEADY = {"seed": 1, "ignore_eos": True}


def _decoding(model, tokens=48, **settings):
    def rate():
        results = [model.generate(prompt, max_tokens=tokens + 1, **STEADY | settings) for prompt in PROMPTS[::2]]
        return tokens * len(results) / sum(result.timings.decode_seconds for result in results)

    return rate


def large_vocabularies():
    """Random weights tell nothing of what drafts would gain, so decoding is without them."""
    for name in SHAPES:
        folder = shaped(name)
        model = unembed.load(folder)
        one = ["generate", CAT, "-m", folder, "-n", 1]
        spent = alternate(
            5,
            usual=wall("generate", CAT, "-n", 1),
            plain=wall(*one),
            space=wall("generate", f"{CAT} ", "-m", folder, "-n", 1),
            regex=wall(*one, "--regex", "[a-z]"),
        )
        report("A whole command, one token", name, spent["plain"], spent["usual"], "s", "", SMOL)
        report("The same after a final space", name, spent["space"], spent["plain"], "s", "", "without")
        report("The same with a constraint", name, spent["regex"], spent["plain"], "s", "", "without")

        plain = partial(_decoding, model, speculate=False)
        bound = plain(regex=r"[a-z ]{2000}", ignore_eos=False)
        rates = alternate(3, warm_up=False, bound=bound, free=plain(), memory=partial(limit, "bytes"))
        share = decode_share(str(folder), rates["free"], 32, most=rates["memory"])
        report("Decode, no draft", name, rates["free"], rates["bound"], "tok/s", "", "under a pattern", share=share)
        ids = model.tokenizer.encode(MANUAL[:9000])[:512]
        rate = 512 / alternate(3, ours=partial(cold, model, partial(model.inspect, ids)))["ours"]
        report(
            "Prefill 512",
            name,
            rate,
            rates["free"],
            "tok/s",
            "",
            "decoding",
            share=prefill_share(str(folder), rate, 512, False),
        )


def preparing():
    for name, source in {**{name: shaped(name) for name in SHAPES}, LARGE: LARGE}.items():
        allowed = unembed.Model(source).checkpoint.size / 2e6 + 1000
        with scratch() as cache:
            spent, _ = measure(argv("generate", CAT, "-n", 0, "-m", SMOL), UNEMBED_CACHE=cache)  # for the kernels
            spent, peak = measure(argv("generate", CAT, "-n", 0, "-m", source, "--draft", "none"), UNEMBED_CACHE=cache)
        report(
            f"Peak memory, preparing in {spent:.0f} s", name, peak, allowed, "MB", "≤ 1", "half the weights and 1 GB"
        )


def _adapter(name):
    """Of rank 16 on every linear layer, and about as strong as a real one."""
    folder = WORK / f"lora-{name}"
    if not folder.exists():
        import peft
        import torch
        import transformers

        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(unembed.Model(name).name)
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        for parameter_name, parameter in model.named_parameters():
            if "lora_B" in parameter_name:
                torch.nn.init.normal_(parameter, std=0.01)
        model.save_pretrained(folder)
    return folder


def adapters():
    for name in (SMOL, MEDIUM):
        folder = _adapter(name)
        base, tuned = unembed.load(name), unembed.load(folder)
        for label, settings in {"": {}, ", no draft": {"speculate": False}}.items():
            rates = alternate(5, base=_decoding(base, 128, **settings), tuned=_decoding(tuned, 128, **settings))
            report(f"Decode with an adapter{label}", name, rates["tuned"], rates["base"], "tok/s", "≥ 0.85", "without")
        spent = alternate(5, switch=partial(seconds, partial(unembed.load, folder)))
        report("Switching adapters", name, spent["switch"], 1, "s", "≤ 1", "allowed")
