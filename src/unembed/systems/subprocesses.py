"""Start this same Python in a child process."""

import os
import subprocess
import sys
from typing import Any, TextIO


def start_python(*arguments: str, env: dict[str, str] | None = None, **options: Any) -> subprocess.Popen[Any]:
    """Start a child that imports what this process does, and nothing from the current folder. `env` adds variables."""
    env = os.environ | (env or {}) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen([sys.executable, "-P", *arguments], env=env, **options)


def pipe_to_parent() -> TextIO:
    """In a child, reserve stdout for messages to the parent, and send whatever libraries print to stderr."""
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return messages
