"""Remake what in the docs comes from real runs: python docs/update.py

That is every `console` block, the tables of settings, and the README's picture.
"""

import os
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

DOCS = Path(__file__).parent
PAGES = ["cli.md", "tutorial.md", "usage.md", "batches.md", "chat.md", "inside.md", "circuits.md"]
BLOCK = re.compile(r"```console\n\$ ([^\n]*)\n(.*?)```", re.DOTALL)
ENV = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "TERMINAL_WIDTH": "100"}


def output_of(command):
    env = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "GITHUB_ACTIONS")} | ENV
    text = subprocess.check_output(
        ["bash", "-o", "pipefail", "-c", command], env=env, text=True, stdin=subprocess.DEVNULL
    )
    return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n") + "\n"


def with_settings(page):
    """The page with its tables made from the settings' declarations."""
    from unembed.settings.call import SETTINGS
    from unembed.settings.runtime import RUNTIME

    for mark, declarations in (("settings", SETTINGS), ("runtime", RUNTIME)):
        rows = [f"<!-- {mark} -->", "| Setting | Value | Default | Meaning |", "|---|---|---|---|"]
        for name, each in declarations.items():
            default = "" if each.default in (None, (), {}) else f"`{each.default}`"
            rows.append(f"| `{name}`{' *' if each.env else ''} | {each.kind.wanted} | {default} | {each.help} |")
        before, _, rest = page.partition(rows[0])
        page = before + "\n".join(rows) + "\n" + rest[rest.index("<!-- end -->") :]
    return page


def style_of(cell):
    words = {"bold": cell.bold, "dim": cell.italics}
    words |= {f"#{cell.fg}": cell.fg != "default", f"on #{cell.bg}": cell.bg != "default"}
    return " ".join(word for word, applies in words.items() if applies)


def picture(path):
    """What a run in a terminal leaves on the screen."""
    sys.path.insert(0, str(DOCS.parent / "tests"))
    import pyte
    from support.terminal import Terminal

    from unembed.views.saving import save

    pyte.graphics.TEXT[2] = "+italics"  # the emulator has no dim text, so let italics stand for it
    with Terminal("generate", "The cat sat on the", "--seed", 1, "-n", 37, columns=78) as terminal:
        terminal.finish()
    lines = [[('$ generate "The cat sat on the" --seed 1 -n 37', "bold")]]
    for y in range(terminal.screen.cursor.y):
        cells = (terminal.screen.buffer[y][x] for x in range(78))
        lines.append([("".join(cell.data for cell in run), style) for style, run in groupby(cells, style_of)])
    path.unlink()
    save(path, "unembed", "dark", lambda: lines, dict)


if __name__ == "__main__":
    (DOCS / "python.md").write_text(with_settings((DOCS / "python.md").read_text()))
    for page in (DOCS / name for name in PAGES):
        page.write_text(
            BLOCK.sub(lambda block: f"```console\n$ {block[1]}\n{output_of(block[1])}```", page.read_text())
        )
    picture(DOCS / "generate.svg")
