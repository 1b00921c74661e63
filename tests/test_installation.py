import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.running import BIN, ROOT, TIMEOUT_SECONDS, json_lines, run

import unembed


def test_a_wheel_runs_outside_the_checkout_with_its_presets_and_aliases(smollm, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    here = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    where = run("python", "-c", "from unembed.checkpoint.catalog import CONFIGS; print(CONFIGS)", **here).out
    assert where.strip() == str(tmp_path / "site/unembed/configs")
    web = ROOT / "src/unembed/web"
    assert all((tmp_path / "site/unembed/web" / path.relative_to(web)).exists() for path in web.rglob("*.*"))
    assert run("generate", "The cat sat on the", "-m", "smollm2", "--config", "greedy", "-n", 1, **here).out == " bed\n"


@pytest.mark.parametrize("program", ["unembed", "generate", "inspect-logits"])
def test_version_and_help_load_nothing_heavy(program):
    assert run(program, "--version").out == f"unembed {unembed.__version__}\n"
    done = run(program, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Usage" in done.out
    assert "numpy" not in done.err


@pytest.mark.parametrize("program", [["generate"], ["unembed", "generate"]])
def test_good_options_are_read_without_pydantic(tiny, tmp_path, program):
    (tmp_path / "prompt").write_text("The")
    options = [
        "-m",
        tiny,
        "-n",
        1,
        "-t",
        0.5,
        "--format",
        "json",
        "--stop",
        "x",
        "--no-chat",
        "-f",
        tmp_path / "prompt",
    ]
    done = run(*program, " cat", *options, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.out)["prompt"].endswith(" cat")
    assert "typer" in done.err
    assert "pydantic" not in done.err


def test_a_plain_generate_imports_only_what_it_needs(tiny):
    report = run("generate", "The cat", "-m", tiny, "-n", 1, env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    modules = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert not modules & {"torch", "numba", "rich", "jinja2", "gguf", "llguidance", "huggingface_hub.hf_api", "psutil"}

    def imported_from(package):
        return {name.removeprefix(f"unembed.{package}.") for name in modules if name.startswith(f"unembed.{package}.")}

    assert imported_from("results") == {"base", "candidates", "generation", "tool_calls"}
    assert imported_from("chat") == {"answer_format", "messages"}
    assert imported_from("views") == {"answers", "escape", "formats", "progress"}
    assert imported_from("batch") == {"files"}
    assert imported_from("decoding.constraints") == {"base"}
    assert not any(map(imported_from, ("checkpoint.gguf", "interpret", "scoring", "server", "model")))


SHELLS = {
    "bash": 'eval "$SCRIPT"; COMP_WORDS=(generate --model dis); COMP_CWORD=2;'
    " _generate_completion generate; echo $COMPREPLY",
    "zsh": 'compdef() {}; _arguments() { echo "$@" }; eval "$SCRIPT";'
    " words=(generate --model dis); CURRENT=3; _generate_completion",
    "fish": 'eval $SCRIPT; complete --do-complete "generate --model dis"',
}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"no {shell}")
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)}
    script = subprocess.check_output([shell, "-c", "generate --show-completion; true"], env=env, text=True)
    assert "distilgpt2" in subprocess.check_output(
        [shell, "-c", SHELLS[shell]], env=env | {"SCRIPT": script}, text=True
    )


@pytest.mark.parametrize(
    "source",
    [pytest.param("rows.jsonl", marks=pytest.mark.slow), pytest.param("rows.parquet", marks=pytest.mark.large)],
)
def test_two_ray_workers_give_the_rows_of_one_process(smollm, tmp_path, source):
    pytest.importorskip("ray.data")
    texts = [f"Review {i}: the film was {'very ' * (i % 5)}good." for i in range(150)] + [""]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"id": i, "text": t}) + "\n" for i, t in enumerate(texts)))
    table = pytest.importorskip("pyarrow.json").read_json(tmp_path / "rows.jsonl")
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "rows.parquet")
    # Ray stays on this machine: on the loopback address, and with a cluster config, so it asks no cloud who it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    local = {
        "HOME": str(tmp_path),
        "PYTHONWARNINGS": "",  # Ray uses settings that it has itself deprecated
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [
        sys.executable,
        ROOT / "examples/ray_score.py",
        tmp_path / source,
        tmp_path / "out",
        "--workers",
        "2",
    ]
    subprocess.run(
        [*command, "--model", smollm.checkpoint.folder], env=os.environ | local, check=True, timeout=2 * TIMEOUT_SECONDS
    )
    *rows, empty = sorted(
        (row for path in (tmp_path / "out").iterdir() for row in json_lines(path.read_text())),
        key=lambda row: row["id"],
    )
    expected = [result.logprob for result in smollm.score_batch(texts[:-1])]
    assert [row["logprob"] for row in rows] == pytest.approx(expected, rel=1e-14)  # what 15 decimal places keep
    assert "nothing to score" in empty["error"]
