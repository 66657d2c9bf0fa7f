"""Found places, own entries and dataframes from a small grammar leave what plain `exec` leaves, on real workers."""

from unittest import mock

from hypothesis import strategies as st

from parallel_magics.loops.candidates.candidate import CandidateLoop
from parallel_magics.loops.candidates.warm_up import WarmUp
from tests.inprocess.test_generated_loops import (
    HEADER,
    bodies,
    generated,
    in_parallel,
    indented,
    no_search_for_patches,  # noqa: F401
    outcome,
    same_examples,  # noqa: F401
)


def searching(source, namespace, chunk, after):
    """Each place goes to the workers after so many items, however cheap they are."""
    with (
        mock.patch.object(WarmUp, "is_worth_a_job", lambda trial, *_: trial.done >= after),
        mock.patch.object(CandidateLoop, "has_workers", return_value=True),
    ):
        in_parallel(source, namespace, chunk)


def compare(source, run):
    try:
        expected = outcome(lambda namespace: exec(source, namespace))
    except SyntaxError:
        return
    assert outcome(run) == expected, source


ELEMENTS = ["slow(k)", "picky(k + 1)", "slow(k) + len(out)", "state.bump(k)", "print(k) or k", "slow(k + a)"]
ELEMENTS += ["grow(tmp) or k", "sum(slow(j) for j in range(k))", "boxes[k % 7].bump(1)", "slow(k) + len(alias)"]
FORMS = """
total += sum({0} for k in {1})
out.extend({0} for k in {1} if k % 3)
out.append(sorted([{0} for k in {1}]))
table.update({{k: {0} for k in {1}}})
seen = seen | {{{0} for k in {1}}}
rows.append([*map(lambda k: {0}, {1})])
out.append(max(map(lambda k, j: {0} + j, {1}, numbers)))
table.update(dict(zip("abcdefghi", ({0} for k in {1}))))
table.update(dict(zip("ab", ({0} for k in {1}))))
a, *_ = ({0} for k in {1})
out.append(next({0} for k in {1}))
out.append(any({0} > 5 for k in {1}))
out.append(np.array([{0} + j for j in range(2) for k in {1}]).tolist())
out.append(",".join(str({0}) for k in {1}))
out.append(pd.Series(list({1})).apply(lambda k: {0}).to_dict())
out.append(pd.DataFrame({{"k": list({1}), "s": "x"}}).apply(lambda row: (lambda k: {0})(row.k), axis=1).tolist())
out.append(pd.Series(list({1})).groupby(lambda n: n // 2).agg(lambda s: (lambda k: {0})(int(s.sum()))).to_dict())
out.append(pd.Series(list({1})).groupby(lambda n: n // 2).transform(lambda s: s + (lambda k: {0})(len(s))).tolist())
""".strip().splitlines()
sources = st.sampled_from(["range(6)", "numbers", "iter(numbers)"])
forms = st.builds(str.format, st.sampled_from(FORMS), st.sampled_from(ELEMENTS), sources)
AROUND = [
    "if True:\n{}",
    "while count < 2:\n    count += 1\n{}",
    "def run(a):\n    global total, seen\n{}\n    return a\nb = run(3)",
    "class Runner:\n  def go(self, a):\n    global total, seen\n{}\n    return a\nb = (lambda: Runner().go(3))()",
]


@generated(0.5, st.sampled_from(AROUND), st.integers(0, 2), bodies=st.lists(forms, min_size=1, max_size=2))
def test_generated_forms_equal_plain_exec(lines, chunk, around, after):
    source = "import pandas as pd\n" + around.format(indented(lines))
    compare(source, lambda namespace: searching(source, namespace, chunk, after))


LOOPS = [
    HEADER,
    "i = -1\n    while (i := i + 1) < 7:\n        x, box = numbers[i], boxes[i]",
    HEADER + "\n        if slow(x) == 5: return 'early', total",
]


ENDINGS = ["", "", "\n    else: best = 'else'", "\n        if slow(x) > 3: break\n    else: return 'else', total"]


