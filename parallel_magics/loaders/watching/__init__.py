"""Measuring every loader in the kernel, and the verdict on each."""
