"""The planner alone: from a cell's text and some variables to what runs where. Nothing is run."""

import ast
import contextlib
import cProfile
import os
import textwrap
from types import ModuleType

import pytest

from parallel_magics.errors import ParallelError, UnsafeLoop
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.facts import Facts, is_immutable
from parallel_magics.loops.analysis.iterable import reach_of
from parallel_magics.loops.analysis.usage import usage
from parallel_magics.loops.planning import mending, programs
from parallel_magics.loops.planning.choice import make_plan
from parallel_magics.loops.planning.forms import forms_in
from parallel_magics.loops.planning.sites import find_sites
from parallel_magics.options import LoopOptions, Options

VARIABLES = """
def slow(x): return x
def size(): return len(out)
items, out, table, total, best, lazy = [0, 1, 2], [], {}, 0, 0, (n for n in [1])
alias = out
"""


def sites_of(text):
    return list(find_sites(ast.parse(textwrap.dedent(text)).body))


def plan_of(*body, header="for x in items:", **options):
    namespace = {"__name__": "__main__"}
    exec(VARIABLES, namespace)
    [site] = sites_of("\n    ".join([header, *body]))
    reach = reach_of(iter(namespace["items"]), namespace)
    return make_plan(site.loop, Facts(namespace, {"x": 0}), LoopOptions(**options), reach)


def steps(plan):
    """Each ordered statement's line in the body, and the parts of it that workers evaluate."""
    return {step.lineno - 1: [ast.unparse(part) for part in step.subexpressions] for step in plan.steps}


SPLITS = {
    "nothing carried": (["y = slow(x)", "print(y)"], {}),
    "an append": (["out.append(slow(x))"], {1: ["slow(x)"]}),
    "a running total": (["y = slow(x)", "total += y"], {2: []}),
    "a store": (["table[x] = slow(x)"], {1: ["slow(x)"]}),
    "control that depends on a carried variable": (["y = slow(x)", "if y > best:", "    best = y"], {2: []}),
    "control that does not": (["if x % 2:", "    out.append(slow(x))"], {2: ["slow(x)"]}),
    "data that depends on one": (
        ["total = total + slow(x)", "y = slow(total)", "z = slow(x)"],
        {1: ["slow(x)"], 2: []},
    ),
    "an alias": (["out.append(x)", "y = slow(len(alias))"], {1: [], 2: []}),
    "a helper that reads one": (["out.append(slow(x))", "y = size()"], {1: ["slow(x)"], 2: []}),
    "what cannot be sent": (["y = slow(lazy)"], {1: []}),
    "a list of the iteration's own": (["row = []", "row.append(slow(x))"], {}),
    "a handler around an append": (["try: out.append(slow(x))", "except ValueError: pass"], {1: ["slow(x)"]}),
}


@pytest.mark.parametrize("name", SPLITS)
def test_the_split(name):
    body, expected = SPLITS[name]
    assert steps(plan_of(*body)) == expected


def test_each_step_names_the_variable_that_holds_it():
    plan = plan_of("total += x", "table[x] = x")
    assert [step.reason.variable for step in plan.steps] == ["total", "table"]


def test_only_a_variable_that_stays_in_the_worker_is_a_temporary():
    assert plan_of("y = slow(x)", "total += y", "z = total").temporaries == ["y"]


def test_the_iterations_own_slot_is_read_when_the_item_is_sent():
    plan = plan_of("table[x] = slow(table[x])")
    assert [ast.unparse(read.node) for read in plan.slots.reads] == ["table[x]"] and not plan.whole_item
    assert steps(plan) == {1: ["slow(_pm_unwrap(_pm_slot0))"]}


def test_ordered_and_private_overrule_the_analysis():
    assert steps(plan_of("y = slow(table)", ordered=("table",))) == {1: []}
    assert steps(plan_of("table[x] = slow(x)", job=Options(private=("table",)))) == {}


def test_a_body_that_changes_what_the_loop_reads_is_refused():
    with pytest.raises(UnsafeLoop, match="Line 2 changes `items`"):
        plan_of("items.append(x)")


def test_programs_are_equal_wherever_they_stand_and_differ_with_the_workers_side():
    def program(*body):
        return programs.without_line_numbers(programs.worker_code(plan_of(*body), "<cell>"))

    first = program("out.append([slow(k) for k in range(x)])")
    assert first == program("# mended", "alias.append([slow(k) for k in range(x)])")
    assert first != program("out.append([slow(k + 1) for k in range(x)])")


@pytest.mark.parametrize(
    ("earlier", "number", "mended", "found"),
    [
        ("for x in a: f(x)", 0, "for y in tqdm( a, desc='b' ): g(y)", 0),
        ("for x in a: 1\nfor x in b: 2", 1, "for x in b: 3", 0),
        ("for x in a: 1", 0, "r = [x for x in a]\nfor x in b: 2\nif c:\n  for x in a: 3", 2),
        ("for x in a: 1\nfor x in a: 2", 1, "for x in b: 0\nfor x in a: 1\nfor x in a: 3", 2),
    ],
)
def test_a_mended_cells_loop_is_found_by_what_it_reads(earlier, number, mended, found):
    assert mending.counterpart(sites_of(earlier), number, sites_of(mended)) == found


