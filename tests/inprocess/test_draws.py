"""A seeded loop gets the serial numbers, and leaves its generator as Python would."""

import pytest

from parallel_magics.transfer import generators
from tests.support.serial import compare

SEEDS = """
import random, numpy as np
random.seed(1), np.random.seed(2)
dice, rng, legacy = random.Random(3), np.random.default_rng(4), np.random.RandomState(5)
"""
AFTERWARDS = "out, random.random(), np.random.rand(), dice.random(), rng.random(), legacy.rand()"
LOOP = "out = [step(n) for n in range(40)]"
FORESEEN = [
    "random.random()",
    "random.sample(range(60), 5)",
    "dice.gauss(0, 1)",
    "np.random.random(1000).sum()",
    "np.random.normal(size=3).sum()",
    "rng.normal(size=5).sum()",
    "rng.permutation(np.arange(9) * n).tolist()",
    "legacy.choice(100, 3).tolist()",
    "(random.random(), rng.integers(9))",
]
UNEVEN = [
    "[random.random() for _ in range(n % 3)]",
    "n == 25 and np.random.rand()",
    "rng.normal(size=5 + (n == 30)).sum()",
    "rng.spawn(1)[0].random()",
    "__import__('copy').deepcopy(dice).random() + dice.random()",
]


@pytest.fixture(autouse=True)
def no_seed_afterwards(notebook):
    yield
    notebook.run("import random, numpy as np\nrandom.seed()\nnp.random.seed(None)")


@pytest.mark.parametrize("draw", FORESEEN + UNEVEN)
def test_draws_inside_a_call(notebook, draw):
    in_kernel = compare(notebook, f"{SEEDS}def step(n): return work(n), {draw}", LOOP, AFTERWARDS)
    assert in_kernel < 20 or draw in UNEVEN


@pytest.mark.parametrize("seeding", ["random.seed(n); np.random.seed(n)", "dice.seed(n)"])
def test_a_sweep_that_seeds_each_run_is_shared_and_gets_no_message(notebook, seeding):
    draw = "dice.random()" if "dice" in seeding else "random.random(), np.random.rand(n % 4).sum()"
    setup = f"{SEEDS}def set_seed(n): {seeding}\ndef step(n): set_seed(n); return work(n), {draw}"
    assert compare(notebook, setup, LOOP, AFTERWARDS) < 20
    told = notebook.run("%%parallel -n 2\nout = [(step(n), work(n, 0.1)) for n in range(12)]")
    assert "serial" not in told.stderr and not any("serial" in str(each) for each in told.displays)


def test_a_seeding_counts_although_it_leaves_the_workers_generator_as_it_was(notebook):
    setup = f"{SEEDS}def set_seed(): np.random.seed(5)\ndef train(best): return best + np.random.rand()\nset_seed()"
    cell = (
        "out, best = [], 0\nfor n in range(8):\n    set_seed()\n    work(n)\n    best = train(best)\n    out += [best]"
    )
    compare(notebook, setup, cell, AFTERWARDS)


def test_a_seeding_that_the_item_undoes_leaves_the_kernels_generator_alone(notebook):
    setup = f"""{SEEDS}def train(best): return best + np.random.rand()
def fixed(n): state = np.random.get_state(); np.random.seed(n); work(n); np.random.set_state(state)"""
    compare(
        notebook, setup, "best = 0\nfor n in range(8):\n    fixed(n)\n    best = train(best)\nout = best", AFTERWARDS
    )


def test_the_same_seeding_before_and_after_an_ordered_draw_counts_both_times(notebook):
    setup = f"{SEEDS}def reset(n): np.random.seed(n); work(n)\ndef train(best): return best + np.random.rand()"
    cell = "out = 0\nfor n in range(8):\n    reset(n)\n    out = train(out)\n    reset(n)"
    compare(notebook, setup, cell, AFTERWARDS)


def test_a_seeding_stays_with_the_draws_of_an_ordered_statement(notebook):
    setup = f"{SEEDS}def set_seed(n): np.random.seed(n)\ndef train(best): return max(best, np.random.rand())"
    cell = (
        "out, best = [], 0\nfor n in range(8):\n    set_seed(n)\n    work(n)\n    best = train(best)\n    out += [best]"
    )
    compare(notebook, setup, cell, AFTERWARDS)


