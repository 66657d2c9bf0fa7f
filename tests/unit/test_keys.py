"""Equal values have equal digests in every process, and any change to a value changes its digest."""

import ast
import os
import random
import re
import subprocess
import sys
import textwrap

import pytest

from parallel_magics.jobs.store import syntax
from parallel_magics.jobs.store.versions import Version
from parallel_magics.transfer import generators
from parallel_magics.transfer.names import names_in

PRELUDE = """
import collections, dataclasses, datetime, decimal, enum, fractions, functools, pathlib, re, threading, types
import numpy as np, pandas as pd
@dataclasses.dataclass
class Box:
    held: object
class Slots:
    __slots__ = ("held",)
    def __init__(self, held): self.held = held
Pair = collections.namedtuple("Pair", "a b")
def closing(held): return lambda: held
def holding(held):
    class Local:
        value = held
    return Local
def cyclic(held):
    made = [held]
    made.append(made)
    return made
"""
# Each has a whole number in one place.
LEAVES = [
    *("{}", "{}.5", "'word {}'", "b'{}'", "10 ** 5000 + {}", "range({})", "{}j", "bytearray([{}])"),
    *("decimal.Decimal({})", "fractions.Fraction({}, 1001)", "datetime.timedelta({})", "pathlib.PurePath('a/{}')"),
    *("re.compile('a{}')", "np.float32({})", "np.arange(6).reshape(2, 3).T + {}", "np.array(['a', {}], object)"),
    *("np.ma.array([1, {}], mask=[1, 0])", "np.array([(1, {})], np.dtype('u1,i8', align=True))"),
    *("np.datetime64({}, 'D')", "np.random.default_rng({})", "enum.Enum('E', dict(A={})).A"),
    *("pd.DataFrame(dict(a=[1, {}], b=['x', None]))", "pd.Series([1], index=[{}])", "pd.Series([1], name={})"),
    *("pd.Series(['a{}', 'b'], dtype='category')", "pd.Series([None, {}], dtype='Int64')", "pd.Timestamp({})"),
    *("pd.date_range('2020', periods=1 + {}, tz='UTC')", "pd.MultiIndex.from_tuples([('a', {})])"),
    *("{{'ash', 'elm', 'oak', 'yew', {}}}", "frozenset([('a', 'b'), ('c', {}), frozenset('xyz')])"),
]
WRAPPERS = [
    *("[{}, {}]", "({}, {})", "dict(a={}, b={})", "collections.OrderedDict(a={}, b={})", "Pair({}, {})"),
    *("collections.deque([{}, {}])", "collections.defaultdict(list, a={}, b={})", "Box([{}, {}])", "Slots(({}, {}))"),
    *("types.SimpleNamespace(a={}, b={}, lock=threading.Lock())", "functools.partial(max, {}, key={})"),
    *("closing([{}, {}])", "holding([{}, {}])", "cyclic([{}, {}])", "{{Slots({}), Slots({})}}"),
]
PRINTING = """
from parallel_magics.jobs.store.versions import Version
for text in TEXTS: print(Version(eval(text), globals()).complete().hex())
"""


def template(chance, depth):
    """With `@` for each number."""
    if not depth or chance.random() < 0.2:
        return chance.choice(LEAVES).format("@")
    return chance.choice(WRAPPERS).format(template(chance, depth - 1), template(chance, depth - 1))


def filled(text, changed=None):
    first, *rest = text.split("@")
    return first + "".join(f"{n + 100 * (n == changed)}{each}" for n, each in enumerate(rest))


def test_equal_values_agree_across_processes_and_each_part_counts(tmp_path):
    chance = random.Random(15)
    templates = [*(leaf.format("@") for leaf in LEAVES), *(template(chance, 3) for _ in range(60))]
    texts = list(dict.fromkeys(filled(each, n) for each in templates for n in (None, *range(each.count("@")))))
    (script := tmp_path / "digests.py").write_text(f"{PRELUDE}\nTEXTS = {texts!r}\n{PRINTING}")
    runs = [
        subprocess.Popen([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE)
        for seed in "12"
    ]
    first, second = (dict(zip(texts, run.communicate(timeout=120)[0].split(), strict=True)) for run in runs)
    assert [text for text in texts if first[text] != second[text]] == []
    assert len(set(first.values())) == len(texts) > 300


def digest_of(tmp_path, code):
    """Of the `root` that this code defines."""
    (file := tmp_path / f"cell{len(os.listdir(tmp_path))}.py").write_text(PRELUDE + textwrap.dedent(code))
    namespace = {"__name__": "__main__"}
    exec(compile(file.read_text(), str(file), "exec", dont_inherit=True), namespace)
    return Version(namespace["root"], namespace).complete()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("a = [1]; root = [a, a]", "root = [[1], [1]]"),
        ("root = np.arange(6).reshape(2, 3)", "root = np.asfortranarray(np.arange(6).reshape(2, 3))"),
        ("root = pd.DataFrame(dict(a=[1], b=[2]))", "root = pd.DataFrame(dict(a=[1])); root['b'] = 2; root.sum()"),
        ("root = types.SimpleNamespace(a=1, b=2)", "root = types.SimpleNamespace(b=2, a=1)"),
        ("root = np.random.default_rng()", "root = np.random.default_rng()"),
        ("def root(n): return 'a' * n", 'unused = 1\ndef root(\n  n,\n):  # why\n\n\treturn ("a"\n * n)'),
        ("other, root = lambda n: n, lambda n: -n", "root, other = lambda n: -n, lambda n: 0"),
        ("root = functools.cache(lambda n: n); root(1)", "root = functools.cache(lambda n: n)"),
    ],
)
def test_what_does_not_count(tmp_path, monkeypatch, one, other):
    # The user's code is searched for signs of seeding, and the other tests' files would count as such code.
    monkeypatch.setattr(generators, "_users_sources", lambda: iter([PRELUDE, one, other]))
    assert digest_of(tmp_path, one) == digest_of(tmp_path, other)


