"""`Pool` and `Executor`, which take the place of the standard library's."""
