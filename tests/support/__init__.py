"""Kernels, shells, clusters and browsers for the tests to drive."""

from pathlib import Path

STAND_IN = Path(__file__).parent / "stand_in"  # it has a pynvml for machines without a GPU
