"""Detects changes to objects, and the patches that the notebook has made to libraries."""