@pytest.mark.parametrize(
    "code",
    [
        "K = @\ndef inner(): return K\ndef root(): return [inner() for _ in 'a']",
        "def root(k=@): pass",
        "K = @\ndef root(*, k=K): pass",
        "def root(): return root.k\nroot.k = @",
        "K = @\nclass Base:\n  @property\n  def k(self): return K\nclass Child(Base): pass\nroot = Child()",
        "K = @\nclass A:\n  @functools.cached_property\n  def k(self): return K\nroot = A",
        "K = @\nclass A:\n  @staticmethod\n  def k(): return K\nroot = A().k",
        "K = @\n@dataclasses.dataclass\nclass root:\n  k: list = dataclasses.field(default_factory=lambda: [K])",
        "K = @\n@functools.lru_cache\ndef root(): return K",
        "K = @\nroot = np.vectorize(lambda n: n + K)",
        "K = @\n@functools.singledispatch\ndef root(n): pass\n@root.register\ndef _(n: int): return K",
        "K = @\ndef root(frame): return frame.query('a > ' '\\x40K')",
        "K = @\nimport parallel_magics as pm\nroot = pm.per_worker(lambda: K)",
        "root = eval('lambda: @')",
        "other, root = lambda: 0, lambda: lambda: @",
        "root = (np.mean, np.ma.mean, np.linalg.norm)[@]",
        "root = (np.sin, np.cos, abs)[@]",
        "import hashlib\nroot = np.random.default_rng(int(hashlib.sha256(b'@').hexdigest(), 16))",
        "root = (1, 1.0, True)[@]",
        "root = (0.0, -0.0, '0.0')[@]",
        "root = ([], (), {})[@]",
        "root = (dict(a=1, b=1), dict(b=1, a=1), dict(a=1))[@]",
        "root = np.zeros(8, 'u1').view(('i8', 'f8', 'u1')[@])",
    ],
)
def test_what_counts(tmp_path, code):
    assert len({digest_of(tmp_path, re.sub(r"@(?![a-z])", n, code)) for n in "012"}) == 3


def test_a_wrapper_that_is_an_object_counts_with_its_options_and_not_with_what_it_has_compiled():
    numba = pytest.importorskip("numba")

    def settings_of(wrapper):
        (version := Version(wrapper, {})).complete()
        return version.of_wrappers()

    plain, fast = (numba.njit(fastmath=choice)(lambda x: x + 1) for choice in (False, True))
    before = settings_of(plain)
    plain(1)
    assert settings_of(plain) == before != settings_of(fast)


def test_a_long_chain_needs_no_recursion():
    chain = None
    for n in range(20_000):
        chain = [n, chain]
    assert Version(chain, {}).complete() != Version(chain[1], {}).complete()


def test_syntax_is_written_as_the_format_says():
    assert (
        syntax.dump(ast.parse("f(x, 10)").body) == "[1] Expr(value) Call(func,args) Name(id) 'f' [2] Name(id) 'x' 0xa"
    )


def parts_of_loop(source, namespace, own=None, local=()):
    code, version = compile(source, "<loop>", "exec"), Version("the loop", namespace, local, own)
    version.add_code(code, names_in(code))
    version.complete()
    return version.parts


def test_a_loops_own_variables_count_as_if_they_stood_in_the_namespace():
    own = {"step": 2, "rows": [[1], [2]], "total": 5, "unused": 0}
    parts = parts_of_loop("total + rows[step] + rate", {"rate": 0.5}, own, local={"total"})
    assert parts == parts_of_loop("total + rows[step] + rate", {"rate": 0.5, **own}, local={"total"})
    assert parts.keys() == {"", "step", "rows", "rate"}


@pytest.mark.parametrize("local", [(), ("x",)])
def test_a_helper_reads_the_notebooks_variable_although_the_loop_has_one_of_that_name(local):
    def parts(notebooks, loops):
        namespace = {"__name__": "__main__", "x": notebooks}
        exec("def helper(): return x", namespace)
        return parts_of_loop("helper() + x", namespace, {"x": loops}, local)

    assert parts(1, 1) != parts(2, 1)
    assert (parts(1, 1) == parts(1, 2)) == bool(local)
