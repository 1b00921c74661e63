"""Compile the kernels for another Python's CPU, which may be too slow to: cross_compile.py PYTHON FOLDER

The tests use them if PRECOMPILED_KERNELS names that folder. One of those tests runs their self-check.
"""

import json
import subprocess
import sys
from pathlib import Path

from unembed.backends import cache
from unembed.backends.cpu.compile import compile_kernels
from unembed.backends.cpu.target import Target, kernels_stamp

ASK = "import json; from unembed.backends.cpu.target import host_target; print(json.dumps(vars(host_target())))"

python, folder = sys.argv[1:]
target = Target(**json.loads(subprocess.check_output([python, "-c", ASK])))
Path(folder).mkdir(mode=0o700, exist_ok=True)
with cache.create(Path(folder, target.cache_name), kernels_stamp()) as writer:
    writer.write_checked("code", compile_kernels(target))
    writer.manifest["fault"] = None
