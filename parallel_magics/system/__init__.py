"""Every call that differs between operating systems.

`posix/` and `windows/` offer the same three modules, and the first has their documentation. `machine` has the rest.
"""

import sys

from parallel_magics.system import machine

if sys.platform == "win32":
    from parallel_magics.system.windows import files, links, processes
else:
    from parallel_magics.system.posix import files, links, processes

__all__ = ["files", "links", "machine", "processes"]
