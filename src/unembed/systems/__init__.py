"""All that differs between operating systems. The two modules have the same names, which posix.py describes."""

import sys

if sys.platform == "win32":
    from unembed.systems import windows as system
else:
    from unembed.systems import posix as system

__all__ = ["system"]
