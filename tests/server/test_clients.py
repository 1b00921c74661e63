"""Runs the usual first steps with each of the popular clients, whose only settings are in the environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.running import ON_WINDOWS
from support.serving import serving

pytestmark = pytest.mark.large
PROGRAMS = Path(__file__).with_name("clients")
# Without these, openai-agents would upload traces to OpenAI, and LiteLLM would download its table of prices.
NO_OTHER_HOSTS = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_OFFLINE_MODE": "true", "LANGSMITH_TRACING": "false"}


@pytest.fixture(scope="module")
def python(request):
    """The interpreter of an environment with the latest clients, whose dependencies thus can't disturb ours."""
    folder = request.config.cache.mkdir("python-clients")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / ("Scripts" if ON_WINDOWS else "bin") / "python"
    subprocess.run([python, "-m", "pip", "install", "-qU", "-r", PROGRAMS / "requirements.txt"], check=True)
    return python


@pytest.fixture(scope="module")
def node_program(tmp_path_factory):
    if not (npm := shutil.which("npm")):
        pytest.skip("Node.js isn't installed")
    folder = shutil.copytree(PROGRAMS, tmp_path_factory.mktemp("node") / "clients")
    subprocess.run([npm, "install", "--ignore-scripts", "--no-audit", "--no-update-notifier"], cwd=folder, check=True)
    return folder / "use_openai.mjs"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    (folder / "seeded.toml").write_text("seed = 0")  # The clients sample, and a test must repeat.
    with serving("ibm-granite/granite-4.0-350m", "--alias", "*", "--config", folder / "seeded.toml") as server:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "PYTHON"))}
        address = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1", "OPENAI_API_KEY": "none"}
        yield inherited | address | NO_OTHER_HOSTS | {"LLM_USER_PATH": str(folder), "no_proxy": "127.0.0.1"}


def assert_does_the_task(command, environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["greeting"].strip()
    assert report["cities"] == ["Paris"]
    assert "23" in report["weather"]  # which only the tool knows
    assert report["person"] == {"name": "Ada", "age": 36}


@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("use_*.py")), ids=lambda path: path.stem)
def test_a_python_client_gets_text_a_tool_call_and_structured_output(python, environment, program):
    assert_does_the_task([python, program], environment)


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_the_node_client_gets_text_a_tool_call_and_structured_output(node_program, environment, api):
    assert_does_the_task(["node", node_program, api], environment)
