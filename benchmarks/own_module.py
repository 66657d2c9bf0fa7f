"""Stands for a module of the user's own."""


def increment(x):
    return x + 1
