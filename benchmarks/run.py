"""Print the figures behind docs/performance.md: python benchmarks/run.py [SECTION ...] [--chart FILE.svg]

Sections that the page doesn't show run only by name.
Needs `pip install ".[bench]"`, about 30 GB of disk, 16 GB of memory and an otherwise idle machine.
"""

import argparse
import re

import commands
import engines
import features
import first_run
import headline
import instrument
import int8
import newer
import quantized
import reuse
import serving
from common import RESULTS

USUAL = (
    *(quantized.gguf_files, quantized.full_precision, quantized.long_context, quantized.experts),
    *(headline.decode, headline.decode_int8, headline.repeating, headline.schema),
    *(headline.rows, headline.rows_int8, headline.score, int8.int8_beside_exact),
    *(engines.prefill, engines.prefill_int8, commands.whole_command, serving.first_token),
    *(quantized.llama_server, first_run.first_run),
)
OTHERS = (
    *(quantized.large_file, headline.torch_back_end),
    *(engines.long_decode, engines.other_prefills, engines.accuracy),
    *(engines.hard_for_drafts, engines.transformers, engines.other_setups, engines.thread_scaling),
    *(reuse.second_calls, reuse.shared_contexts, reuse.threads),
    *(instrument.views, instrument.sweep, instrument.why, instrument.neurons),
    *(features.chat_turns, features.tables, features.sweeps),
    *(newer.large_vocabularies, newer.preparing, newer.adapters),
    features.unused_tools,
    *(serving.clients, serving.mixed_requests),
    *(commands.start_up, commands.overheads, commands.explore),
    *(commands.scoring, commands.batches, commands.neighbours, commands.footprint, commands.many_rows),
)
NOT_CHARTED = "repeat|lists|no speculation"
SECTIONS = {section.__name__: section for section in USUAL + OTHERS}


def chart(path):
    import matplotlib.pyplot as plt

    rows = [row for row in reversed(RESULTS) if "chart" in row and not re.search(NOT_CHARTED, row["work"])]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.23 * len(rows)), layout="constrained")
    labels, ratios = [f"{row['work']} · {row['model']}" for row in rows], [row["ratio"] for row in rows]
    axes.bar_label(axes.barh(labels, ratios, color=["#0087d7" if r >= 1 else "#d75f00" for r in ratios]), fmt=" %.2f")
    axes.axvline(1, color="#444", linewidth=1)
    axes.set(xlabel="Speed as a multiple of llama.cpp's", ylim=(-0.7, len(rows) - 0.3))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--chart")
    arguments = parser.parse_args()
    print("| Work | Model | Ours | Compared with | Ratio | Share of the limit |\n" + "|---" * 6 + "|")
    for name in arguments.sections or [section.__name__ for section in USUAL]:
        SECTIONS[name]()
    if arguments.chart:
        chart(arguments.chart)
