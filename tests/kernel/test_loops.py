"""What a loop does only in a kernel, or by the clock; and the wiring of the rules that `inprocess` tests."""

import pytest

from tests.inprocess.test_loops import PARALLEL, compare


def test_pyplot_draws_one_figure_in_the_kernel(kernel):
    kernel.run("import matplotlib.pyplot as plt\ndef draw(n): plt.plot([0, n])")
    output = kernel.parallel("for n in range(3):\n    draw(n)\n    plt.plot([n, 0])\nlen(plt.gca().lines)")
    assert output.value == "6" and len(output.displays) == 1


def test_a_figure_from_before_the_loop_is_drawn_on(kernel):
    kernel.run("import matplotlib.pyplot as plt, pandas as pd\nframe = pd.DataFrame({'a': [1, 2], 'b': [3, 4]})")
    assert kernel.parallel("plt.figure()\nfor c in 'ab':\n    frame[c].plot()\nlen(plt.gca().lines)").value == "2"
    cell = "plt.figure(figsize=(2, 1))\nfor c in 'ab':\n    plt.plot([1]); plt.savefig(c); plt.clf()"
    assert kernel.parallel(f"{cell}\nplt.imread('b.png').shape").value == "(100, 200, 4)"


def test_a_loop_whose_iterations_wait_for_each_other_says_which_read(kernel):
    kernel.run("import warnings; warnings.simplefilter('always', pm.SerialLoopWarning)")
    kernel.run("def add(a, b): return time.sleep(0.25) or a + b")
    output = kernel.parallel("sums = [0] * 12\nfor i in range(1, 12):\n    sums[i] = add(sums[i - 1], i)")
    assert output.stderr.count("SerialLoopWarning") == 1 and "`sums[i - 1]` on line 4 reads" in output.stderr
    kernel.run("assert sums[-1] == 66")


def test_a_loop_that_runs_mostly_in_the_kernel_says_which_line(kernel):
    kernel.run("import warnings; warnings.simplefilter('always', pm.SerialLoopWarning)")
    kernel.run("def advance(state):\n    time.sleep(0.25)\n    return state + 1")
    output = kernel.parallel(
        "state, out = 0, []\nfor n in range(12):\n    out.append(n)\n    state = advance(state)\nstate"
    )
    assert output.value == "12" and output.stderr.count("SerialLoopWarning") == 1
    assert "line 5" in output.stderr and "can do without the latest `state`" in output.stderr


@pytest.mark.parametrize("name", ["the best so far", "items change themselves", "a frame's own slots"])
def test_the_serial_answer_with_the_work_in_workers(kernel, name):
    assert not compare(kernel, PARALLEL[name])


def test_a_refusal_and_a_usage_error_reach_the_front_end(kernel):
    tied = kernel.parallel("out = [1]\nfor n in out: n < 9 and out.append(n + 1)", "--timeout 60", raises="UnsafeLoop")
    assert "Line 3 changes `out`" in tied.message
    assert "Did you mean -n?" in kernel.parallel("for i in []: pass", "--wokers 2", raises="UsageError").stderr
