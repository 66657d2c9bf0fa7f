"""The items' random numbers, from the generators of Python, NumPy and torch."""

import pytest

DRAW = """
    import random, numpy as np, torch
    from numpy.random import rand
    class Holder: pass
    def reseed():
        global rng, own, holder, twister
        random.seed(1); np.random.seed(1); torch.manual_seed(1)
        rng, own, holder = np.random.default_rng(1), random.Random(2), Holder()
        holder.state, twister = np.random.RandomState(3), torch.Generator().manual_seed(4)
    def draw(_):
        ours = random.random(), rand(), rng.random(), rng.spawn(1)[0].random(), own.random(), holder.state.rand()
        return *ours, *(torch.rand((), dtype=torch.float64, generator=g).item() for g in (None, twister))
"""


@pytest.mark.parametrize("items", ["range(30)", "range(4200)", "(x for x in range(2100))"])
def test_random_numbers_differ_by_item_and_not_by_worker_count(kernel, items):
    kernel.run(DRAW)
    output = kernel.run(f"""
        reseed(); one = pm.map(draw, {items}, workers=1)
        reseed(); three = pm.map(draw, {items}, workers=3)
        again = pm.map(draw, {items}, workers=3)
        assert one == three
        assert all(len(set(column)) == 2 * len(one) for column in zip(*one, *again))
    """)
    assert output.stderr == ""


def test_a_seed_fixes_the_streams_and_leaves_the_kernels_generators(kernel):
    kernel.run(DRAW)
    kernel.run("""
        reseed(); expected = draw(0); reseed()
        first = pm.map(draw, range(4), seed=5)
        assert draw(0) == expected and first == pm.map(draw, range(4), seed=5) != pm.map(draw, range(4), seed=6)
    """)


def test_only_generators_that_were_drawn_from_advance(kernel):
    kernel.run(DRAW)
    kernel.run("""
        reseed(); expected = draw(0); reseed()
        pm.map(lambda x: (rng.random() if x == 17 else 0, own is None, holder is None, torch.ones(1)), range(20))
        assert [a == b for a, b in zip(draw(0), expected)] == [True, True, False, True, True, True, True, True]
    """)
