"""Unusual but valid code, which gives in parallel what it gives in plain Python."""

import sys

import pytest

from tests.support.serial import compare

# Each has its setup, and a cell that assigns `out`.
CASES = {
    "os.open with a mode": (
        "def make(n): os.close(os.open(f'{work(n)}-{n}', os.O_WRONLY | os.O_CREAT, mode=0o600))",
        "out = [make(n) for n in range(6)]",
    ),
    "a folder whose name ends in -packages": (
        "os.mkdir('npm-packages')\ndef log(n):\n    work(n)\n"
        "    with open('npm-packages/log', 'a') as f: f.write(str(n))",
        "out = [log(n) for n in range(8)]",
    ),
    "a cache that has an equal key of another type": (
        "import functools\n@functools.cache\ndef double(x): return 2 * x\ndouble(1.0)",
        "out = [(work(n), double(1)) for n in range(6)]",
    ),
    "an error with one slot": (
        "class Coded(Exception): __slots__ = 'code'\n"
        "def make(n):\n    (error := Coded()).code = work(n)\n    return error",
        "out = [make(n) for n in range(6)]\nout = [each.code for each in out]",
    ),
    "a lazy function that is called concat": (
        "def concat(some): return (x for each in some for x in each)\n"
        "def parts():\n    for n in range(9): print(n); yield [n]",
        "out = next(concat(parts()))",
    ),
    "a dict from one pair that is reused": (
        "def pairs():\n    pair = [0, 0]\n    for n in range(9):\n        pair[:] = n, work(n)\n        yield pair",
        "out = dict(pairs())",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_the_serial_one(notebook, name):
    compare(notebook, *CASES[name], "out")


@pytest.mark.parametrize(
    "generator",
    [
        "def walk():\n    for n in range(12): yield n",
        "def walk():\n    todo = list(range(12))\n    while todo: yield (n := todo[0]); todo.remove(todo[0])",
    ],
)
def test_a_generator_is_not_judged_by_a_name_alone(notebook, generator):
    assert compare(notebook, generator, "out = []\nfor n in walk():\n    out.append(work(n))", "out") < 6


def test_a_hash_sign_inside_an_option_is_no_comment(notebook, tmp_path):
    notebook.parallel("out = [abs(n) for n in range(3)]", "--keep run#2  # but this isn't an option")
    assert (tmp_path / "run#2").is_dir() and not (tmp_path / "run").exists()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters are new in Python 3.12")
def test_a_generic_function_can_be_explained(notebook):
    cell = "def same[T](x: T) -> T: return x\nout = [same(n) for n in range(3)]"
    assert "worker" in notebook.parallel(cell, "--explain").stdout
