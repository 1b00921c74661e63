"""A result of each kind, with hostile text in it."""

import unembed

HOSTILE = "<img src=x onerror=alert(1)> $x$ \x1b[2J"


def every_result(model):
    everything = {"layers": True, "explain": True, "heads": True, "attention": "all", "logits": True}
    return [
        model.generate(HOSTILE, seed=1, max_tokens=30),
        model.generate(HOSTILE, max_tokens=0),
        model.inspect(HOSTILE, positions="all", tokens="a", ablate="0", **everything),
        model.inspect(HOSTILE, attention="0.0", sweep="blocks", patch_from=HOSTILE, versus="<"),
        model.score(HOSTILE, by="word", ablate="0.0"),
        model.rank("a", [HOSTILE, "b"], normalize="bytes"),
        model.compare(model, HOSTILE),
        model.similar("<", context=HOSTILE),
        model.tokenize(HOSTILE),
        model.inspect(HOSTILE, sweep="heads"),
        model.inspect(HOSTILE, why=True, sweep="tokens", tokens="<", versus="\x1b"),
        model.inspect(HOSTILE[-9:], sweep="positions", noise=True),
        unembed.summarize(model.inspect_batch([HOSTILE] * 2, sweep="tokens", heads=True, layers=True)),
    ]
