"""Calls on the machine and the process, with all that differs between operating systems.

`posix/` and `windows/` offer the same three modules, and the first has their documentation.
The other modules serve both.
"""

import sys

from parallel_magics.system import limits, machine, memory

if sys.platform == "win32":
    from parallel_magics.system.windows import files, links, processes
else:
    from parallel_magics.system.posix import files, links, processes

__all__ = ["files", "limits", "links", "machine", "memory", "processes"]
