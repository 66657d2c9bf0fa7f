"""Pools of worker processes, and the scheduler that gives them chunks. A pool knows a job only by its `RunAccount`."""
