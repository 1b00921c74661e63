"""What chat, tables and sweeps cost beyond the model's passes, at small and large sizes."""

import csv
from functools import partial
from pathlib import Path

from common import GPT2, MANUAL, SMOL, alternate, cold, report, scratch, seconds, wall

import unembed

WORDS = MANUAL.split()


def _passage(number, words):
    return " ".join(WORDS[number * words : (number + 1) * words])


def chat_turns():
    name = "smollm2-instruct"
    model = unembed.load(name)
    chat = model.chat(max_tokens=24, seed=1)
    for turn in range(1, 62):
        stream = None

        def first_token(turn=turn):
            nonlocal stream
            stream = chat.say(_passage(turn, 15))
            next(stream)

        waited = seconds(first_token)
        list(stream)
        if turn in (3, 60):
            ids = model.tokenizer.encode(MANUAL[:40_000])[: len(stream.prompt.ids)]
            new = len(model.tokenizer.encode(_passage(turn, 15))) + 11  # with the template's
            model.inspect(ids[:-new])
            bare = seconds(partial(model.inspect, ids))
            report(
                f"First token of chat turn {turn}", name, 1e3 * waited, 1e3 * bare, "ms", "≤ 1.5", "as many bare ids"
            )


def unused_tools():
    """Compare decoding a chat answer that has tools with decoding the same tokens after the same ids."""
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"name": "weather", "description": "Get the weather in a city.", "parameters": parameters}]
    for name in ("smollm2-instruct", "ibm-granite/granite-4.0-350m"):
        model = unembed.load(name)
        generate = partial(model.generate, max_tokens=128, seed=1)
        with_tools = partial(generate, "Without any tool, tell a long story about a cat.", tools=tools)
        stream = model.stream(*with_tools.args, **with_tools.keywords)
        *_, answer = stream
        assert not any(token.part for token in answer.tokens), "The model used a tool."
        bare = partial(generate, stream.prompt.ids, max_tokens=len(answer.tokens))
        speeds = alternate(
            7,
            tools=lambda run=with_tools: run().timings.tokens_per_second,
            bare=lambda run=bare: run().timings.tokens_per_second,
        )
        report("Decode with unused tools", name, speeds["tools"], speeds["bare"], "tokens/s", "≥ 0.95", "with none")


def tables():
    model = unembed.load(SMOL)
    for count in (20, 1000):
        texts = [_passage(row, 12) for row in range(count)]
        with scratch() as folder:
            path = Path(folder, "rows.csv")
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([("item", "text"), *enumerate(texts)])
            spent = alternate(
                1 if count > 100 else 5,
                table=wall("unembed", "score", "--batch", path, "--by", "word", "--format", "csv"),
                start=wall("unembed", "score", "a"),
                api=partial(cold, model, lambda texts=texts: list(model.score_batch(texts))),
            )
        work = f"Surprisal by word for {count:,} rows, CSV to CSV"
        report(work, SMOL, spent["table"] - spent["start"], spent["api"], "s", "≤ 1.25", "score_batch")


def sweeps():
    model = unembed.load(GPT2)
    ids = model.tokenizer.encode(MANUAL[:9000])
    token_seconds = alternate(3, one=partial(cold, model, partial(model.inspect, ids[:288])))["one"] / 288
    for length in (14, 100):
        spent = cold(model, partial(model.inspect, ids[:length], sweep="heads"))
        report(
            f"Zero 144 heads after {length} tokens", GPT2, spent, 145 * length * token_seconds, "s", "≤ 1.25", "prefill"
        )
