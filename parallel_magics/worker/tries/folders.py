"""Tells whether an item's result may depend on whether a folder exists.

Most code asks that only in order to make the folder, and then it does not matter which item comes first.
"""

import ast
import functools
import linecache
from contextlib import suppress
from types import CodeType, FrameType

from parallel_magics.transfer.origin import is_library_file

_ASKING_FOR_CALLER = ("exists", "isdir", "is_dir", "stat")


def may_act_on_answer(caller: FrameType) -> bool:
    """Return whether this call of `os.stat` asks for the user's code, which may do more than make a missing folder."""
    while is_library_file(caller.f_code.co_filename):
        if caller.f_code.co_name not in _ASKING_FOR_CALLER or not caller.f_back:
            return False
        caller = caller.f_back
    return caller.f_lineno not in _lines_that_only_make(caller.f_code, caller.f_code.co_filename)


@functools.lru_cache(maxsize=64)
def _lines_that_only_make(code: CodeType, filename: str) -> set[int]:
    """Return the lines of the code's file that are like `if not exists(folder): makedirs(folder)`.

    `code` serves only as a key for the cache, so that a file is read again after its function has been edited.
    """
    found = set[int]()
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
            match node:
                case ast.If(ast.UnaryOp(ast.Not(), ast.Call()), [ast.Expr(ast.Call(function))], []):
                    if ast.unparse(function).endswith(("mkdir", "makedirs")):
                        found.add(node.lineno)
    return found
