"""The docs' examples print what the docs show, and their links lead somewhere."""

import json
import re
import runpy
import shutil
from dataclasses import fields, is_dataclass

import pytest
from support.running import ON_WINDOWS, ROOT

from unembed.results import (
    candidates,
    comparison,
    generation,
    inspection,
    interpretability,
    scores,
    summary,
    tool_calls,
    vocabulary,
)
from unembed.results.base import Record

if ON_WINDOWS:
    pytest.skip("The docs' commands are for a POSIX shell", allow_module_level=True)

UPDATE = runpy.run_path(str(ROOT / "docs/update.py"))
NUMBER = re.compile(r"[-+]?\d[\d,]*(?:\.\d+)?(?:e-\d+)?")
MAP_CELL = re.compile(r"[-+]\.\d\d|·")  # hundredths, or a dot for what rounds to none
LARGE_EXAMPLE = re.compile(r"--batch examples/|--why|--noise|--sweep neurons")
PAGES = {path.name: path.read_text() for path in UPDATE["PAGES"]}
MARKDOWN_FILES = sorted([*ROOT.glob("*.md"), *UPDATE["PAGES"]])
RECIPE_CHECKS = {
    "Pick fields with jq": lambda lines: len(lines) == 3 and all(0 < float(line.split("\t")[1]) < 1 for line in lines),
    "Classify lines": lambda lines: [line.split()[0] for line in lines] == ["great", "terrible"],
    "Label a CSV of tickets": lambda lines: [line.split(",")[3] for line in lines] == ["best", "billing", "login"],
    "Extract JSON": lambda lines: json.loads(*lines) == {"name": "Ada", "age": 36},
    "Filter by perplexity": lambda lines: lines == ["The meeting starts at ten on Monday."],
    "Keep a model running as a coprocess": lambda lines: (
        lines == ["The opposite of hot is cold", "One, two, three, four"]
    ),
}


needs_jq = pytest.mark.skipif(not shutil.which("jq"), reason="no jq")


def commands(page):
    return UPDATE["CONSOLE_EXAMPLE"].findall(PAGES[page])


def scripts(page):
    return UPDATE["SCRIPT_EXAMPLE"].findall(PAGES[page])


def assert_same_output(found, shown):
    """Allow for another CPU, which may round a last digit or a bar the other way."""
    assert re.findall(r"[^\W\d]+", found) == re.findall(r"[^\W\d]+", shown)
    cells = [[float(cell.replace("·", "0")) for cell in MAP_CELL.findall(text)] for text in (found, shown)]
    assert cells[0] == pytest.approx(cells[1], abs=0.011)
    numbers = [[float(n.replace(",", "")) for n in NUMBER.findall(MAP_CELL.sub("", text))] for text in (found, shown)]
    assert numbers[0] == pytest.approx(numbers[1], rel=0.002, abs=0.11)


def test_the_command_reference_is_the_help():
    assert len(commands("cli.md")) == 16
    for command, shown in commands("cli.md"):
        assert UPDATE["output_of"](command) == shown, "Run python docs/update.py"


@needs_jq
@pytest.mark.parametrize(
    ("command", "shown"),
    [
        pytest.param(command, shown, marks=pytest.mark.large if LARGE_EXAMPLE.search(command) else pytest.mark.slow)
        for page in PAGES
        if page != "cli.md"
        for command, shown in commands(page)
    ],
    ids=lambda value: value[:14],
)
def test_the_commands_show_real_output(command, shown):
    assert_same_output(UPDATE["output_of"](command), shown)


@needs_jq
@pytest.mark.parametrize(
    "page",  # The page on batches has two more real models to prepare.
    [pytest.param(page, marks=[pytest.mark.slow] * (page == "batches.md")) for page in PAGES if scripts(page)],
)
def test_the_scripts_show_real_output(page):
    variables = {}
    for language, code, shown in scripts(page):
        assert_same_output(UPDATE["printed_by"](language, code, variables), shown)


def test_every_example_on_the_python_page_is_run():
    assert len(scripts("python.md")) == PAGES["python.md"].count("```python") > 0


def test_the_recipes_do_what_they_are_for():
    """The docs are regenerated from real runs, so a recipe that stopped working could still match its page."""
    sections = (section.partition("\n") for section in PAGES["recipes.md"].split("\n## "))
    shown = {title: found[3] for title, _, text in sections if (found := UPDATE["SCRIPT_EXAMPLE"].search(text))}
    assert shown.keys() == RECIPE_CHECKS.keys()
    for title, check in RECIPE_CHECKS.items():
        assert check(shown[title].splitlines()), title


def test_the_circuits_tutorial_finds_the_published_heads():
    outputs = [shown for command, shown in commands("circuits.md") if "--summary" in command]
    movers, inhibitors = (re.findall(r"^(\d+\.\d+) +-", shown, re.MULTILINE) for shown in outputs)
    assert movers[:2] == ["9.9", "9.6"] and "10.0" in movers[:4]
    assert re.findall(r"^(\d+\.\d+) +\+", outputs[0], re.MULTILINE) == ["10.7", "11.10"]
    assert set(inhibitors[:4]) == {"7.3", "7.9", "8.6", "8.10"}


def test_the_python_page_has_every_setting_and_field():
    page = PAGES["python.md"]
    assert "<!-- settings -->" in page
    assert "<!-- runtime -->" in page
    assert UPDATE["with_settings"](page) == page, "Run python docs/update.py"
    listed = dict(re.findall(r"^\| `([A-Z]\w+)` \| .* \| (.*) \|$", page, re.MULTILINE))
    modules = candidates, comparison, generation, inspection, interpretability, scores, summary, tool_calls, vocabulary
    kinds = [kind for module in modules for kind in vars(module).values()]
    for kind in (kind for kind in kinds if is_dataclass(kind) and issubclass(kind, Record)):
        cells = listed[kind.__name__].replace("A candidate's fields", listed["Candidate"])
        assert set(re.findall(r"`(\w+)`", cells)) == {*(each.name for each in fields(kind) if each.repr), *kind.DERIVED}


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors_in(path):
    """Return the anchor of each heading, spelled as GitHub spells it."""
    headings = re.findall(r"^#+ (.*)$", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", MARKDOWN_FILES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_every_relative_link_and_anchor_resolves(path):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_in(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_source_files_that_a_page_names_exist(page):
    named = set(re.findall(r"`([\w/]+\.(?:py|txt))`", (ROOT / page).read_text()))
    files = [path.as_posix() for folder in ("src", "tests", "docs") for path in (ROOT / folder).rglob("*.*")]
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
