"""Saves a loop's iterations for `--keep`, and finds them again."""
