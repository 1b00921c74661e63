import subprocess
import sys

import llm
from task import FACT, GREETING, QUESTION, Person, get_weather, report


def run_llm(*arguments):
    command = [sys.executable, "-m", "llm", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True).stdout


report(
    run_llm(GREETING),
    llm.get_model().chain(QUESTION, tools=[get_weather]).text(),
    Person.model_validate_json(run_llm("--schema", "name, age int", FACT)),
)
