"""Whether work leaves anything behind outside the process."""

from types import FunctionType

from parallel_magics.loops.analysis import calls
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.origin import code_of


def leaves_traces(code: Callees) -> bool:
    """Whether an item may write a file or a row, so that a second run of it would find what the first has left."""
    writes = calls.WRITES_FILE | calls.WRITES_RECEIVER | calls.CHANGES_WORLD
    modes = code.strings.union(*map(strings_of, code.functions)) if code.words & calls.OPENS_FILE else set()
    return bool(code.words & writes or modes & (calls.WRITING_MODES | calls.APPENDING_MODES))


def strings_of(function: FunctionType) -> set[str]:
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return {each for each in (*code_of(function).co_consts, *defaults) if type(each) is str}
