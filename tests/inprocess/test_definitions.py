"""Notebook functions and classes reach the workers, and results belong to the notebook's own classes."""

import sys

import pytest

# Each defines `f`. Its results in workers must equal those in the kernel, with no warning.
DEFINITIONS = {
    "closures that share a cell": """
        def make(k):
            def get(): return k
            def loop(n): return get() if n == 0 else loop(n - 1)
            return loop
        f = make(5)
    """,
    "mutual recursion and a submodule": """
        import email.utils
        def ping(n): return email.utils.quote('"') if n <= 0 else pong(n - 1)
        def pong(n): return ping(n - 1)
        f = ping
    """,
    "super, class methods and properties": """
        STEP = 4
        class A:
            def go(self, x): return x + STEP
            @staticmethod
            def twice(x): return 2 * x
        class B(A):
            @property
            def size(self): return 7
            @classmethod
            def name(cls): return cls.__name__
            def go(self, x): return super().go(x), self.size, self.name(), self.twice(x)
        f = B().go
    """,
    "globals of a nested class body": """
        WIDTH = 3
        def f(x):
            class Inner:
                width = WIDTH
            return Inner.width * x
    """,
    "enums and flags": """
        import enum
        class Coin(enum.Enum):
            DIME = (10, "d")
            TEN = (10, "d")
            def __init__(self, cents, letter): self.cents = cents
        class Mode(enum.IntFlag):
            R = 1; W = 2
        class Word(enum.StrEnum):
            A = enum.auto()
        def f(x): return Coin.TEN, Coin((10, "d")).cents, Mode(x), Mode.R | Mode.W, Word("a"), list(Coin), str(Word.A)
    """,
    "dataclasses, generics and named tuples": """
        import collections, dataclasses, typing
        T = typing.TypeVar("T", bound=int)
        Id = typing.NewType("Id", int)
        @dataclasses.dataclass(frozen=True, slots=True)
        class Cell(typing.Generic[T]):
            value: T
            tags: list[Id] = dataclasses.field(default_factory=list)
            kind: typing.ClassVar[str] = "c"
        class Point(typing.NamedTuple):
            x: int
            y: "int" = 2
        Pair = collections.namedtuple("Pair", "a b")
        class Row(typing.TypedDict):
            n: int
        def f(x): return Cell(x), dataclasses.asdict(Cell(Id(x))), Point(x), Pair(x, 1)._replace(b=3), Row(n=x)
    """,
    "subclass hooks, metaclasses and abstract classes": """
        import abc
        class Meta(abc.ABCMeta):
            made = []
            def __new__(meta, name, bases, body, **keywords):
                meta.made.append(name)
                return super().__new__(meta, name, bases, body, **keywords)
        class Shape(metaclass=Meta):
            kinds = {}
            def __init_subclass__(cls, *, key): cls.kinds[key] = cls
            @abc.abstractmethod
            def area(self): ...
        class Square(Shape, key="sq"):
            def area(self): return 4
        Shape.register(int)
        def f(x): return Shape.kinds["sq"]().area(), list(Meta.made), isinstance(x, Shape), Shape.__abstractmethods__
    """,
    "subclasses found at run time": """
        class Plugin: pass
        class Only(Plugin): pass
        def f(x): return [cls.__name__ for cls in Plugin.__subclasses__()]
    """,
    "pydantic": """
        import pydantic
        LOW = 1
        class Inner(pydantic.BaseModel):
            n: int
        class Outer(pydantic.BaseModel):
            inner: Inner
            tags: list[str] = []
            @pydantic.field_validator("tags")
            @classmethod
            def tidy(cls, tags): return tags[LOW:]
        def f(x): return Outer(inner={"n": str(x)}, tags=["a", "b"])
    """,
    "a pydantic model that a function has made": """
        import pydantic, socket
        def make():
            link = make.link = socket.socket()
            class Row(pydantic.BaseModel):
                n: int
            return Row
        Row = make()
        def f(x): return Row(n=str(x))
    """,
    "caches, dispatch and wrappers": """
        import contextlib, functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def show(x): return "thing"
        @show.register
        def _(x: int): return "number"
        @contextlib.contextmanager
        def given(x): yield x
        class Lazy:
            @functools.cached_property
            def big(self): return fib(20)
            @functools.singledispatchmethod
            def kind(self, x): return "thing"
            @kind.register
            def _(self, x: int): return "number"
        lazy = Lazy()
        show(1)
        def f(x):
            with given(x) as y:
                return show(y), show("a"), lazy.big, lazy.kind(y)
    """,
    "locks": """
        import threading
        lock, again, event = threading.Lock(), threading.RLock(), threading.Event()
        def f(x):
            with lock, again, again:
                return event.is_set()
    """,
    "names inside strings": """
        import pandas as pd
        LIMIT, BONUS, formula = 1, 10, "BONUS + 1"
        frame = pd.DataFrame({"a": [1, 2, 3]})
        def f(x): return eval("BONUS * x"), len(frame.query("a > @LIMIT")), eval(formula)
    """,
    "an instance that its own class uses": """
        SALT = [3]
        class Key:
            def __init__(self, n): self.n = n
            def __hash__(self): return self.n + SALT[0]
            def __eq__(self, other): return self.n == other.n
            def known(self): return self in KNOWN
        Key.ZERO = Key(0)
        KNOWN = {Key(1), Key.ZERO}
        def f(x): return Key(x).known()
    """,
    "sentinels": """
        from typing import Any
        from inspect import Parameter
        MISSING = object()
        def f(x, default=MISSING): return default is MISSING, MISSING, Any, Parameter.empty, type(f), type({}.keys())
    """,
    "a fastai transform that has been called": """
        try: from fasttransform import Pipeline, Transform
        except ImportError: from fastcore.transform import Pipeline, Transform  # up to fastai 2.7
        class Double(Transform):
            def encodes(self, x: int): return 2 * x
            def encodes(self, x: str): return x.upper()
            def decodes(self, x: int): return x // 2
        pipe = Pipeline([Double(), lambda x: x])
        pipe(1)
        def f(x): return pipe(x), pipe("a"), pipe(0.5), pipe.decode(8)
    """,
    "a fitted estimator": """
        from sklearn.neighbors import KNeighborsClassifier
        model = KNeighborsClassifier(1).fit([[0], [3]], [0, 1])
        def f(x): return int(model.predict([[x]])[0])
    """,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_definition_gives_the_serial_answer(notebook, name):
    check_definition(notebook, DEFINITIONS[name])


def check_definition(notebook, source):
    notebook.run(source)
    output = notebook.run("got = pm.map(f, [1, 2, 3], workers=2)\nassert got == [f(1), f(2), f(3)], got")
    assert output.stderr == ""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in 3.12")
def test_type_parameters_and_aliases(notebook):
    notebook.run("""
        type Number = int | float
        class Box[T]:
            def twice[U](self, x: Number, other: U | None = None): return 2 * x
        assert pm.map(Box[int]().twice, [1]) == [2]
    """)


def test_returned_instances_use_the_notebooks_current_globals(notebook):
    notebook.run("""
        RATE = 2
        class Price:
            def __init__(self, n): self.n = n
            def total(self): return self.n * RATE
        method = Price.total
        [price], [adder] = pm.map(Price, [5]), pm.map(lambda n: lambda: n + RATE, [5])
        RATE = 3
        assert type(price) is Price and Price.total is method and (price.total(), adder()) == (15, 8)
    """)


def test_items_may_bring_their_own_classes_and_functions(notebook):
    notebook.run("""
        OFFSET = 100
        class Late:
            def __call__(self): return OFFSET + 1
        jobs = [lambda: 1, lambda: OFFSET, Late()]
        assert pm.map(lambda job: job(), jobs, chunk=1) == [1, 100, 101]
    """)


def test_unchanged_objects_come_back_as_the_originals(notebook):
    notebook.run("""
        table, rows = {"a": [1], "b": [2]}, [{"k": "a"}, {"k": "b"}]
        got = pm.map(lambda row: (row, table[row["k"]]), rows)
        assert got[1][0] is rows[1] and got[1][1] is table["b"]
    """)


def test_exceptions_keep_their_class_attributes_and_cause(notebook):
    notebook.run("""
        import json, socket
        class Rejected(KeyError):
            def __init__(self, row, *, why):
                super().__init__(f"{row}: {why}")
                self.row, self.link = row, socket.socket()
        def check(x):
            try: json.loads("{")
            except ValueError as error: raise Rejected(x, why="no") from error
        def caught(fn):
            try: pm.map(fn, [4])
            except BaseException as error: return error
        error = caught(check)
        assert type(error) is Rejected and error.args == ("4: no",) and error.row == 4
        assert type(error.__cause__) is json.JSONDecodeError and error.__cause__.pos == 1
        error = caught(lambda x: open("nowhere"))
        assert type(error) is FileNotFoundError and (error.errno, error.filename) == (2, "nowhere")
        assert type(caught(lambda x: next(iter([])))) is StopIteration
    """)


def test_per_worker_builds_once_until_redefined(notebook):
    notebook.run("""
        class Model:
            def __init__(self): self.pid = os.getpid()
        def load():
            with open("loads", "a") as loads: loads.write("x")
            return Model()
        model = pm.per_worker(load)
        def use(_): return isinstance(model(), Model), model()
        for _ in range(2):
            [(same_class, made)] = pm.map(use, [0], workers=1)
            assert same_class and type(made) is Model and made.pid != os.getpid()
        assert open("loads").read() == "x"
        model = pm.per_worker(lambda: 5)
        assert pm.map(lambda _: model(), [0], workers=1) == [5] == [model()]
    """)


INPUTS = {
    "a number": "SCALE = 7",
    "a helper": "def helper(): return SCALE + 2",
    "an entry of a dict": "config['extra'] = 2",
    "a file": "open('weight', 'w').write('+2')",
    "a variable of the environment": "os.environ['TEST_BONUS'] = '2'",
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_per_worker_object_is_made_again_when_what_it_reads_has_changed(notebook, name):
    helper = "def helper(): return SCALE + 0"
    job = "got = [*pm.map(lambda _: model(), range(3), workers=1), model()]"
    notebook.run(f"""
        SCALE, config, os.environ["TEST_BONUS"] = 5, {{"extra": 0}}, "0"
        open("weight", "w").write("0")
        {helper}
        def load():
            value = helper() + config["extra"] + int(open("weight").read()) + int(os.environ["TEST_BONUS"])
            return value, os.urandom(8)
        model = pm.per_worker(load)
    """)
    notebook.run(f"{job}\nfirst = got\n{helper}\n{job}\nassert got == first and got[0][0] == 5")
    notebook.run(INPUTS[name])
    assert notebook.run(f"{job}\nassert [value for value, _ in got] == [7] * 4 and len(set(got)) == 2").stderr == ""
