"""Repeated work that the user has not pointed at: it starts as plain Python, and goes to workers if that pays."""