@generated(
    0.5,
    st.sampled_from(LOOPS),
    st.integers(0, 2),
    st.sampled_from(ENDINGS),
    bodies=bodies.filter(lambda body: "doubled" not in body),
)
def test_generated_loop_in_a_function_equals_plain_exec(body, chunk, header, after, ending):
    start, end = "def run(total, best, a):\n    b, tmp = 2, [8]", "return total, best, a, b, tmp, i, x"
    source = f"{start}\n    {header}\n{indented([body])}{ending}\n    {end}\nanswer = run(1, 2, 3)"
    compare(source, lambda namespace: searching(source, namespace, chunk, after))


ENTRY_LINES = """
table[{0}] = []
table[{0}] = [slow(x)]
table[{0}].append(slow(i))
table[{0}] += [slow(len(table[{0}]))]
table[{0}] = table[{0}] + [slow(x)]
out.append(slow(sum(table[{0}])))
for j in range(3): table[{0}].append(slow(j + len(table[{0}])))
if slow(len(table[{0}])) % 2: continue
rows.append(table[{0}])
grow(table[{0}])
total += slow(len(table))
x = slow(x) % 2
""".strip().splitlines()
entry_lines = st.builds(str.format, st.sampled_from(ENTRY_LINES), st.sampled_from(["x", "x", "x", "x", "i", "1"]))


@generated(0.4, bodies=st.lists(entry_lines, min_size=1, max_size=4).map(indented))
def test_generated_loop_with_its_own_entry_equals_plain_exec(body, chunk):
    source = f"table = {{n: [] for n in range(10)}}\n{HEADER}\n    table[x] = [i]\n{body}"
    compare(source, lambda namespace: in_parallel(source, namespace, chunk))


FRAME = """
import pandas as pd
frame = pd.DataFrame({"shop": list("abcabc"), "sold": range(6), "c1": 1.5})
features = ["sold", "c1"]
def work(column): return column * 2 + column.sum()
"""
FRAME_LOOPS = [
    "for k, shop in enumerate(frame.shop.unique()):\n    mask = frame.shop == shop",
    "for k, (shop, group) in enumerate(frame.groupby('shop')):\n    mask = group.index",
]
READ = ["frame['sold']", "frame.sold", "frame.loc[mask, 'sold']", "frame.loc[mask, features].sum(axis=1)", "frame.c1"]
READ += ["frame[frame.shop == shop].sum(axis=1, numeric_only=True)", "frame.loc[frame.sold > k, 'c1']"]
WRITTEN = ["frame['new']", "frame[f'times{k}']", "frame[f'c{k}']", "frame.loc[mask, 'new']", "frame['c1']", "a"]
WRITTEN += ["frame.loc[mask, 'c' + str(k)]", "frame[['x', 'y', 'sold'][k]]"]
frame_lines = st.builds("{} = work({}) * 1.0".format, st.sampled_from(WRITTEN), st.sampled_from(READ))
new_row = st.sampled_from(["", "", "frame.loc[k + 5, 'new'] = work(frame.sold).sum()"])
frame_bodies = st.builds(
    lambda lines, last: indented([*lines, last]), st.lists(frame_lines, min_size=1, max_size=3), new_row
)


@generated(0.4, st.sampled_from(FRAME_LOOPS), bodies=frame_bodies)
def test_generated_loop_over_a_frame_equals_plain_exec(body, chunk, header):
    source = f"{FRAME}{header}\n{body}"
    compare(source, lambda namespace: in_parallel(source, namespace, chunk))


def test_planning_ends_if_the_kernel_may_change_what_a_copy_of_a_column_holds():
    stores = [("f'times{k}'", "c1"), ("'c1'", "sold"), ("f'times{k}'", "c1")]
    body = indented(f"frame[{written}] = work(frame.{read}) * 1.0" for written, read in stores)
    source = f"{FRAME}{FRAME_LOOPS[1]}\n{body}"
    compare(source, lambda namespace: in_parallel(source, namespace, None))
