"""The planner alone, with no process: each plan's items run in a shuffled order, on copies of the variables."""

import ast
import copy
import functools
import os
import random
from collections import deque
from types import FunctionType

from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.loops.planning import programs
from parallel_magics.loops.planning.choice import make_plan
from parallel_magics.loops.runtime import finals
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.worker.history import Mark
from parallel_magics.loops.worker.task import HELPERS, unwrap
from parallel_magics.options import LoopOptions, Options
from tests.inprocess.test_generated_loops import indented

SETUP = """
def slow(v): return (v * 7 + 3) % 11
def count_kept(): return len(out)
total, best, a, b, tmp = 0, -1, 100, 200, [9]
out, table, seen, constants = [], {}, set(), [5, 6, 7]
alias = out
"""
ITEMS = list(enumerate([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]))
ATOMS = ["x", "i", "a", "b", "total", "best", "len(tmp)", "len(alias)", "count_kept()", "constants[i % 3]", "len(seen)"]
STATEMENTS = """
a = {}
b = slow({})
a += {}
a, b = b, {}
x = {} % 5
total += slow({})
best = max(best, {})
out.append(slow({}))
alias.extend(slow(k) + {} for k in range(2))
table[x] = {}
seen.add({})
tmp = [{}]
b = {}; del b; b = i
if {} % 3 == 0: continue
if {} == 5: break
""".strip().splitlines()
BLOCKS = [
    "if {} % 2:\n{}",
    "for j in range({} % 3):\n{}",
    "left{2} = {0} % 3\nwhile (left{2} := left{2} - 1) >= 0:\n{1}",
]
BLOCKS += ["try:\n    b = 6 // ({} % 2)\nexcept ZeroDivisionError:\n{}"]


def value(dice):
    one, other = dice.choices(ATOMS, k=2)
    return dice.choice([one, f"slow({one})", f"({one} + {other})", f"({one} if x % 2 else slow({other}))"])


def block(dice, depth):
    def statement():
        if depth and dice.random() < 0.3:
            return dice.choice(BLOCKS).format(value(dice), block(dice, depth - 1), depth)
        return dice.choice(STATEMENTS).format(value(dice))

    return indented([statement() for _ in range(dice.randint(1, 3))])


def fresh():
    exec(SETUP, namespace := {"__name__": "__main__", "ITEMS": ITEMS})
    return namespace


def shown(namespace):
    return {name: repr(each) for name, each in namespace.items() if name[0] != "_" and not callable(each)}


def tried(program, worker, index):
    """The record of one iteration. Each step is copied, as it would be to cross."""
    record = []

    def send(step):
        record.extend(copy.deepcopy(step))

    helpers = *HELPERS, worker.get, bool, str, enumerate, len
    FunctionType(program.worker, worker)([ITEMS[index]], index, [0], record, send, None, bool, *helpers)
    return record


def run_shuffled(source, dice):
    """Returns the variables, or None if the plan needs more of the driver than steps that are played in order."""
    [loop], kernel = ast.parse(source).body, fresh()
    facts = Facts(kernel, dict(zip("ix", ITEMS[0], strict=True)), programs.plain_code(loop, ""))
    plan = make_plan(loop, facts, LoopOptions(Options()), Reach(), with_prologue=False)
    if not plan.whole_item or plan.stand_ins:
        return None
    plan.handed_over, plan.temporaries = sorted({*plan.handed_over, *plan.temporaries}), []
    program, workers = Program(plan, facts, "", (), is_kept=False), [fresh(), fresh()]
    for worker in workers:
        for name in plan.carried.keys() | plan.bound:
            worker.pop(name, None)
    records = {n: tried(program, dice.choice(workers), n) for n in dice.sample(range(len(ITEMS)), len(ITEMS))}
    record = deque(each for index in sorted(records) for each in records[index])
    bind = functools.partial(finals.bind, kernel)
    FunctionType(program.kernel(list), kernel)(ITEMS, record.popleft, record.popleft, bind, unwrap, Mark.UNSET)
    return kernel, plan.work


def test_items_in_any_order_and_on_copies_leave_what_plain_exec_leaves():
    dice = random.Random(int(os.environ.get("GENERATED_SEED", 2026)))
    count, shared = int(os.environ.get("GENERATED_PLANS", 1000)), 0
    for _ in range(count):
        source = f"for i, x in ITEMS:\n{block(dice, 2)}"
        exec(source, expected := fresh())
        if found := run_shuffled(source, dice):
            assert shown(found[0]) == shown(expected), source
            shared += bool(found[1])
    assert shared > count / 3
