"""Separates a loop's prologue from its body: quick statements that read, count or draw random numbers.

The kernel runs the prologue for each item before it sends the item. The prologue's values go with the item, and the
rest of the body assigns them, so that to the `Splitter` a counter is a temporary like any other.
"""
