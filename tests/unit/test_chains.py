"""A loop that only extends a chain is known as such without a plan."""

import ast

import numpy as np
import pytest

from parallel_magics.loops.analysis.draws import is_likely_in
from parallel_magics.loops.analysis.recurrences import read_of_last

BODIES = {
    "chain.append(step(chain[-1]))": True,
    "ok, state = step(chain[-1][0], lambda x: weight(x)); n += int(ok); chain.append(state)": True,
    "chain.append(blend(chain[-1], slow()))": False,
    "chain.append(blend(chain[-1], model.predict(k)))": False,
    "out.append(step(chain[-1]))": False,
    "chain = [0]; chain.append(step(chain[-1]))": False,
    "chain.append(chain[-1] + model.predict())": False,
}


@pytest.mark.parametrize("body", BODIES)
def test_only_a_loop_whose_calls_all_need_the_last_element_is_a_chain(body):
    assert bool(read_of_last(ast.parse(f"for k in range(9): {body}").body[0])) is BODIES[body]


@pytest.mark.parametrize("value", [np.random, np.random.standard_normal, np.random.default_rng(0).gamma])
def test_draws_are_expected_whatever_their_source_is_called(value):
    assert is_likely_in(["npr", "standard_normal"], [value]) and not is_likely_in(["npr"], [np.linalg, len])
