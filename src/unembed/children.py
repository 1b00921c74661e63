"""Starting this same Python in another process."""

import os
import subprocess
import sys
from typing import Any


def start_python(*arguments: str, env: dict[str, str] | None = None, **options: Any) -> "subprocess.Popen[Any]":
    """The child finds the packages that this process found, and none in the current folder. `env` adds to ours."""
    env = os.environ | (env or {}) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen([sys.executable, "-P", *arguments], env=env, **options)
