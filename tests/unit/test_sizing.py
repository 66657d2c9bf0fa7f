"""The estimate of how long data would take to send."""

import logging
import random

import numpy as np
import pytest

from parallel_magics.transfer.sizing import takes_longer_to_send


class Node:
    __module__ = "__main__"

    def __init__(self, links=()):
        self.links = links


def linked(count):
    nodes, dice = [Node() for _ in range(count)], random.Random(0)
    for node in nodes:
        node.links = dice.choices(nodes, k=10)
    return nodes


def logger_that_leads_to_much():
    logger = logging.Logger("outer")
    logger.parent = logging.Logger("inner")
    logger.parent.rows = [[n] for n in range(200_000)]
    return logger


LARGE = {
    "vectors by word": lambda: {str(n): np.zeros(4) for n in range(20_000)},
    "rows": lambda: [{"n": n, "tags": [n]} for n in range(100_000)],
    "numbers": lambda: [0] * 3_000_000,
    "one array": lambda: np.empty(50_000_000),
    "an object of the user's": lambda: Node([[n] for n in range(200_000)]),
}
SMALL = {
    "a few linked objects": lambda: linked(1000),
    "a few arrays many times": lambda: [np.zeros(4) for _ in range(101)] * 1000,
    "a library's objects": logger_that_leads_to_much,
    "modules and functions": lambda: [np, linked, Node],
}


@pytest.mark.parametrize("name", [*LARGE, *SMALL])
def test_only_large_data_takes_long(name):
    assert takes_longer_to_send([(LARGE | SMALL)[name]()], 0.2, {}) is (name in LARGE)


def test_the_notebooks_namespace_is_left_out():
    namespace = {"rows": LARGE["rows"]()}
    assert not takes_longer_to_send([Node(namespace)], 0.2, namespace)
