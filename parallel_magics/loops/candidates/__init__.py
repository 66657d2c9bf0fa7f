"""Candidate loops: repeated work that starts as plain Python, and moves to workers if that would be faster."""
