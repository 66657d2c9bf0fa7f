"""Access to the machine and the process, including everything that differs between operating systems.

`posix/` and `windows/` each offer `files`, `links` and `processes`, which are documented in `posix/`. The other modules
serve both.
"""

import sys

from parallel_magics.system import limits, machine, memory

if sys.platform == "win32":
    from parallel_magics.system.windows import files, links, processes
else:
    from parallel_magics.system.posix import files, links, processes

__all__ = ["files", "limits", "links", "machine", "memory", "processes"]
