"""Remembers a simple plan, for a loop inside steps in time, which is planned again for each step."""


class PlanMemo:
    """x"""
