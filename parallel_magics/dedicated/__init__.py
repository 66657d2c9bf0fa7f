"""Runs a whole cell or call in processes of its own, and brings back what it did: background cells, and ranks."""
