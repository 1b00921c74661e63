"""Operating-system services. `system` is posix.py or windows.py, whose common functions posix.py documents."""

import sys

if sys.platform == "win32":
    from unembed.systems import windows as system
else:
    from unembed.systems import posix as system

__all__ = ["system"]
