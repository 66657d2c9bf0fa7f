"""What we need of matplotlib's private parts."""

import sys
from typing import Any


def open_figures() -> list[Any]:
    """Return the managers of pyplot's open figures. Its public API would make each figure the current one.

    `%memory` reports what they keep alive.
    """
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return list(helpers.Gcf.get_all_fig_managers()) if helpers else []
