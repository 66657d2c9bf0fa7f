"""The default for a callback that nobody has set."""


def do_nothing(*arguments: object) -> None:
    """Accept any arguments, and ignore them."""
