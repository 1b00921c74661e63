"""Regenerate the parts of the docs that come from real runs: python docs/update.py [PAGE ...]

Those are the output of every example, the tables of settings, and the pictures. An example is either a
`console` block, or a `bash` or `python` block that is followed by a `text` block. A script that shouldn't be run
goes in an `sh` block. Name some pages to update only those.
"""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path

DOCS = Path(__file__).parent
PAGES = sorted(DOCS.glob("*.md"))
CONSOLE_EXAMPLE = re.compile(r"```console\n\$ ([^\n]*)\n(.*?)```", re.DOTALL)
SCRIPT_EXAMPLE = re.compile(r"```(bash|python)\n([^`]*)```\n\n```text\n([^`]*)```")
ENV = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "TERMINAL_WIDTH": "100"}


def trimmed(text):
    return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n") + "\n"


def output_of(command):
    """Run a command in bash, and return its stdout."""
    env = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "GITHUB_ACTIONS")} | ENV
    bash = ["bash", "-e", "-o", "pipefail", "-c", command]
    return trimmed(subprocess.check_output(bash, env=env, text=True, stdin=subprocess.DEVNULL))


def printed_by(language, code, variables):
    """Run a script and return what it prints. The Python scripts of one page share their `variables`."""
    if language == "bash":
        return output_of(code)
    with redirect_stdout(io.StringIO()) as printed:
        exec(code, variables)
    return trimmed(printed.getvalue())


def with_outputs(page):
    """Return the page's text with fresh output under each example."""
    variables = {}
    page = CONSOLE_EXAMPLE.sub(lambda found: f"```console\n$ {found[1]}\n{output_of(found[1])}```", page)
    return SCRIPT_EXAMPLE.sub(
        lambda found: f"```{found[1]}\n{found[2]}```\n\n```text\n{printed_by(found[1], found[2], variables)}```", page
    )


def calls_taking(name):
    """Return the table cell that lists the Python calls which take a setting."""
    from unembed.settings import call

    taken_by = {
        "generate": call.SETTINGS,
        "inspect": call.INSPECTING,
        "explore": call.EXPLORING,
        "score": call.SCORING,
        "compare": call.COMPARING,
        "tokenize": call.TOKENIZING,
    }
    calls = [f"`{method}`" for method, names in taken_by.items() if name in names]
    return "All" if len(calls) == len(taken_by) else ", ".join(calls)


def setting_cells(name, setting):
    return {
        "Setting": f"`{name}`{' *' if setting.env else ''}",
        "Meaning": setting.help,
        "Value": setting.kind.description,
        "Default": "" if setting.default in (None, (), {}) else f"`{setting.default}`",
    }


def with_settings(page):
    """Return the page's text with its tables of settings, if it has any, made from the settings' declarations."""
    from unembed.settings.call import SETTINGS
    from unembed.settings.runtime import RUNTIME

    tables = {
        "<!-- settings -->": [setting_cells(*each) | {"Calls": calls_taking(each[0])} for each in SETTINGS.items()],
        "<!-- runtime -->": [setting_cells(*each) for each in RUNTIME.items()],
    }
    for mark, rows in tables.items():
        before, found, rest = page.partition(mark)
        if found:
            lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
            table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
            page = f"{before}{mark}\n{table}{rest[rest.index('<!-- end -->') :]}"
    return page


def style_of(cell):
    words = {"bold": cell.bold, "dim": cell.italics}
    words |= {f"#{cell.fg}": cell.fg != "default", f"on #{cell.bg}": cell.bg != "default"}
    return " ".join(word for word, applies in words.items() if applies)


def save_screenshot(path):
    """Run `generate` in a terminal emulator, and save what it leaves on the screen as a picture."""
    sys.path.insert(0, str(DOCS.parent / "tests"))
    import pyte
    from rich._export_format import CONSOLE_SVG_FORMAT
    from rich.console import Console
    from rich.text import Text
    from support.terminal import THEMES, Terminal

    pyte.graphics.TEXT[2] = "+italics"  # The emulator has no dim text, so italics stand for it.
    with Terminal("generate", "The cat sat on the", "--seed", 1, "-n", 37, columns=78) as terminal:
        terminal.finish()
    lines = [[('$ generate "The cat sat on the" --seed 1 -n 37', "bold")]]
    for y in range(terminal.screen.cursor.y):
        cells = (terminal.screen.buffer[y][x] for x in range(78))
        lines.append([("".join(cell.data for cell in run), style) for style, run in groupby(cells, style_of)])
    console = Console(file=io.StringIO(), record=True, width=78, color_system="256")
    for line in lines:
        console.print(Text.assemble(*line), no_wrap=True)
    template = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.S)  # which would load a web font
    path.write_text(console.export_svg(title="", theme=THEMES["dark"], code_format=template))


if __name__ == "__main__":
    named = [Path(name) for name in sys.argv[1:]]
    for path in named or PAGES:
        path.write_text(with_outputs(with_settings(path.read_text())))
    if not named:
        save_screenshot(DOCS / "generate.svg")
        [command] = re.findall(r"inspect-logits .* lens\.png", (DOCS / "figures.md").read_text())
        output_of(f"cd '{DOCS}' && {command}")
