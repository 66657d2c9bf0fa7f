"""No module of the package imports itself by way of others, even inside a function or under `TYPE_CHECKING`."""

import ast
import graphlib
from pathlib import Path

import parallel_magics

PACKAGE = Path(parallel_magics.__file__).parent
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import, which this test cannot follow"
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_imports_form_no_circle():
    graph = {name: FILES.keys() & set(imported_by(file)) for name, file in FILES.items()}
    assert "parallel_magics.jobs.run" in graph["parallel_magics.jobs.job"]
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the modules of a circle
