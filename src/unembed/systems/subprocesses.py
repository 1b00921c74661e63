"""Starting this same Python in another process."""

import os
import subprocess
import sys
from typing import Any, TextIO


def start_python(*arguments: str, env: dict[str, str] | None = None, **options: Any) -> subprocess.Popen[Any]:
    """The child finds the packages that this process found, and none in the current folder. `env` adds to ours."""
    env = os.environ | (env or {}) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen([sys.executable, "-P", *arguments], env=env, **options)


def line_to_parent() -> TextIO:
    """In a child: its stdout, which from now on nothing that a library prints can get into."""
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return messages
