"""The docs' commands run, and say what the docs show."""

import json
import re
import runpy
import shutil
from dataclasses import fields, is_dataclass

import pytest
from support.running import ON_WINDOWS, ROOT

from unembed.results import candidates, comparison, generation, inspection, interpretability, scores, vocabulary
from unembed.results.base import Record

if ON_WINDOWS:
    pytest.skip("The docs' commands are for a POSIX shell", allow_module_level=True)

UPDATE = runpy.run_path(str(ROOT / "docs/update.py"))
NUMBER = re.compile(r"[-+]?\d[\d,]*(?:\.\d+)?(?:e-\d+)?")
MAP_CELL = re.compile(r"[-+]\.\d\d|·")  # hundredths, or a dot for what rounds to none
RECIPES = dict(
    re.findall(r"## ([^\n]+)\n(?:[^#`]|`[^`\n]+`)*```bash\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
)
CHECKS = {
    "Pick fields with jq": lambda lines: len(lines) == 3 and all(0 < float(line.split("\t")[1]) < 1 for line in lines),
    "Classify lines": lambda lines: [line.split()[0] for line in lines] == ["great", "terrible"],
    "Label a CSV of tickets": lambda lines: [line.split(",")[3] for line in lines] == ["best", "billing", "login"],
    "Extract JSON": lambda lines: json.loads(*lines) == {"name": "Ada", "age": 36},
    "Filter by perplexity": lambda lines: lines == ["The meeting starts at ten on Monday."],
    "Keep a model running as a coprocess": lambda lines: (
        lines == ["The opposite of hot is cold", "One, two, three, four"]
    ),
}


def blocks(page):
    return UPDATE["BLOCK"].findall((ROOT / "docs" / page).read_text())


def test_the_command_reference_is_the_help():
    assert len(blocks("cli.md")) == 15
    for command, shown in blocks("cli.md"):
        assert UPDATE["output_of"](command) == shown, "Run python docs/update.py"


@pytest.mark.skipif(not shutil.which("jq"), reason="no jq")
@pytest.mark.parametrize(
    ("command", "shown"),
    [block for page in UPDATE["PAGES"][1:] for block in blocks(page)],
    ids=lambda value: value[:14],
)
def test_the_pages_show_real_output(command, shown):
    """Another CPU may round a last digit or a bar the other way."""
    found = UPDATE["output_of"](command)
    assert re.findall(r"[^\W\d]+", found) == re.findall(r"[^\W\d]+", shown)
    cells = [[float(cell.replace("·", "0")) for cell in MAP_CELL.findall(text)] for text in (found, shown)]
    assert cells[0] == pytest.approx(cells[1], abs=0.011)
    numbers = [[float(n.replace(",", "")) for n in NUMBER.findall(MAP_CELL.sub("", text))] for text in (found, shown)]
    assert numbers[0] == pytest.approx(numbers[1], rel=0.002, abs=0.11)


@pytest.mark.skipif(not shutil.which("jq"), reason="no jq")
@pytest.mark.parametrize("title", RECIPES | CHECKS)
def test_recipes(title):
    lines = UPDATE["output_of"](RECIPES[title]).splitlines()
    assert CHECKS[title](lines), lines


def test_the_python_page_has_every_setting_and_field():
    page = (ROOT / "docs/python.md").read_text()
    assert UPDATE["with_settings"](page) == page, "Run python docs/update.py"
    listed = dict(re.findall(r"^\| `([A-Z]\w+)` \| (.*) \|$", page, re.MULTILINE))
    modules = candidates, comparison, generation, inspection, interpretability, scores, vocabulary
    kinds = [kind for module in modules for kind in vars(module).values()]
    for kind in (kind for kind in kinds if is_dataclass(kind) and issubclass(kind, Record)):
        cells = listed[kind.__name__].replace("A candidate's", listed["Candidate"])
        assert set(re.findall(r"`(\w+)`", cells)) == {*(each.name for each in fields(kind) if each.repr), *kind.DERIVED}


def test_the_python_example_runs(smollm, capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1], {})
    assert "\n blue\n" in capsys.readouterr().out


def test_the_circuits_example_prints_what_it_says(capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/circuits.md").read_text(), re.S)[1]
    exec(code, {})
    assert capsys.readouterr().out == code.rpartition("# ")[2]