@pytest.mark.parametrize(
    ("mended", "words"),
    [
        ("for x in a[:5]: 1", "over `a`, and this cell has no such loop"),
        ("r = [x for x in a]", "has no such loop"),
        ("for x in a: 1\nfor x in a: 2", "has 2 such"),
        ("for x in a: b[x] = 1", "which fills `out`. This one fills `b`"),
    ],
)
def test_another_loop_is_not_taken_for_it(mended, words):
    with pytest.raises(ParallelError, match=words):
        mending.counterpart(sites_of("for x in a: t = []; t.append(x); out.append(t)"), 0, sites_of(mended))


def test_a_copy_of_syntax_does_not_follow_the_parents_that_a_traceback_leaves(monkeypatch):
    tree = ast.parse("a = b + 1")
    monkeypatch.setattr(tree.body[0].value.left.ctx, "parent", (each for each in ()), raising=False)
    made = copied(tree)
    assert ast.dump(made, include_attributes=True) == ast.dump(tree, include_attributes=True)
    assert made.body[0].value.left is not tree.body[0].value.left


def nested(header, depth, innermost):
    return [*("    " * n + header.format(n) for n in range(depth)), "    " * depth + innermost]


def calls_made(function):
    """How many calls it makes, which stands for its time."""
    profile = cProfile.Profile()
    profile.runcall(function)
    return sum(entry.callcount for entry in profile.getstats())


LONG_BODIES = {
    "ordered lines": lambda n: [f"out.append(slow(x + {k}))" for k in range(n)],
    "temporaries": lambda n: ["v0 = total", *(f"v{k + 1} = slow(v{k})" for k in range(n)), f"total = v{n}"],
    "branches": lambda n: [f"if x > {k}: out.append(slow(x))" for k in range(n)],
    "files": lambda n: [f"open('log{k}', 'w').write(slow(x))" for k in range(n)],
    "a sum": lambda n: ["total = total" + " + slow(x)" * n],
}


@pytest.mark.parametrize("name", LONG_BODIES)
def test_twice_the_body_takes_twice_the_work(name):
    _, short, long = (calls_made(lambda n=n: plan_of(*LONG_BODIES[name](n))) for n in (1, 100, 200))
    assert long < 2.2 * short


@pytest.mark.parametrize("innermost", ["total += slow(x)", "total += 1; out.append(slow(total))"])
def test_the_work_does_not_double_with_each_level_of_nesting(innermost):
    _, shallow, deep = (
        calls_made(lambda n=n: plan_of(*nested("for j{} in range(x):", n, innermost))) for n in (1, 4, 8)
    )
    assert deep < 8 * shallow


def test_a_long_sum_is_planned_and_searched_for_repeated_work():
    line = "total = total" + " + slow(x)" * 400
    assert steps(plan_of(line)) == {1: ["slow(x)"] * 400}
    assert len(forms_in(ast.parse(f"{line} + sum(k for k in items)").body)) == 1


def test_blocks_that_python_could_not_compile_with_ours_keep_the_loop_in_the_kernel():
    def compiles(depth):  # the limit differs by Python's version
        with contextlib.suppress(SyntaxError):
            return compile("\n".join(nested("for j{} in x:", depth, "pass")), "", "exec")

    deepest = max(filter(compiles, range(1, 60)))
    with pytest.raises(UnsafeLoop, match="inside too many blocks"):
        plan_of(*nested("for j{} in range(x):", deepest - 1, "y = slow(x)"))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("import a.b, c.d as e", "ae"),
        ("from a import b", "b"),
        ("def f(a): b = a", "f"),
        ("class C: a = 1", "C"),
        ("match s:\n  case [a, *b] | {1: a, **b}: pass", "ab"),
        ("try: pass\nexcept E as e: pass", "e"),
        ("a = [(b := c) for c in s]", "ab"),
    ],
)
def test_what_a_statement_binds(text, names):
    assert usage(*ast.parse(text).body).binds == set(names)


def test_an_effect_belongs_to_what_is_called_and_not_to_its_name():
    assert Effect.WRITES_SECOND in calls.of_method(os, "rename") & calls.of_function(os.rename, "move_it")
    assert not calls.of_method(pytest.importorskip("pandas").DataFrame(), "rename")
    assert not calls.of_name("rename") and not calls.of_name("delete")
    requests = ModuleType("requests")
    assert calls.of_method(requests, "delete") == calls.of_method(requests, "post") == Effect.WRITES_ELSEWHERE


def test_a_function_with_nonlocal_assigns_only_the_variables_that_it_does_not_hold():
    found = usage(*ast.parse("def f(a):\n  def g():\n    nonlocal a, b\n    a = b = c").body)
    assert (found.later, found.binds_later) == ({"b", "c"}, {"b"})


def test_a_value_is_known_to_be_mutable_without_being_read():
    class Unread:
        def __reduce_ex__(self, protocol):
            reads.append(self)

    reads = []
    assert is_immutable((1, frozenset({"a", (2.0, None)})))
    assert not is_immutable((1, ([],))) and not is_immutable((Unread(),)) and not reads


def test_a_step_needs_no_snapshot_if_the_list_that_it_runs_through_is_complete():
    assert not plan_of("for y in [slow(x) for _ in items]:", "    out.append(y)").careful
    assert plan_of("for y in slow(x):", "    out.append(y)").careful
