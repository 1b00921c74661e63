import subprocess
import sys
from pathlib import Path

import pytest

from unembed.systems import system

AUTOGROUP = Path("/proc/self/autogroup")
HAS_AUTOGROUPS = sys.platform == "linux" and AUTOGROUP.exists() and AUTOGROUP.read_text()


@pytest.mark.skipif(not HAS_AUTOGROUPS, reason="only Linux schedules by session")
@pytest.mark.parametrize("is_detached", [True, False])
def test_a_background_process_lowers_the_priority_of_its_own_session_and_never_the_users(is_detached):
    script = f"from unembed.systems import system; system.lower_own_priority(); print(open('{AUTOGROUP}').read())"
    users = AUTOGROUP.read_text()
    shown = subprocess.check_output([sys.executable, "-c", script], text=True, **system.DETACHED if is_detached else {})
    assert shown.split()[-1] == ("19" if is_detached else users.split()[-1])
    assert AUTOGROUP.read_text() == users