@pytest.mark.parametrize(
    ("body", "raises"),
    [
        ("out.append(step(n))\n    if n == 21: break", None),
        ("out.append(step(n) / (n - 21))", "ZeroDivisionError"),
        ("out.append(step(n) + random.random())", None),
        ("out.append(step(n))\n    if len(out) % 2: out.append(step(n))", None),
    ],
)
def test_draws_in_calls_join_up_with_the_rest_of_the_body(notebook, body, raises):
    setup = f"{SEEDS}def step(n): return work(n) + random.random()"
    compare(notebook, setup, f"out = []\nfor n in range(40):\n    {body}", AFTERWARDS, raises=raises)


def test_a_comment_does_not_turn_the_seed_off(notebook):
    cell = "random.seed(4)\n# random.seed()\nout = [work(n) + random.random() for n in range(12)]"
    compare(notebook, SEEDS, cell, AFTERWARDS)


def test_a_loop_that_is_found_draws_the_serial_numbers_or_repeats_its_own(notebook):
    setup = f"{SEEDS}def step(n): return work(n), random.random()\ndef run(): return [step(n) for n in range(40)]"
    compare(notebook, setup, "out = run()", AFTERWARDS)
    assert notebook.parallel("run()", "--seed 1").value == notebook.parallel("run()", "--seed 1").value


@pytest.mark.parametrize(
    ("seed", "is_seeded"), [("", False), ("int(hashlib.md5(b'a').hexdigest(), 16)", True), ("uuid.uuid4().int", True)]
)
def test_code_that_makes_hashes_does_not_make_a_generator_seeded(notebook, monkeypatch, seed, is_seeded):
    setup = f"import hashlib, uuid, numpy as np\nhashlib.md5().hexdigest()\nrng = np.random.default_rng({seed})"
    # The user's code is searched for signs of seeding, and the other tests would count as such code.
    monkeypatch.setattr(generators, "_users_sources", lambda: iter([setup]))
    notebook.run(f"{setup}\ndef step(n): return rng.random(rng.integers(1, 9)).sum(), time.sleep(0.01), os.getpid()")
    notebook.parallel(LOOP)
    notebook.run(f"assert (out[-1][2] == os.getpid()) is {is_seeded} and len({{each[0] for each in out}}) == 40")


@pytest.mark.parametrize(
    ("made", "call"),
    [
        ("def f(k): return k + roll()", "f(out)"),
        ("f = lambda k: k + roll()", "f(out)"),
        ("f = maker(n)", "f(out)"),
        ("die = Die()", "die.add(out)"),
    ],
)
def test_an_ordered_call_draws_in_turn_through_a_function_that_the_loop_makes(notebook, made, call):
    setup = f"""{SEEDS}def roll(): return random.random()
def maker(n): return lambda k: k + n * roll()
def again(n): random.seed(n); return work(n) + roll()
class Die:
    def add(self, k): return k + roll()"""
    cell = f"out = 0\nfor n in range(8):\n    {made}\n    out = {call}\n    last = again(n)"
    compare(notebook, setup, cell, AFTERWARDS)


@pytest.mark.parametrize("first", ["", "seed(n + 50)"])
@pytest.mark.parametrize(
    "names",
    [
        "np.random.get_state np.random.seed np.random.set_state np.random.rand",
        "random.getstate random.seed random.setstate random.random",
        "dice.getstate dice.seed dice.setstate dice.random",
    ],
)
def test_draws_after_a_seeding_that_is_undone_follow_those_before_it(notebook, names, first):
    save, seed, restore, draw = names.split()
    setup = f"""{SEEDS}def save(): return {save}()
def seed(n): {seed}(n)
def step(n):
    {first}
    state = save(); seed(n); inside = {draw}(); {restore}(state)
    return work(n), inside, {draw}()"""
    assert compare(notebook, setup, LOOP, AFTERWARDS) < 20 or not first
