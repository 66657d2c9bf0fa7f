"""Parallel loops: plan a loop from its syntax, run its iterations in workers, and apply their results in order."""
